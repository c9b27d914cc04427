//! The search for scales and offsets, which all quantized types share.
//!
//! A *group* is the weights under one scale. Sixteen groups are searched at once, one in each lane, so that trying a
//! scale needs no sums across lanes. Only values that the block can store are tried, so what is measured is the error
//! that the file will have. Least squares then moves the block's f16 factors to suit the codes that won.

use std::{hint::black_box, marker::PhantomData};

use super::{
    blocks::{Encoding, Factors, Levels, Search},
    lanes::{LANES, Lanes, by_lane},
};
use crate::formats::F16_MAX;

/// The least f16 above zero.
const F16_LEAST: f32 = 1.0 / (1 << 24) as f32;

/// Sixteen groups of `LEN` weights, transposed.
pub struct Batch<T, const LEN: usize> {
    weights: [Lanes; LEN],
    /// The factor on each weight's squared error.
    importance: [Lanes; LEN],
    encoding: PhantomData<T>,
}

/// A scale or an offset: an f16 that a block's groups share, times each group's own integer.
#[derive(Clone, Copy)]
struct Product {
    factor: Lanes,
    multiple: Lanes,
}

/// Weights are `scale * level + offset`.
#[derive(Clone, Copy)]
pub struct Fit {
    scale: Product,
    offset: Product,
    error: Lanes,
}

impl<T: Encoding, const LEN: usize> Batch<T, LEN> {
    /// The groups in a block.
    const SHARERS: usize = T::TYPE.block_len() / LEN;

    /// Groups beyond the end of `values` are zeros.
    #[inline(always)]
    pub fn new(values: &[f32], importance: &[f32]) -> Self {
        let (weights, mut importance) = (by_lane(values, 0.0), by_lane(importance, 1.0));
        // Large weights count for more. Otherwise the search cuts them off, and shrinks the whole matrix.
        let mut squares = Lanes::ZERO;
        for &weight in &weights {
            squares = squares + weight * weight;
        }
        let inverse_rms = Lanes((Lanes::from(LEN as f32) / squares.max(1e-30)).0.map(f32::sqrt));
        for (importance, &weight) in importance.iter_mut().zip(&weights) {
            *importance = black_box(*importance * (weight.abs() * inverse_rms + 1.0));
        }
        Self { weights, importance, encoding: PhantomData }
    }

    /// `None` if a weight is not finite, or is too large for an f16 factor.
    #[inline(always)]
    pub fn fit(&self) -> Option<Fit> {
        let (mut low, mut high, mut nan) = (self.weights[0], self.weights[0], Lanes::ZERO);
        for &weight in &self.weights {
            (low, high, nan) = (low.min(weight), high.max(weight), nan + weight * 0.0);
        }
        let peak = high.if_below(low * -1.0, low, high);
        let (first, best) = match T::SEARCH {
            Search::Scales { peak_levels } => self.search_scales(peak, peak_levels),
            Search::Lines { stretches, shifts } => self.search_lines(low, high, stretches, shifts),
        };
        let factors = [first.scale.factor + nan, first.offset.factor];
        let fits = factors.iter().flat_map(|lanes| lanes.0).fold(true, |fits, factor| fits & (factor.abs() <= F16_MAX));
        if fits { Some(self.refined(best)) } else { None }
    }

    /// Tries the scales that take each group's peak to these levels. Gives the first fit, and the best.
    #[inline(always)]
    fn search_scales(&self, peak: Lanes, peak_levels: &[f32]) -> (Fit, Fit) {
        let plain = Product::shared::<T>(peak / peak_levels[0], Self::SHARERS, T::MULTIPLES.0);
        let first = self.measured(plain, Product::ZERO);
        let mut best = first;
        for &level in &peak_levels[1..] {
            best = best.or(self.measured(plain.nearest::<T>(peak / level, Self::SHARERS), Product::ZERO));
        }
        (first, best)
    }

