//! Activations as int8.
//!
//! Rounding has a scale for every 32 values, and its error grows with the largest of them. So a few runs with outliers
//! make most of a row's error, and those are given a second run that holds what the first one lost.

use crate::{
    math::{self, ROUNDER},
    simd::Simd,
};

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
    /// The sums of the codes, which the weights' offsets multiply: of each half, and then of the whole.
    pub sums: [f32; 3],
    /// Minus the sum of the whole, which the code that stands for zero multiplies.
    negated_sum: i32,
    /// The same for the first half. The second's is left out, as Intel's cores are slower with runs of 64 bytes.
    negated_half: i16,
    /// The row within the band.
    pub row: u16,
}

impl Run {
    /// The place of the whole among the sums.
    pub const WHOLE: usize = 2;

    /// Leaves in `values` what rounding took from them.
    #[inline(always)]
    pub fn round<S: Simd>(simd: S, values: &mut [f32; RUN], row: usize) -> Self {
        let largest = math::largest_magnitude(simd, values);
        let (scale, inverse) = (largest * (1.0 / 127.0), if largest > 1e-36 { 127.0 / largest } else { 0.0 });
        let (mut codes, mut sums) = ([0; RUN], simd.splat_word(0));
        for start in (0..RUN / S::LANES).map(|vector| vector * S::LANES) {
            let exact = simd.load(&values[start..]);
            let shifted = simd.mul_add(exact, simd.splat(inverse), simd.splat(ROUNDER));
            simd.store_i8(simd.bits(shifted), &mut codes[start..]);
            // Each half's sum takes 16 bits of a word. The second's shift drops the rounder's bits.
            let low = simd.add_words(simd.bits(shifted), simd.splat_word(-(ROUNDER.to_bits() as i32)));
            sums = simd.add_words(sums, if start < RUN / 2 { low } else { simd.shift_left(simd.bits(shifted), 16) });
            let code = simd.add(shifted, simd.splat(-ROUNDER));
            simd.store(simd.mul_add(code, simd.splat(-scale), exact), &mut values[start..]);
        }
        let both = simd.total_words(sums).wrapping_neg();
        let first = i32::from(both as i16);
        let second = both.wrapping_sub(first) >> 16;
        let sums = [first, second, first + second].map(|sum| -sum as f32);
        let (negated_sum, negated_half) = (first + second, first as i16);
        Self { codes: bytemuck::cast(codes), scale, sums, negated_sum, negated_half, row: row as u16 }
    }

    /// Minus one of the [`sums`](Self::sums), as an integer.
    #[inline(always)]
    pub fn negated_sum(&self, span: usize) -> i32 {
        [self.negated_half.into(), self.negated_sum - i32::from(self.negated_half), self.negated_sum][span]
    }
}

/// The scale above which one of a row's runs is refined.
#[inline(always)]
pub fn outlier_scale<S: Simd>(simd: S, runs: usize, values: impl Fn(usize) -> [f32; RUN]) -> f32 {
    // The bits of a float are close to its logarithm.
    let mut bits = 0;
    for run in 0..runs {
        bits += u64::from(math::largest_magnitude(simd, &values(run)).to_bits());
    }
    f32::from_bits((bits / runs as u64) as u32) * (OUTLIER / 127.0)
}
