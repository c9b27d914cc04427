//! Measures the rates that bound the kernels.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use castiron_graph::{Ceilings, Result};
use rayon::prelude::*;

use crate::{buffer::Buffer, machine, simd::Simd};

/// More than the last-level cache of any processor.
const STREAMED_BYTES: u64 = 768 << 20;
const TASK_BYTES: usize = 4 << 20;
const PATIENCE: Duration = Duration::from_millis(300);

/// Runs on the current pool.
pub fn measure<S: Simd>(simd: S) -> Result<Ceilings> {
    let mut buffer = Buffer::dense(STREAMED_BYTES.min(machine::memory().free / 4) as usize)?;
    // Pages that were never written would all be the same one.
    buffer.par_chunks_mut(TASK_BYTES).for_each(|bytes| bytes.fill(1));
    let bytes_per_second = best_rate(|| buffer.par_chunks(TASK_BYTES).map(|bytes| read(simd, bytes)).sum());
    let tasks = 4 * rayon::current_num_threads();
    let operations_per_second = best_rate(|| (0..tasks).into_par_iter().map(|_| multiply(simd)).sum());
    Ok(Ceilings { bytes_per_second, operations_per_second })
}

/// `work` gives the amount that it did.
fn best_rate(work: impl Fn() -> usize) -> f64 {
    let (first_start, mut best) = (Instant::now(), 0.0);
    while first_start.elapsed() < PATIENCE {
        let start = Instant::now();
        best = f64::max(best, work() as f64 / start.elapsed().as_secs_f64());
    }
    best
}

fn read<S: Simd>(simd: S, bytes: &[u8]) -> usize {
    simd.enable(
        #[inline(always)]
        || {
            let mut digest = simd.splat_word(0);
            for vector in bytes.chunks_exact(4 * S::LANES) {
                simd.prefetch(vector.as_ptr().wrapping_add(crate::matmul::PREFETCH_BYTES));
                digest = simd.xor(digest, simd.load_words(vector));
            }
            black_box(digest);
        },
    );
    bytes.len()
}

/// The bare products of 4-bit codes with int8 activations, with nothing unpacked or scaled.
fn multiply<S: Simd>(simd: S) -> usize {
    const PASSES: usize = 500;
    let runs = [[0x0102_0304; 8]; 512];
    simd.enable(
        #[inline(always)]
        || {
            let (codes, mut sum) = (black_box([simd.splat_word(0x0506_0708); 8]), simd.splat_word(0));
            for _ in 0..PASSES {
                for run in black_box(&runs) {
                    sum = simd.xor(sum, simd.dot(4, &codes, run));
                }
            }
            black_box(sum);
        },
    );
    2 * PASSES * size_of_val(&runs) * S::LANES
}
