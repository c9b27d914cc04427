//! How much memory the process holds.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    fs,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use castiron::{Device, DeviceChoice};

static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it only passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: as the caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: as the caller promises.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The last two are zero unless Linux lists them.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    heap_bytes: usize,
    gpu_bytes: usize,
    /// Files, stacks and other ranges.
    mappings: usize,
    /// This sees what a GPU's driver holds. On the CPU it is left out, as pages of the cache count once they are used.
    resident_kib: usize,
}

impl Usage {
    pub fn now(device: &Device) -> Self {
        let own = |name| fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
        let resident = || own("status").split_once("RssAnon:")?.1.split_whitespace().next()?.parse().ok();
        let memory = (device.id() != DeviceChoice::Cpu).then(|| device.backend().memory().unwrap());
        Self {
            heap_bytes: HEAP.load(Relaxed),
            gpu_bytes: memory.map_or(0, |memory| (memory.total - memory.free) as usize),
            mappings: own("maps").lines().count(),
            resident_kib: memory.and_then(|_| resident()).unwrap_or(0),
        }
    }

    /// For each of the `threads` that made requests, the system may keep a stack and an arena, and the prefix cache some ids.
    #[track_caller]
    pub fn assert_flat_since(self, before: Self, threads: usize) {
        let is_flat = self.heap_bytes <= before.heap_bytes + ((128 + 32 * threads) << 10)
            && self.gpu_bytes <= before.gpu_bytes
            && self.mappings <= before.mappings + 60 + 4 * threads
            && self.resident_kib <= before.resident_kib + ((64 + 4 * threads) << 10);
        assert!(is_flat, "{before:?} grew to {self:?}");
    }
}
