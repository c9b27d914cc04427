//! The arguments of attention and of the row-wise ops, which share RoPE.

use super::{Activations, Address, StepInfo};

crate::device_structs! {
    /// A rotary embedding, or none if the turns are null.
    struct Rope {
        /// For each pair, its turns per position times 2^64.
        turns: Address<u64>,
        /// Whether a pair's elements are half a head apart.
        halves: i32,
    }

    /// Some of the positions that a span of one row attends to.
    struct Split {
        row: i32,
        position: i32,
        first_page: i32,
        start: i32,
        end: i32,
        /// Its place among the row's splits, their number, and the place of the first among the step's.
        index: i32,
        count: i32,
        first_of_row: i32,
    }

    /// Some queries of a longer span. They count a key head's query heads within each of the span's rows.
    struct QueryBlock {
        /// The span's first row, and that row's position.
        row: i32,
        position: i32,
        first_page: i32,
        first_query: i32,
        end_query: i32,
    }

    /// For every attention kernel.
    struct AttentionArgs {
        step: Address<StepInfo>,
        queries: Address<f32>,
        keys: Address<f32>,
        values: Address<f32>,
        cache: Address<u8>,
        partials: Address<u8>,
        counters: Address<u32>,
        output: Activations,
        rope: Rope,
        scale: f32,
    }

    /// For `rowwise.cu`. Each op reads the fields that it needs.
    struct RowwiseArgs {
        step: Address<StepInfo>,
        a: Address<f32>,
        b: Address<f32>,
        vector: Address<f32>,
        output: Address<f32>,
        rope: Rope,
        width: i32,
        head_dim: i32,
        epsilon: f32,
    }
}
