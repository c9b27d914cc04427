//! What the operating system says of the processor and its memory.

use std::{num::NonZero, thread};

use castiron_graph::Memory;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

pub fn processor_name() -> String {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let brand = system.cpus().first().map(|cpu| cpu.brand().trim());
    brand.filter(|brand| !brand.is_empty()).unwrap_or(std::env::consts::ARCH).into()
}

/// The physical cores that this process may use. A core's second thread would only compete for its vector units.
pub fn cores() -> usize {
    let allowed = thread::available_parallelism().map_or(1, NonZero::get);
    System::physical_core_count().map_or(allowed, |physical| physical.clamp(1, allowed))
}

/// The machine's memory, or its container's where that is less.
pub fn memory() -> Memory {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    let (free, total) = (system.available_memory(), system.total_memory());
    match system.cgroup_limits() {
        // The container's own count of free memory leaves out cached files, which it would give up.
        Some(limits) => {
            Memory { free: free.min(limits.total_memory.saturating_sub(limits.rss)), total: limits.total_memory }
        }
        None => Memory { free, total },
    }
}
