//! The rows that a stage multiplies: normed, and for quantized weights rounded to int8.
//!
//! Rounding has a scale for every 32 values, and its error grows with the largest of them. So a few runs with outliers
//! make most of a row's error, and those are given a second run that holds what the first one lost.

use castiron_graph::{Norm, Result};
use rayon::prelude::*;

use super::BAND;
use crate::{
    buffer::{reserve, size},
    math::{self, ROUNDER},
    simd::Simd,
};

/// The values in a [`Run`].
pub const RUN: usize = 32;

/// A run is refined if its largest value is this many times the geometric mean of those in its row. On SmolLM2-135M,
/// this leaves a quarter of the KL divergence for under a tenth more time; lower values trade more time for less.
const OUTLIER: f32 = 2.5;

/// Neighbouring values of one row, as `scale * codes`.
#[derive(Clone, Copy)]
pub struct Run {
    /// Four i8 to a word.
    pub codes: [i32; RUN / 4],
    pub scale: f32,
    /// The sum of all codes and that of the second half, which the weights' offsets multiply.
    pub sums: [f32; 2],
    /// The row within the band.
    pub row: u32,
}

impl Run {
    #[inline(always)]
    fn round(values: &[f32; RUN], row: usize) -> Self {
        let largest = math::largest_magnitude(values);
        let inverse = if largest > 1e-36 { 127.0 / largest } else { 0.0 };
        let (mut codes, mut rounded) = ([0i8; RUN], [0.0; RUN]);
        for index in 0..RUN {
            let shifted = values[index] * inverse + ROUNDER;
            (codes[index], rounded[index]) = (shifted.to_bits() as i8, shifted - ROUNDER);
        }
        let sums = [math::sum(&rounded, |x| x), math::sum(&rounded[RUN / 2..], |x| x)];
        Self { codes: bytemuck::cast(codes), scale: largest / 127.0, sums, row: row as u32 }
    }

    /// What rounding took from `values`.
    #[inline(always)]
    fn remainder(&self, values: &[f32; RUN]) -> [f32; RUN] {
        let (mut remainder, codes) = (*values, bytemuck::cast::<_, [i8; RUN]>(self.codes));
        for index in 0..RUN {
            remainder[index] -= f32::from(codes[index]) * self.scale;
        }
        remainder
    }
}

/// Up to [`BAND`] rows, ready for either kind of kernel.
pub struct Band {
    pub rows: usize,
    /// The rows, one after another.
    pub values: Vec<f32>,
    /// The runs of every row at the first 32 columns, then those at the next.
    runs: Vec<Run>,
    /// Where each column of runs starts, and where the last ends.
    starts: Vec<usize>,
}

impl Band {
    /// The runs at columns `32 * column` and on.
    #[inline(always)]
    pub fn runs(&self, column: usize) -> &[Run] {
        &self.runs[self.starts[column]..self.starts[column + 1]]
    }

    #[inline(always)]
    fn fill(&mut self, rows: &[&[f32]], norm: Option<&Norm>) {
        self.rows = rows.len();
        self.values.clear();
        rows.iter().for_each(|row| self.values.extend_from_slice(row));
        if let Some(norm) = norm {
            math::rms_norm(&mut self.values, norm);
        }
    }

    #[inline(always)]
    fn round(&mut self, columns: usize) {
        let values = self.values.as_chunks::<RUN>().0;
        let mut outlier_scales = [0.0; BAND];
        for (outlier_scale, row) in outlier_scales.iter_mut().zip(values.chunks_exact(columns)) {
            // The bits of a float are close to its logarithm.
            let mut bits = 0;
            for values in row {
                bits += u64::from(math::largest_magnitude(values).to_bits());
            }
            *outlier_scale = f32::from_bits((bits / columns as u64) as u32) * OUTLIER / 127.0;
        }
        self.runs.clear();
        self.starts.truncate(1);
        for column in 0..columns {
            for (row, &outlier_scale) in outlier_scales[..self.rows].iter().enumerate() {
                let values = &values[row * columns + column];
                let run = Run::round(values, row);
                self.runs.push(run);
                if run.scale > outlier_scale {
                    self.runs.push(Run::round(&run.remainder(values), row));
                }
            }
            self.starts.push(self.runs.len());
        }
    }
}

/// Room for the input of any stage of a plan.
pub struct Activations(Vec<Band>);

impl Activations {
    pub fn new(rows: usize, bands: usize, width: usize) -> Result<Self> {
        let (band_rows, columns) = (rows.min(BAND), width / RUN);
        let band = |_| {
            let (values, runs) = (reserve(size([band_rows, width]))?, reserve(size([2, band_rows, columns]))?);
            let mut starts = reserve(columns + 1)?;
            starts.push(0);
            Ok(Band { rows: 0, values, runs, starts })
        };
        (0..bands).map(band).collect::<Result<_>>().map(Self)
    }

    /// Makes a band of each list of rows. They have runs only if `round` is set.
    pub fn prepare<S: Simd>(&mut self, simd: S, lists: &[&[&[f32]]], norm: Option<&Norm>, round: bool) -> &[Band] {
        self.0.par_iter_mut().zip(lists).for_each(|(band, rows)| {
            simd.enable(
                #[inline(always)]
                || {
                    band.fill(rows, norm);
                    if round {
                        band.round(rows[0].len() / RUN);
                    }
                },
            )
        });
        &self.0[..lists.len()]
    }
}
