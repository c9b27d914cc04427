//! Some queries of one sequence and one key head, taken past its pages with a running softmax.
//!
//! A query's arithmetic does not depend on those beside it: a page that it cannot see adds exact zeros.

use castiron_graph::{Attention, PAGE_POSITIONS, Span};

use super::page::{Side, Stored};
use crate::{
    math,
    product::{Strided, accumulate},
    simd::Simd,
};

/// The most queries in a task, over which the cost of reading a page is spread.
pub const MOST: usize = 48;

/// One head of one row.
pub struct Query<'a> {
    /// The row within the step.
    pub row: usize,
    pub position: usize,
    pub sink: Option<f32>,
    pub values: &'a [f32],
    pub result: &'a mut [f32],
}

/// One key head's part of the cache.
#[derive(Clone, Copy)]
pub struct Pages<'a> {
    pub bytes: &'a [u8],
    /// The size of a page's keys, which its values follow.
    pub side_bytes: usize,
    /// The width of a padded head.
    pub width: usize,
}

/// Writes the results of `queries`, whose positions ascend. `scaled` holds them padded, turned and scaled.
#[inline(always)]
pub fn attend<S: Simd, T: Stored>(
    simd: S,
    shape: &Attention,
    pages: Pages,
    span: &Span,
    scaled: &[f32],
    queries: &mut [Query],
) {
    let Pages { bytes, side_bytes, width } = pages;
    let (count, end) = (queries.len(), queries[queries.len() - 1].position + 1);
    let mut sums = vec![0.0; count * width];
    let (mut tops, mut totals) = ([f32::MIN; MOST], [0.0; MOST]);
    let mut scores = [[0.0; PAGE_POSITIONS]; MOST];
    for (index, query) in queries.iter().enumerate() {
        if let Some(sink) = query.sink.filter(|&sink| sink != f32::NEG_INFINITY) {
            (tops[index], totals[index]) = (sink, 1.0);
        }
    }

    let unseen = shape.first_seen(queries[0].position) / PAGE_POSITIONS;
    for (start, &page) in (0..end).step_by(PAGE_POSITIONS).zip(span.pages_of(shape)).skip(unseen) {
        let (keys, values) = bytes[page as usize * 2 * side_bytes..][..2 * side_bytes].split_at(side_bytes);
        let filled = PAGE_POSITIONS.min(end - start);

        scores[..count].fill([0.0; PAGE_POSITIONS]);
        for position in (0..filled).step_by(2 * S::LANES) {
            accumulate(
                simd,
                (count, width),
                Strided { values: scaled, stride: width },
                #[inline(always)]
                |dimension| T::load(simd, keys, Side::Keys, position, dimension, width),
                Strided { values: &mut scores.as_flattened_mut()[position..], stride: PAGE_POSITIONS },
            );
        }

        for (index, (query, sums)) in queries.iter().zip(sums.chunks_exact_mut(width)).enumerate() {
            let scores = &mut scores[index];
            if let Some(cap) = shape.soft_cap {
                math::soft_cap(simd, scores, cap);
            }
            scores[..shape.first_seen(query.position).saturating_sub(start).min(PAGE_POSITIONS)]
                .fill(f32::NEG_INFINITY);
            scores[(query.position + 1).saturating_sub(start).min(PAGE_POSITIONS)..].fill(f32::NEG_INFINITY);
            let top = math::largest(scores);
            if top > tops[index] {
                let factor = math::exp(simd, tops[index] - top);
                math::scale(sums, factor);
                (tops[index], totals[index]) = (top, totals[index] * factor);
            }
            totals[index] += math::exponentiate(simd, scores, tops[index]);
        }

        for dimension in (0..width).step_by(2 * S::LANES) {
            accumulate(
                simd,
                (count, filled),
                Strided { values: scores.as_flattened(), stride: PAGE_POSITIONS },
                #[inline(always)]
                |position| T::load(simd, values, Side::Values, position, dimension, width),
                Strided { values: &mut sums[dimension..], stride: width },
            );
        }
    }

    for ((query, sums), total) in queries.iter_mut().zip(sums.chunks_exact(width)).zip(totals) {
        query.result.copy_from_slice(&sums[..query.values.len()]);
        math::scale(query.result, total.recip());
    }
}
