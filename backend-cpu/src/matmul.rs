//! Matrices times rows of activations, with their epilogues.
//!
//! The input is cut into bands of rows and each matrix into strips of outputs. A task multiplies one band, which stays
//! in the second-level cache, by some neighbouring strips. On a tile unit it takes several bands.

mod activations;
mod block;
mod float;
mod formats;
mod grid;
mod group;
mod integer;
mod matrix;
mod rounding;
mod scaled_float;
mod stage;
mod tiled;

use std::{ops::Range, sync::Mutex};

pub use activations::{Activations, Band, Demand, Forms, Source};
use castiron_graph::{Gating, Result, Vector};
pub use matrix::{Matrices, Matrix, Use};
pub use stage::Matmul;
pub use tiled::FEW_ROWS;

use crate::{
    buffer::{Buffer, HUGE_PAGE, size},
    cores::{Cores, Disjoint},
    math,
    simd::Simd,
    team::lock,
};

/// Rows in a band, over which the cost of unpacking a weight is spread.
pub const BAND: usize = 64;
/// Outputs in a strip: a whole number of tiles for every kernel.
const STRIP: usize = 32;
/// Inputs in a segment, which is a whole number of blocks of every type.
pub const SEGMENT: usize = 512;
/// The runs of one row in a segment.
const COLUMNS: usize = SEGMENT / rounding::RUN;
/// The [`Sums`] of a task that is not on a tile unit: one for each of a product's matrices.
const SUMS: usize = 2;
/// Tasks for each thread, so that all end at about the same time.
const TASKS_PER_THREAD: usize = 32;
/// Multiplications that take about as long as handing a task to another thread.
const LEAST_TASK: usize = 1 << 15;

/// The products of a band with a strip.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Sums([[f32; STRIP]; BAND]);

/// A matrix, and the bias on its products.
pub struct Linear<S: Simd> {
    pub matrix: Matrix<S>,
    pub bias: Option<Vector>,
}

/// A linear map, or what a gate makes of it.
pub struct Product<S: Simd> {
    pub linear: Linear<S>,
    pub gate: Option<(Linear<S>, Gating)>,
}

/// A product of some bands, whose rows follow one another in the residual and the result.
pub struct Job<'a, S: Simd> {
    pub product: &'a Product<S>,
    pub bands: &'a [Band<'a>],
    pub residual: Option<&'a [f32]>,
    pub result: Disjoint<'a, f32>,
}

/// Some strips of a job, for some of its bands.
struct Task<'a, S: Simd> {
    job: &'a Job<'a, S>,
    bands: &'a [Band<'a>],
    first_row: usize,
    strips: Range<usize>,
}

impl<S: Simd> Product<S> {
    pub fn outputs(&self) -> usize {
        self.linear.matrix.outputs
    }

    /// Its matrices, the gate's last.
    fn matrices(&self) -> impl Iterator<Item = &Matrix<S>> {
        [&self.linear].into_iter().chain(self.gate.as_ref().map(|(gate, _)| gate)).map(|linear| &linear.matrix)
    }

    /// The forms of activations that it reads.
    pub fn forms(&self) -> Forms {
        self.matrices().map(Matrix::forms).sum()
    }
}

/// Runs the jobs together, over all threads.
pub fn multiply<S: Simd>(cores: Cores<S>, jobs: &[Job<S>], scratch: &Scratch) {
    let (tasks, mut rooms) = (divide(jobs, cores.team.members()), lock(&scratch.0));
    let [plain, tiled] = rooms.each_mut().map(|room| Disjoint::<Sums>::new(bytemuck::cast_slice_mut(room)));
    cores.run(
        tasks.len(),
        #[inline(always)]
        |index, member| {
            let task = &tasks[index];
            let tiles = cores.simd.tiles().filter(|_| task.is_tiled());
            let (room, count) = if tiles.is_some() { (&tiled, tiled::SUMS) } else { (&plain, SUMS) };
            // SAFETY: a member runs one task at a time.
            let sums = unsafe { room.part(member * count, count) };
            match tiles {
                Some(tiles) => tiled::run(cores.simd, tiles, task, sums),
                None => task.run(cores.simd, sums),
            }
        },
    );
}

