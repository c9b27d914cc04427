//! Measures the rates that bound the kernels.

use std::{
    hint::black_box,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use castiron_graph::{Ceilings, Result};

use crate::{
    buffer::Buffer,
    cores::Cores,
    machine,
    simd::{Simd, Square, Tiles},
};

/// More than the last-level cache of any processor.
const STREAMED_BYTES: u64 = 768 << 20;
const TASK_BYTES: usize = 4 << 20;
const PATIENCE: Duration = Duration::from_millis(300);

pub fn measure<S: Simd>(cores: Cores<S>) -> Result<Ceilings> {
    let parts = (STREAMED_BYTES.min(machine::memory().free / 4) as usize).div_ceil(TASK_BYTES);
    let mut buffer = Buffer::dense(parts * TASK_BYTES)?;
    // Pages that were never written would all be the same one.
    cores.rows(&mut buffer, TASK_BYTES, TASK_BYTES, |_, bytes| bytes.fill(1));
    let rate = |tasks, task: &(dyn Fn(usize) -> usize + Sync)| {
        best_rate(|| {
            let done = AtomicUsize::new(0);
            cores.team.run(tasks, &|index, _| _ = done.fetch_add(task(index), Relaxed));
            done.into_inner()
        })
    };
    let bytes_per_second = rate(parts, &|part| read(cores.simd, &buffer[part * TASK_BYTES..][..TASK_BYTES]));
    let operations_per_second = rate(4 * cores.team.members(), &|_| {
        cores.simd.tiles().map_or_else(|| multiply(cores.simd), multiply_tiles::<S>)
    });
    Ok(Ceilings { bytes_per_second, operations_per_second })
}

/// Products of tiles that are all in the first-level cache.
fn multiply_tiles<S: Simd>(tiles: S::Tiles) -> usize {
    const PASSES: usize = 2000;
    // Zeros would take less power, and so might run at a higher clock.
    let squares = [Square([std::array::from_fn(|at| 0x3f00 + 7 * at as u16); Square::SIDE]); 16];
    let mut sums = [[0.0; Square::SIDE]; Square::SIDE];
    tiles.configured(|| (0..PASSES).for_each(|_| tiles.multiply(&squares, &squares, &mut sums, true, [&[]; 2])));
    2 * PASSES * squares.len() * Square::SIDE.pow(3)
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
                simd.read_ahead(vector.as_ptr(), vector.len());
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
                    sum = simd.xor(sum, simd.dot(4, simd.splat_word(0), &codes, run));
                }
            }
            black_box(sum);
        },
    );
    2 * PASSES * size_of_val(&runs) * S::LANES
}