    /// Tries lines whose levels span each group's range, stretched and shifted by so many steps.
    #[inline(always)]
    fn search_lines(&self, low: Lanes, high: Lanes, stretches: &[f32], shifts: &[f32]) -> (Fit, Fit) {
        // The offsets of a block's groups have one sign.
        let low = if Self::SHARERS > 1 { low.min(0.0) } else { low };
        let (steps, range, middle) = (T::LEVELS.highest(), high - low, (high + low) * 0.5);
        let scale = Product::shared::<T>(range / steps, Self::SHARERS, T::MULTIPLES.1);
        let offset = Product::shared::<T>(low, Self::SHARERS, T::MULTIPLES.1);
        let first = self.measured(scale, offset);
        let mut best = first;
        for &stretch in stretches {
            let scale = scale.nearest::<T>(range / (steps + stretch), Self::SHARERS);
            for &shift in shifts {
                let wanted = middle + scale.value() * (shift - steps / 2.0);
                best = best.or(self.measured(scale, offset.nearest::<T>(wanted, Self::SHARERS)));
            }
        }
        (first, best)
    }

    /// The fit with the factors that best suit its codes, in each block where they lower the error.
    #[inline(always)]
    fn refined(&self, fit: Fit) -> Fit {
        let (inverse, offset) = (fit.inverse(), fit.offset.value());
        let [mut ones, mut levels, mut squares, mut weights, mut products] = [Lanes::ZERO; 5];
        for (&weight, &importance) in self.weights.iter().zip(&self.importance) {
            let level = T::LEVELS.nearest((weight - offset) * inverse);
            let counted = importance * level;
            (ones, levels, squares) = (ones + importance, levels + counted, squares + counted * level);
            (weights, products) = (weights + importance * weight, products + counted * weight);
        }
        let (a, b, run) = (fit.scale.multiple, fit.offset.multiple, Self::SHARERS);
        let (aa, ax) = ((a * a * squares).sum_within(run), (a * products).sum_within(run));
        if let Search::Scales { .. } = T::SEARCH {
            return Fit { scale: fit.scale.with_factor(ax.over(aa, fit.scale.factor)), ..fit };
        }
        let (ab, bb) = ((a * b * levels).sum_within(run), (b * b * ones).sum_within(run));
        let (bx, determinant) = ((b * weights).sum_within(run), aa * bb - ab * ab);
        let scale = fit.scale.with_factor((ax * bb - bx * ab).over(determinant, fit.scale.factor));
        let offset = fit.offset.with_factor((bx * aa - ax * ab).over(determinant, fit.offset.factor));
        let moved = self.measured(scale, offset);
        Fit { error: fit.error.sum_within(run), ..fit }.or(Fit { error: moved.error.sum_within(run), ..moved })
    }

    /// The inner loop.
    #[inline(always)]
    fn measured(&self, scale: Product, offset: Product) -> Fit {
        let mut fit = Fit { scale, offset, error: Lanes::ZERO };
        let (scale, inverse, offset) = (scale.value(), fit.inverse(), offset.value());
        for (&weight, &importance) in self.weights.iter().zip(&self.importance) {
            let weight = if let Search::Lines { .. } = T::SEARCH { weight - offset } else { weight };
            let miss = weight - scale * T::LEVELS.nearest(weight * inverse);
            fit.error = fit.error + importance * miss * miss;
        }
        fit
    }
}

impl Product {
    const ZERO: Self = Self { factor: Lanes::ZERO, multiple: Lanes::ZERO };

    /// Near `wanted`, with a factor that gives the largest of a block the `extreme` multiple.
    #[inline(always)]
    fn shared<T: Encoding>(wanted: Lanes, sharers: usize, extreme: f32) -> Self {
        if sharers == 1 {
            return Self { factor: wanted.round_to_f16(), multiple: 1.0.into() };
        }
        let exact = wanted.peak_within(sharers) / extreme;
        // A subnormal factor is coarse, and one that was rounded down would cut the peak off.
        let factor = (exact + exact.if_below(0.0, -0.49 * F16_LEAST, 0.49 * F16_LEAST)).round_to_f16();
        Self { factor, multiple: Lanes::ZERO }.nearest::<T>(wanted, sharers)
    }

