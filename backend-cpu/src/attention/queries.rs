//! Some queries of one sequence and one key head, taken past a stretch of its pages with a running softmax.
//!
//! A query's arithmetic does not depend on those beside it: a page that it cannot see adds exact zeros.

use std::ops::Range;

use castiron_graph::PAGE_POSITIONS;

use super::page::{GROUP, Side, Stored};
use crate::{
    math,
    product::{Strided, accumulate},
    simd::Simd,
};

/// The most queries in a group, over which the cost of reading a page is spread.
pub const MOST: usize = 48;
/// The positions in a stretch.
pub const STRETCH: usize = 4 * PAGE_POSITIONS;

pub struct Queries {
    /// Padded, turned and scaled.
    pub values: Vec<f32>,
    /// The positions that each sees. Both ends ascend.
    pub seen: Vec<Range<usize>>,
    /// The width of a padded head.
    pub width: usize,
    pub soft_cap: Option<f32>,
}

/// One key head's part of the cache.
#[derive(Clone, Copy)]
pub struct Pages<'a> {
    pub keys: &'a [u8],
    pub values: &'a [u8],
    /// The sequence's pages in order.
    pub table: &'a [u32],
    /// The size of a page of either.
    pub side_bytes: usize,
}

/// What some queries make of some positions.
#[derive(Default)]
pub struct Partial {
    pub weights: Vec<Weight>,
    /// For each query, the values times `e^(score - top)`.
    pub sums: Vec<f32>,
}

#[derive(Clone, Copy)]
pub struct Weight {
    /// The largest score.
    pub top: f32,
    /// The sum of `e^(score - top)`.
    pub total: f32,
}

#[repr(align(64))]
struct Scores([[f32; PAGE_POSITIONS]; MOST]);

impl Weight {
    /// Rescales what there is so far, if there is a new top.
    #[inline(always)]
    fn allow<S: Simd>(&mut self, simd: S, top: f32, sums: &mut [f32]) {
        if top > self.top {
            let factor = math::exp(simd, self.top - top);
            math::scale(simd, sums, factor);
            *self = Self { top, total: self.total * factor };
        }
    }
}

impl Partial {
    pub fn new(count: usize, width: usize) -> Self {
        Self { weights: vec![Weight { top: f32::MIN, total: 0.0 }; count], sums: vec![0.0; count * width] }
    }

    #[inline(always)]
    pub fn merge<S: Simd>(&mut self, simd: S, other: &Self) {
        let width = self.sums.len() / self.weights.len();
        for (index, (weight, sums)) in self.weights.iter_mut().zip(self.sums.chunks_exact_mut(width)).enumerate() {
            let Weight { top, total } = other.weights[index];
            weight.allow(simd, top, sums);
            let factor = math::exp(simd, top - weight.top);
            weight.total += factor * total;
            math::add_scaled(simd, sums, &other.sums[index * width..], factor);
        }
    }
}

impl Queries {
    pub fn attend<S: Simd, T: Stored>(&self, simd: S, pages: Pages, stretch: usize) -> Partial {
        simd.enable(
            #[inline(always)]
            || {
                let count = self.seen.len();
                let first = (stretch * STRETCH).max(self.seen[0].start) / PAGE_POSITIONS;
                let end = ((stretch + 1) * STRETCH).min(self.seen[count - 1].end);
                let (mut partial, mut scores) =
                    (Partial::new(count, self.width), Scores([[0.0; PAGE_POSITIONS]; MOST]));
                for page in first..end.div_ceil(PAGE_POSITIONS) {
                    let (start, scores) = (page * PAGE_POSITIONS, &mut scores.0[..count]);
                    let [at, next_at] = [page, (page + 1).min(pages.table.len() - 1)]
                        .map(|page| pages.table[page] as usize * pages.side_bytes);
                    let [keys, values] = [pages.keys, pages.values].map(|side| &side[at..][..pages.side_bytes]);
                    let filled = PAGE_POSITIONS.min(end - start);
                    self.score::<S, T>(simd, keys, filled, scores, values.as_ptr());
                    self.weigh(simd, start, scores, &mut partial);
                    self.gather::<S, T>(
                        simd,
                        values,
                        filled,
                        scores,
                        &mut partial.sums,
                        pages.keys[next_at..].as_ptr(),
                    );
                }
                partial
            },
        )
    }

    /// Like [`gather`](Self::gather), it asks for as much from `ahead` as it reads.
    #[inline(always)]
    fn score<S: Simd, T: Stored>(
        &self,
        simd: S,
        keys: &[u8],
        filled: usize,
        scores: &mut [[f32; PAGE_POSITIONS]],
        ahead: *const u8,
    ) {
        scores.fill([0.0; PAGE_POSITIONS]);
        for position in (0..filled).step_by(2 * S::LANES) {
            accumulate(
                simd,
                (scores.len(), self.width),
                Strided { values: &self.values, stride: self.width },
                #[inline(always)]
                |dimension| {
                    simd.prefetch(
                        ahead.wrapping_add(
                            (position * self.width + dimension * 2 * S::LANES) * (T::GROUP_BYTES / GROUP),
                        ),
                    );
                    T::load(simd, keys, Side::Keys, position, dimension, self.width)
                },
                Strided { values: &mut scores.as_flattened_mut()[position..], stride: PAGE_POSITIONS },
            );
        }
    }

    /// Turns the scores of the page at `start` into weights.
    #[inline(always)]
    fn weigh<S: Simd>(&self, simd: S, start: usize, scores: &mut [[f32; PAGE_POSITIONS]], partial: &mut Partial) {
        if let Some(cap) = self.soft_cap {
            math::soft_cap(simd, scores.as_flattened_mut(), cap);
        }
        let results = partial.weights.iter_mut().zip(partial.sums.chunks_exact_mut(self.width));
        for ((scores, seen), (weight, sums)) in scores.iter_mut().zip(&self.seen).zip(results) {
            if seen.start > start || seen.end < start + PAGE_POSITIONS {
                let [first, end] =
                    [seen.start, seen.end].map(|position| position.saturating_sub(start).min(PAGE_POSITIONS) as u32);
                for (position, score) in (0..).zip(scores.iter_mut()) {
                    *score = if (position >= first) & (position < end) { *score } else { f32::NEG_INFINITY };
                }
            }
            weight.allow(simd, math::largest(simd, scores), sums);
            weight.total += math::exponentiate(simd, scores, weight.top);
        }
    }

    #[inline(always)]
    fn gather<S: Simd, T: Stored>(
        &self,
        simd: S,
        values: &[u8],
        filled: usize,
        weights: &[[f32; PAGE_POSITIONS]],
        sums: &mut [f32],
        ahead: *const u8,
    ) {
        for dimension in (0..self.width).step_by(2 * S::LANES) {
            accumulate(
                simd,
                (weights.len(), filled),
                Strided { values: weights.as_flattened(), stride: PAGE_POSITIONS },
                #[inline(always)]
                |position| {
                    simd.prefetch(ahead.wrapping_add(
                        (dimension * PAGE_POSITIONS + position * 2 * S::LANES) * (T::GROUP_BYTES / GROUP),
                    ));
                    T::load(simd, values, Side::Values, position, dimension, self.width)
                },
                Strided { values: &mut sums[dimension..], stride: self.width },
            );
        }
    }
}
