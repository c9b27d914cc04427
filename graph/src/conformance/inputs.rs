//! Random weights, rows and steps. Each depends on its arguments alone.

use std::sync::Arc;

use super::ATTENTION_INPUTS;
use crate::{Bytes, Error, Input, PAGE_POSITIONS, Result, Span, Step, Weight, WeightType, choice::draw};

/// A matrix whose weights have an rms near 0.02.
pub fn random_weight(weight_type: WeightType, outputs: usize, inputs: usize, seed: u64) -> Result<Arc<Weight>> {
    let name = format!("{outputs}x{inputs}");
    // Beyond any machine's memory, where allocating would abort.
    let count = outputs.checked_mul(inputs).filter(|&count| count as u64 <= 1 << 36);
    let count = count.ok_or_else(|| Error::Shape(format!("{name}: too many weights")))?;
    let (blocks, scale) = weight_type.random_blocks_and_scale(count, seed);
    Ok(Arc::new(Weight::new(name, weight_type, outputs, inputs, Bytes::new(blocks))?.scaled(scale)))
}

/// Rows of values that are nearly normal, with mean zero and rms one.
pub fn random_rows(rows: usize, width: usize, seed: u64) -> Vec<f32> {
    let value = |index| {
        let bits = draw(!seed, index);
        let uniforms = [0, 16, 32, 48].map(|shift| f32::from((bits >> shift) as u16) / 65535.0 - 0.5);
        uniforms.iter().sum::<f32>() * 3f32.sqrt()
    };
    (0..rows * width).map(value).collect()
}

/// A span with greedy sampling. Of the sequence's `pages` it takes as many as `position` and the input's rows need, or
/// all if there are fewer. `width` is that of the graph's first node, and every row is an output.
pub fn span(input: Input, position: usize, pages: &[u32], width: usize) -> Span {
    let rows = input.rows(width);
    let pages = pages.iter().copied().take((position + rows).div_ceil(PAGE_POSITIONS)).collect();
    Span::new(input, position, pages, rows)
}

/// Random rows of a sequence for an [`attention_graph`](super::attention_graph), all of them outputs.
pub fn attention_rows(rows: usize, position: usize, pages: &[u32], seed: u64) -> Span {
    // This brings queries, keys and values to an rms near one.
    let values = random_rows(rows, ATTENTION_INPUTS, seed).into_iter().map(|value| value * 6.0).collect();
    span(Input::Values(values), position, pages, ATTENTION_INPUTS)
}

/// Steps that fill `pages` of an [`attention_graph`](super::attention_graph)'s cache, eight at a time.
///
/// Each page is written as a sequence of its own, so the cost is linear. A sequence that then lists them has a history.
pub fn attention_history(pages: &[u32]) -> Vec<Step> {
    let fill = |&page: &u32| Span { outputs: 0, ..attention_rows(PAGE_POSITIONS, 0, &[page], !u64::from(page)) };
    pages.chunks(8).map(|pages| Step { spans: pages.iter().map(fill).collect(), ..Step::default() }).collect()
}
