//! Tensors whose last rows lie beyond a 32-bit index.

use std::sync::Arc;

use super::{Table, plain_rows, step, trial};
use crate::{
    Bytes, CacheType, Graph, Input, Result, Weight,
    WeightType::Q4_0,
    conformance::{Trial, attention_graph, attention_rows, attention_shape, matmul_graph, span},
};

const INPUTS: usize = 1 << 14;
/// The rows past 2³¹ weights.
const BEYOND: usize = 40;
const OUTPUTS: usize = (1 << 31) / INPUTS + BEYOND;

pub(super) fn add(table: &mut Table) {
    table.case("large/matmul", || plain_rows(matmul_graph(&large_weight()?)?, &[1, 18]));
    table.case("large/embed", || {
        let mut graph = Graph::new();
        graph.embed(&large_weight()?)?;
        trial(graph, [step([span(Input::Tokens(vec![OUTPUTS as u32 - 1, BEYOND as u32 - 1]), 0, &[], 0)])])
    });
    table.case("large/attention", || {
        // A page holds 128 KiB of keys, so these two meet if an offset wraps at 4 GiB, or an index at 2³¹.
        let pages = [1 << 15, 0];
        let steps = [step([attention_rows(100, 0, &pages, 1)]), step([attention_rows(1, 100, &pages, 2)])];
        Trial::new(attention_graph(attention_shape(8, 8, 128), None)?, CacheType::F16, steps.into())
    });
}

/// Zeros, which cost no memory until they are copied, and then a few random rows.
fn large_weight() -> Result<Arc<Weight>> {
    let last = Q4_0.random_blocks(BEYOND * INPUTS, 1);
    let mut blocks = vec![0; last.len() / BEYOND * OUTPUTS];
    let start = blocks.len() - last.len();
    blocks[start..].copy_from_slice(&last);
    Ok(Arc::new(Weight::new("large", Q4_0, OUTPUTS, INPUTS, Bytes::new(blocks))?))
}
