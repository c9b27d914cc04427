//! What a model takes and gives back. It is one test, since the counts are the whole process's.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use castiron::{Device, DeviceChoice, Finish, Model, Options, Settings};

static HELD: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it only passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.fetch_add(layout.size(), Relaxed);
        // SAFETY: as the caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Bytes on the heap, and on a GPU. Where Linux lists them, also the files and other ranges that are mapped.
fn usage(device: &Device) -> [usize; 3] {
    let memory = device.backend().memory().unwrap();
    let on_gpu = if device.id() == DeviceChoice::Cpu { 0 } else { (memory.total - memory.free) as usize };
    let mappings = std::fs::read_to_string("/proc/self/maps").map_or(0, |maps| maps.lines().count());
    [HELD.load(Relaxed), on_gpu, mappings]
}

#[track_caller]
fn assert_flat(before: [usize; 3], after: [usize; 3]) {
    let slack = [128 << 10, 0, 60];
    assert!((0..3).all(|kind| after[kind] <= before[kind] + slack[kind]), "{before:?} grew to {after:?}");
}

#[test]
fn memory_is_taken_at_load_and_freed_on_drop() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/families/qwen3.5/model.gguf");
    let options = Options { context: Some(2048), ..Options::default() };
    let (device, load) = (Device::open(&options).unwrap(), || Model::load(&path, &options).unwrap());
    let run = |model: &Model, prompt: usize, count| {
        let mut tokens =
            model.generate(&vec![1; prompt], &Settings { ignore_end: true, ..Settings::greedy(count) }).unwrap();
        tokens.by_ref().for_each(|choice| assert!(choice.is_ok()));
        tokens.finish()
    };

    let model = load();
    run(&model, 600, 2);
    let loaded = usage(&device);
    assert_eq!(run(&model, 2000, usize::MAX), Some(Finish::Context));
    assert_flat(loaded, usage(&device));
    drop(model);

    let before = usage(&device);
    for _ in 0..100 {
        let model = load();
        run(&model, 3, 2);
        let _unread = model.generate(&[1], &Settings::default()).unwrap();
    }
    assert_flat(before, usage(&device));
}
