//! The arguments of attention and of the row-wise ops, which share RoPE.

use super::{Activations, Address, StepInfo};

crate::device_structs! {
    /// A rotary embedding. Its shape is among the kernel's constants.
    struct Rope {
        /// For each pair, its turns per position times 2^64.
        turns: Address<u64>,
        /// The same in a long span.
        long_turns: Address<u64>,
        gain: f32,
    }

    /// An RMS norm.
    struct Norm {
        gains: Address<f32>,
        epsilon: f32,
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

    /// For every attention kernel. Its constants say which of the fields after `scale` it reads.
    struct AttentionArgs {
        step: Address<StepInfo>,
        queries: Address<f32>,
        keys: Address<f32>,
        values: Address<f32>,
        cache: Address<u8>,
        partials: Address<u8>,
        counters: Address<u32>,
        output: Activations,
        scale: f32,
        soft_cap: f32,
        rope: Rope,
        sharpening_rate: f32,
        sharpening_period: u32,
        query_norm: Norm,
        key_norm: Norm,
        value_norm: Norm,
        sinks: Address<f32>,
        gate: Address<f32>,
    }

    /// For `rowwise.cu`. Each op reads the fields that it needs.
    struct RowwiseArgs {
        step: Address<StepInfo>,
        a: Address<f32>,
        b: Address<f32>,
        /// A bias, a norm's gains, or the indices of columns.
        vector: Address<u8>,
        output: Address<f32>,
        rope: Rope,
        width: i32,
        input_width: i32,
        /// The width of a head, or of what a norm spans.
        run: i32,
        /// An epsilon, a factor or a cap.
        number: f32,
    }

    /// For `norm_sum.cu`.
    struct NormSumArgs {
        residual: Address<f32>,
        terms: [Address<f32>; 2],
        output: Address<f32>,
        /// Of each term, if there are two.
        term_norms: [Norm; 2],
        norm: Norm,
        width: i32,
        factor: f32,
    }
}
