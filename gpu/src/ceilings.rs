//! Measures the rates that bound every kernel.

use castiron_graph::{Ceilings, Result};

use crate::{
    Driver, Kernel, KernelCache, KernelSet, Launch, MatrixRate, args::CopyArgs, kernels::Fixed, step_info::CHUNK_BYTES,
};

/// Far more than any L2 cache holds.
const READ_BYTES: u64 = 2 << 30;
const REPEATS: usize = 20;

pub(crate) fn measure(driver: &(dyn Driver + 'static), cache: &KernelCache, rate: MatrixRate) -> Result<Ceilings> {
    let mut set = KernelSet::default();
    let (read, multiply) = (Fixed::new(Kernel::new("copy"), 256, &mut set), set.add(rate.kernel));
    let functions = cache.load(driver, set.kernels())?;
    let bytes = READ_BYTES.min(driver.memory()?.free / 2) as usize;
    let (memory, stream) = (driver.allocate(bytes)?, driver.stream()?);
    driver.fill(&stream, &memory, bytes, 0x5a)?;

    let per_second = |work: f64, launch: Launch| {
        // SAFETY: both kernels stay within the memory, which outlives the stream.
        let once = |_| unsafe { driver.launch(&stream, &functions[launch.kernel.0], &launch, false) };
        Ok(work * REPEATS as f64 / driver.time(&stream, || (0..REPEATS).try_for_each(once))?.as_secs_f64())
    };
    let (multiprocessors, chunks) = (driver.multiprocessors(), bytes / CHUNK_BYTES);
    let args = CopyArgs { to: memory.at(0), from: memory.at(0), chunks: chunks as u64, only_read: 1 };
    Ok(Ceilings {
        bytes_per_second: per_second(bytes as f64, read.launch([multiprocessors * 8, 1], args))?,
        operations_per_second: per_second(
            rate.operations * multiprocessors as f64,
            Launch::new(multiply, [multiprocessors, 1], rate.threads, args),
        )?,
    })
}