fn divide<'a, S: Simd>(jobs: &'a [Job<S>], threads: usize) -> Vec<Task<'a, S>> {
    let mut wholes = Vec::new();
    for job in jobs {
        let (mut first_row, strips) = (0, 0..job.product.outputs().div_ceil(STRIP));
        for alike in job.bands.chunk_by(|a, b| a.tiled == b.tiled) {
            let together = if alike[0].tiled && job.product.forms().rounded { tiled::BANDS } else { 1 };
            for bands in alike.chunks(alike.len().div_ceil(alike.len().div_ceil(together))) {
                wholes.push(Task { job, bands, first_row, strips: strips.clone() });
                first_row += bands.iter().map(|band| band.rows).sum::<usize>();
            }
        }
    }
    let even_share = wholes.iter().map(|whole| whole.strips.len()).sum::<usize>() / (threads * TASKS_PER_THREAD);
    let tiled_share = wholes.iter().any(Task::is_tiled).then(|| tiled::strips_per_task(&wholes, threads));
    let mut tasks = Vec::new();
    for whole in wholes {
        let least = LEAST_TASK.div_ceil(STRIP * whole.job.product.linear.matrix.inputs * whole.bands[0].rows);
        let (share, end) =
            (tiled_share.filter(|_| whole.is_tiled()).unwrap_or(even_share.max(least)), whole.strips.end);
        tasks.extend((0..end).step_by(share).map(|start| Task { strips: start..end.min(start + share), ..whole }));
    }
    tasks
}

impl<S: Simd> Task<'_, S> {
    fn is_tiled(&self) -> bool {
        self.bands[0].tiled && self.job.product.forms().rounded
    }

    #[inline(always)]
    fn run(&self, simd: S, sums: &mut [Sums]) {
        let band = &self.bands[0];
        for strip in self.strips.clone() {
            for (matrix, sums) in self.job.product.matrices().zip(&mut *sums) {
                matrix.multiply(simd, strip, band, sums);
            }
            self.finish(simd, strip, self.first_row..self.first_row + band.rows, sums);
        }
    }

    /// Makes results of the sums of each of the product's matrices.
    #[inline(always)]
    fn finish(&self, simd: S, strip: usize, rows: Range<usize>, sums: &mut [Sums]) {
        let Job { product: Product { linear, gate }, residual, result, .. } = self.job;
        let (column, outputs) = (strip * STRIP, linear.matrix.outputs);
        let (sums, gates) = sums.split_at_mut(1);
        let sums = linear.complete(simd, column, &mut sums[0].0[..rows.len()]);
        if let Some((gate, gating)) = gate {
            let gates = gate.complete(simd, column, &mut gates[0].0[..rows.len()]);
            math::gate(simd, *gating, gates.as_flattened(), sums.as_flattened_mut());
        }
        for (row, sums) in rows.zip(sums) {
            let start = row * outputs + column;
            // SAFETY: each strip of each row is in one task.
            let result = unsafe { result.part(start, STRIP.min(outputs - column)) };
            if let Some(residual) = residual {
                math::add(simd, &mut sums[..result.len()], &residual[start..]);
            }
            // A whole strip is copied without a call.
            if result.len() == STRIP {
                for start in (0..STRIP / S::LANES).map(|vector| vector * S::LANES) {
                    simd.store(simd.load(&sums[start..]), &mut result[start..]);
                }
            } else {
                result.copy_from_slice(&sums[..result.len()]);
            }
        }
    }
}

impl<S: Simd> Linear<S> {
    /// Applies the matrix's scale and the bias to the sums of the strip that starts at `column`.
    #[inline(always)]
    fn complete<'a>(&self, simd: S, column: usize, sums: &'a mut [[f32; STRIP]]) -> &'a mut [[f32; STRIP]] {
        if self.matrix.scale != 1.0 {
            math::scale(simd, sums.as_flattened_mut(), self.matrix.scale);
        }
        if let Some(bias) = &self.bias {
            for sums in &mut *sums {
                math::add(simd, &mut sums[..STRIP.min(bias.len() - column)], &bias[column..]);
            }
        }
        sums
    }
}

/// Room for each member's sums: those of plain tasks, and those of a tile unit, which cost nothing until it is used.
pub struct Scratch(Mutex<[Buffer; 2]>);

impl Scratch {
    pub fn new<S: Simd>(cores: Cores<S>) -> Result<Self> {
        let bytes = |count| size([cores.team.members(), count, size_of::<Sums>()]);
        // A tile unit's sums fill much of the second-level cache, whose sets only a huge page would use evenly.
        let tiled = if cores.simd.tiles().is_some() { bytes(tiled::SUMS).next_multiple_of(HUGE_PAGE) } else { 0 };
        Ok(Self(Mutex::new([Buffer::new(bytes(SUMS))?, Buffer::dense(tiled)?])))
    }
}