    /// The nearest that a group can have without changing the others of its block.
    #[inline(always)]
    fn nearest<T: Encoding>(self, wanted: Lanes, sharers: usize) -> Self {
        if sharers == 1 {
            return self.with_factor(wanted);
        }
        Self { multiple: wanted.over(self.factor, 0.0).round_within(T::MULTIPLES.0, T::MULTIPLES.1), ..self }
    }

    #[inline(always)]
    fn with_factor(self, factor: Lanes) -> Self {
        Self { factor: factor.max(-F16_MAX).min(F16_MAX).round_to_f16(), ..self }
    }

    #[inline(always)]
    fn value(self) -> Lanes {
        self.factor * self.multiple
    }
}

impl Fit {
    /// In each lane, the better of two. This wins a tie.
    #[inline(always)]
    fn or(self, other: Self) -> Self {
        macro_rules! better {
            ($($field:ident).+) => { other.error.if_below(self.error, other.$($field).+, self.$($field).+) };
        }
        Self {
            scale: Product { factor: better!(scale.factor), multiple: better!(scale.multiple) },
            offset: Product { factor: better!(offset.factor), multiple: better!(offset.multiple) },
            error: better!(error),
        }
    }

    #[inline(always)]
    fn inverse(&self) -> Lanes {
        Lanes::from(1.0).over(self.scale.value(), 0.0)
    }

    /// Each group's codes.
    #[inline(always)]
    pub fn codes<T: Encoding, const LEN: usize>(&self, weights: &[f32], codes: &mut [[u8; LEN]; LANES]) {
        let (inverses, offsets) = (self.inverse(), self.offset.value());
        for (lane, (weights, codes)) in weights.as_chunks::<LEN>().0.iter().zip(codes).enumerate() {
            // This keeps the compiler from vectorising across groups, which takes gathers.
            let (inverse, offset) = black_box((inverses.0[lane], offsets.0[lane]));
            for (codes, &weights) in codes.as_chunks_mut().0.iter_mut().zip(weights.as_chunks().0) {
                *codes = T::LEVELS.code((Lanes(weights) - offset) * inverse).bytes();
            }
        }
    }

    /// What the block stores whose first group is in this lane.
    #[inline(always)]
    pub fn of_block(&self, lane: usize) -> Factors<'_> {
        Factors {
            scale: self.scale.factor.0[lane],
            offset: self.offset.factor.0[lane],
            scale_multiples: &self.scale.multiple.0[lane..],
            offset_multiples: &self.offset.multiple.0[lane..],
        }
    }
}

impl Levels {
    #[inline(always)]
    fn highest(self) -> f32 {
        match self {
            Self::Integers(_, highest) => highest,
            Self::Table(levels) => levels[15].into(),
        }
    }

    #[inline(always)]
    fn nearest(self, x: Lanes) -> Lanes {
        match self {
            Self::Integers(lowest, highest) => x.round_within(lowest, highest),
            Self::Table(levels) => look_up(x, levels, levels),
        }
    }

    /// The index of the nearest, from the lowest.
    #[inline(always)]
    fn code(self, x: Lanes) -> Lanes {
        match self {
            Self::Integers(lowest, _) => self.nearest(x) - lowest,
            Self::Table(levels) => look_up(x, levels, &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]),
        }
    }
}

/// The entry in the place of the nearest of some rising levels.
#[inline(always)]
fn look_up(x: Lanes, levels: &[i8; 16], entries: &[i8; 16]) -> Lanes {
    let mut found = Lanes::from(f32::from(entries[15]));
    for place in (0..15).rev() {
        let halfway = (f32::from(levels[place]) + f32::from(levels[place + 1])) / 2.0;
        found = x.if_below(halfway, f32::from(entries[place]), found);
    }
    found
}
