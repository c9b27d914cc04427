//! The arguments of a delta net's kernels.

use crate::args::{Address, StepInfo};

/// The most long spans in one launch.
pub const MOST_SPANS: usize = 16;

crate::device_structs! {
    /// A delta net's rows, state and constants. `delta_decode.cu` takes it alone.
    struct DeltaArgs {
        step: Address<StepInfo>,
        mixed: Address<f32>,
        gate: Address<f32>,
        decay: Address<f32>,
        strength: Address<f32>,
        output: Address<f32>,
        /// The first slot.
        states: Address<f32>,
        convolution: Address<f32>,
        decay_rates: Address<f32>,
        decay_biases: Address<f32>,
        gains: Address<f32>,
        /// One for each key head of each row.
        counters: Address<u32>,
        scratch: Address<u8>,
        epsilon: f32,
        /// Where a launch of `delta_decode.cu` starts.
        first_row: i32,
    }

    /// A span that is too long for a chain.
    struct DeltaSpan {
        row: i32,
        /// Where its chunks start among those of the launch.
        first_chunk: i32,
    }

    /// For the kernels that take long spans.
    struct DeltaPromptArgs {
        net: DeltaArgs,
        spans: [DeltaSpan; MOST_SPANS],
        span_count: i32,
        chunks: i32,
    }
}
