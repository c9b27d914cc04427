//! Activations as int8.
//!
//! Rounding has a scale for every 32 values, and its error grows with the largest of them. So a few runs with outliers
//! make most of a row's error, and those are given a second run that holds what the first one lost.

use crate::math::{self, ROUNDER};

/// The values in a [`Run`].
pub const RUN: usize = 32;

/// A run is refined if its largest value is this many times the geometric mean of those in its row. On SmolLM2-135M,
/// this leaves a quarter of the KL divergence for under a tenth more time; lower values trade more time for less.
const OUTLIER: f32 = 2.5;

/// Neighbouring values of one row, as `scale * codes`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Run {
    /// Four i8 to a word.
    pub codes: [i32; RUN / 4],
    pub scale: f32,
    /// Minus the sum of the codes, which the weights' offsets multiply.
    pub negated_sum: i32,
    /// The same for each half.
    pub negated_halves: [i32; 2],
    /// The row within the band.
    pub row: u32,
}

impl Run {
    #[inline(always)]
    pub fn round(values: &[f32; RUN], row: usize) -> Self {
        let largest = math::largest_magnitude(values);
        let inverse = if largest > 1e-36 { 127.0 / largest } else { 0.0 };
        let (mut codes, mut negated_halves) = ([0i8; RUN], [0; 2]);
        for index in 0..RUN {
            codes[index] = (values[index] * inverse + ROUNDER).to_bits() as i8;
        }
        for (negated, codes) in negated_halves.iter_mut().zip(codes.as_chunks::<{ RUN / 2 }>().0) {
            // Unsigned bytes have an instruction for their sum.
            *negated = 64 * RUN as i32;
            *negated -= codes.iter().map(|&code| i32::from(code as u8 ^ 128)).sum::<i32>();
        }
        let negated_sum = negated_halves[0] + negated_halves[1];
        Self {
            codes: bytemuck::cast(codes),
            scale: largest * (1.0 / 127.0),
            negated_sum,
            negated_halves,
            row: row as u32,
        }
    }

    /// What rounding took from `values`.
    #[inline(always)]
    pub fn remainder(&self, values: &[f32; RUN]) -> [f32; RUN] {
        let (mut remainder, codes) = (*values, bytemuck::cast::<_, [i8; RUN]>(self.codes));
        for index in 0..RUN {
            remainder[index] -= f32::from(codes[index]) * self.scale;
        }
        remainder
    }
}

/// The scale above which one of a row's runs is refined.
#[inline(always)]
pub fn outlier_scale(runs: usize, values: impl Fn(usize) -> [f32; RUN]) -> f32 {
    // The bits of a float are close to its logarithm.
    let mut bits = 0;
    for run in 0..runs {
        bits += u64::from(math::largest_magnitude(&values(run)).to_bits());
    }
    f32::from_bits((bits / runs as u64) as u32) * (OUTLIER / 127.0)
}
