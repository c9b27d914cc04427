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

use std::sync::Arc;

pub use activations::Activations;
use activations::Band;
use castiron_graph::{
    Activation, Norm, Result, Value, Vector, Weight,
    fusion::{MatmulStage, Products},
};
pub use integer::PREFETCH_BYTES;
pub use matrix::Matrix;
use rayon::prelude::*;

use crate::{math, simd::Simd, workspace::Inputs};

/// Rows in a band, over which the cost of unpacking a weight is spread.
const BAND: usize = 64;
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
    /// One for each of the stage's outputs.
    products: Vec<Product<S>>,
}

/// `matrix * activation(gate) + bias + residual`.
struct Product<S> {
    matrix: Arc<Matrix<S>>,
    gate: Option<(Arc<Matrix<S>>, Activation)>,
    bias: Option<Vector>,
    residual: Option<Value>,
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
        let products = match stage.products {
            Products::Separate(products) => (products.into_iter())
                .map(|each| {
                    Ok(Product { matrix: load(&each.weight)?, gate: None, bias: each.bias, residual: each.residual })
                })
                .collect::<Result<_>>()?,
            Products::Gated { gate, up, activation, .. } => {
                vec![Product { matrix: load(&up)?, gate: Some((load(&gate)?, activation)), bias: None, residual: None }]
            }
        };
        Ok(Self { input: stage.input, norm: stage.norm, products })
    }

    pub fn run(&self, simd: S, inputs: &Inputs, results: Vec<&mut [f32]>, activations: &mut Activations) {
        let width = self.products[0].matrix.inputs;
        let bands = activations.prepare(simd, inputs.get(self.input), width, self.norm.as_ref(), self.rounds());

        let strips: usize = self.products.iter().map(|product| product.matrix.outputs.div_ceil(STRIP)).sum();
        let even_share = strips * bands.len() / (rayon::current_num_threads() * TASKS_PER_THREAD);
        let task_columns = STRIP * even_share.max(LEAST_TASK.div_ceil(STRIP * width * bands[0].rows));

        let mut tasks = Vec::new();
        for (product, result) in self.products.iter().zip(results) {
            let outputs = product.matrix.outputs;
            for (index, (band, rows)) in bands.iter().zip(result.chunks_mut(BAND * outputs)).enumerate() {
                let residual = product.residual.map(|residual| &inputs.get(residual)[index * BAND * outputs..]);
                let mut rows: Vec<_> = rows.chunks_mut(outputs).map(|row| row.chunks_mut(task_columns)).collect();
                tasks.extend((0..outputs).step_by(task_columns).map(|first_column| {
                    let results = rows.iter_mut().filter_map(Iterator::next).collect();
                    Task { product, band, first_column, residual, results }
                }));
            }
        }
        tasks.par_iter_mut().with_max_len(1).for_each(|task| {
            simd.enable(
                #[inline(always)]
                || task.run(simd),
            )
        });
    }

    fn rounds(&self) -> bool {
        let gate_rounds = |product: &Product<S>| product.gate.as_ref().is_some_and(|(gate, _)| gate.rounds);
        self.products.iter().any(|product| product.matrix.rounds || gate_rounds(product))
    }
}

impl<S: Simd> Task<'_, S> {
    #[inline(always)]
    fn run(&mut self, simd: S) {
        let Product { matrix, gate, bias, .. } = self.product;
        let (mut sums, mut gates) = (Sums([[0.0; STRIP]; BAND]), Sums([[0.0; STRIP]; BAND]));
        let columns = self.results[0].len();
        for start in (0..columns).step_by(STRIP) {
            let (column, count) = (self.first_column + start, STRIP.min(columns - start));
            matrix.multiply(simd, column / STRIP, self.band, &mut sums);
            math::scale(sums.0[..self.band.rows].as_flattened_mut(), matrix.scale);
            if let Some((gate, activation)) = gate {
                gate.multiply(simd, column / STRIP, self.band, &mut gates);
                for (sum, product) in sums.0[..self.band.rows].as_flattened_mut().iter_mut().zip(gates.0.as_flattened())
                {
                    *sum *= math::activate(simd, *activation, product * gate.scale);
                }
            }
            for (row, (result, sums)) in self.results.iter_mut().zip(&mut sums.0).enumerate() {
                let sums = &mut sums[..count];
                if let Some(bias) = bias {
                    math::add(sums, &bias[column..]);
                }
                if let Some(residual) = self.residual {
                    math::add(sums, &residual[row * matrix.outputs + column..]);
                }
                result[start..][..count].copy_from_slice(sums);
            }
        }
    }
}
