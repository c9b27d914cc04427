//! A matmul stage: one input times some matrices, with their epilogues.
//!
//! The input is cut into bands of rows and each matrix into strips of outputs. A task multiplies one band, which stays
//! in the second-level cache, by some neighbouring strips.

mod activations;
mod block;
mod float;
mod formats;
mod grid;
mod integer;
mod matrix;
mod scaled_float;

use std::sync::Arc;

pub use activations::{Activations, Band};
use castiron_graph::{
    Gating, Norm, Result, Value, Vector, Weight,
    fusion::{MatmulStage, Products},
};
pub use integer::PREFETCH_BYTES;
pub use matrix::Matrix;
use rayon::prelude::*;

use crate::{math, simd::Simd, workspace::Inputs};

/// Rows in a band, over which the cost of unpacking a weight is spread.
pub const BAND: usize = 64;
/// Outputs in a strip: a whole number of tiles for every kernel.
const STRIP: usize = 32;
/// Tasks for each thread, so that one that is held up leaves its share to the others.
const TASKS_PER_THREAD: usize = 8;
/// Multiplications that take about as long as handing a task to another thread.
const LEAST_TASK: usize = 1 << 16;

/// The products of a band with a strip.
#[repr(align(64))]
pub struct Sums([[f32; STRIP]; BAND]);

pub struct Matmul<S> {
    input: Value,
    norm: Option<Norm>,
    /// One for each of the stage's outputs, with its residual.
    products: Vec<(Product<S>, Option<Value>)>,
}

/// A matrix, and the bias on its products.
pub struct Linear<S> {
    pub matrix: Arc<Matrix<S>>,
    pub bias: Option<Vector>,
}

/// A linear map, or what a gate makes of it.
pub struct Product<S> {
    pub linear: Linear<S>,
    pub gate: Option<(Linear<S>, Gating)>,
}

/// A product of one band.
pub struct Job<'a, S> {
    pub product: &'a Product<S>,
    pub band: &'a Band,
    /// Added to the result, from the band's first row on.
    pub residual: Option<&'a [f32]>,
    pub result: &'a mut [f32],
}

/// Some columns of a product, for one band.
struct Task<'a, S> {
    product: &'a Product<S>,
    band: &'a Band,
    first_column: usize,
    /// The residual, from the band's first row on.
    residual: Option<&'a [f32]>,
    /// These columns of each row.
    results: Vec<&'a mut [f32]>,
}

impl<S: Simd> Matmul<S> {
    pub fn new(stage: MatmulStage, mut load: impl FnMut(&Arc<Weight>) -> Result<Arc<Matrix<S>>>) -> Result<Self> {
        let mut linear = |weight: &Arc<Weight>, bias| load(weight).map(|matrix| Linear { matrix, bias });
        let products = match stage.products {
            Products::Separate(products) => (products.into_iter())
                .map(|each| Ok((Product { linear: linear(&each.weight, each.bias)?, gate: None }, each.residual)))
                .collect::<Result<_>>()?,
            Products::Gated { gate, up, activation, .. } => {
                let gate = Some((linear(&gate, None)?, Gating::Plain(activation)));
                vec![(Product { linear: linear(&up, None)?, gate }, None)]
            }
        };
        Ok(Self { input: stage.input, norm: stage.norm, products })
    }

    pub fn run(&self, simd: S, inputs: &Inputs, results: Vec<&mut [f32]>, activations: &mut Activations) {
        let rows: Vec<_> = inputs.get(self.input).chunks(self.products[0].0.linear.matrix.inputs).collect();
        let rounds = self.products.iter().any(|(product, _)| product.rounds());
        let bands = activations.prepare(simd, &rows.chunks(BAND).collect::<Vec<_>>(), self.norm.as_ref(), rounds);
        let mut jobs = Vec::new();
        for ((product, residual), result) in self.products.iter().zip(results) {
            let stride = BAND * product.outputs();
            jobs.extend(bands.iter().zip(result.chunks_mut(stride)).enumerate().map(|(index, (band, result))| Job {
                product,
                band,
                residual: residual.map(|residual| &inputs.get(residual)[index * stride..]),
                result,
            }));
        }
        multiply(simd, jobs);
    }
}

impl<S> Product<S> {
    pub fn outputs(&self) -> usize {
        self.linear.matrix.outputs
    }

    /// Whether it reads activations rounded to int8.
    pub fn rounds(&self) -> bool {
        self.linear.matrix.rounds || self.gate.as_ref().is_some_and(|(gate, _)| gate.matrix.rounds)
    }
}

/// Runs the jobs together, over all threads.
pub fn multiply<S: Simd>(simd: S, jobs: Vec<Job<S>>) {
    let strips: usize = jobs.iter().map(|job| job.product.outputs().div_ceil(STRIP)).sum();
    let even_share = strips / (rayon::current_num_threads() * TASKS_PER_THREAD);
    let mut tasks = Vec::new();
    for Job { product, band, residual, result } in jobs {
        let task_columns = STRIP * even_share.max(LEAST_TASK.div_ceil(STRIP * band.values.len()));
        let mut rows: Vec<_> = result.chunks_mut(product.outputs()).map(|row| row.chunks_mut(task_columns)).collect();
        tasks.extend((0..product.outputs()).step_by(task_columns).map(|first_column| {
            let results = rows.iter_mut().filter_map(Iterator::next).collect();
            Task { product, band, first_column, residual, results }
        }));
    }
    tasks.par_iter_mut().with_max_len(1).for_each(|task| {
        simd.enable(
            #[inline(always)]
            || task.run(simd),
        )
    });
}

impl<S: Simd> Linear<S> {
    /// The strip that starts at `column`.
    #[inline(always)]
    fn apply(&self, simd: S, column: usize, band: &Band, sums: &mut Sums) {
        self.matrix.multiply(simd, column / STRIP, band, sums);
        math::scale(sums.0[..band.rows].as_flattened_mut(), self.matrix.scale);
        if let Some(bias) = &self.bias {
            sums.0[..band.rows].iter_mut().for_each(|sums| math::add(sums, &bias[column..]));
        }
    }
}

impl<S: Simd> Task<'_, S> {
    #[inline(always)]
    fn run(&mut self, simd: S) {
        let Product { linear, gate } = self.product;
        let (mut sums, mut gates) = (Sums([[0.0; STRIP]; BAND]), Sums([[0.0; STRIP]; BAND]));
        let columns = self.results[0].len();
        for start in (0..columns).step_by(STRIP) {
            let (column, count) = (self.first_column + start, STRIP.min(columns - start));
            linear.apply(simd, column, self.band, &mut sums);
            if let Some((gate, gating)) = gate {
                gate.apply(simd, column, self.band, &mut gates);
                math::gate(simd, *gating, gates.0.as_flattened(), sums.0[..self.band.rows].as_flattened_mut());
            }
            for (row, (result, sums)) in self.results.iter_mut().zip(&mut sums.0).enumerate() {
                let sums = &mut sums[..count];
                if let Some(residual) = self.residual {
                    math::add(sums, &residual[row * linear.matrix.outputs + column..]);
                }
                result[start..][..count].copy_from_slice(sums);
            }
        }
    }
}
