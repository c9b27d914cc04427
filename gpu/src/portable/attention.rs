//! Sizes `attention_portable_decode.cu` and `attention_portable_prompt.cu`, each within 48 KB of shared memory.

use super::Portable;
use crate::{AttentionKernels, AttentionShape, DecodeKernel, FlashAttention, KernelSet, PromptKernel};

const PROMPT_THREADS: usize = 256;

impl Portable {
    /// See [`Kernels::attention`](crate::Kernels::attention).
    pub fn attention(shape: AttentionShape, set: &mut KernelSet) -> Box<dyn AttentionKernels> {
        Box::new(FlashAttention::new(shape, decode(shape), prompt(shape, set), set))
    }
}

fn decode(shape: AttentionShape) -> DecodeKernel {
    let width = shape.padded_dim();
    // A thread holds its share of a team's queries and sums, and shared memory all the sums of every 32 threads.
    let (most_heads, batch_positions) = match width {
        64 => (8, 16),
        128 => (8, 8),
        256 => (8, 4),
        512 => (4, 2),
        _ => (1, 1),
    };
    let teams = shape.group_heads().div_ceil(most_heads);
    let threads = if shape.group_heads().div_ceil(teams) * width <= 1024 { 256 } else { 128 };
    DecodeKernel {
        kernel: shape.kernel("attention_portable_decode").constant("BATCH_POSITIONS", batch_positions),
        threads,
        shared_bytes: 0,
        teams,
        round_positions: threads / 32 * batch_positions,
        blocks_per_multiprocessor: 256 / threads,
    }
}

fn prompt(shape: AttentionShape, set: &mut KernelSet) -> PromptKernel {
    let queries = ((16 << 10) / shape.padded_dim()).min(64);
    let kernel =
        shape.kernel("attention_portable_prompt").constant("THREADS", PROMPT_THREADS).constant("QUERIES", queries);
    PromptKernel { id: set.add(kernel), threads: PROMPT_THREADS, shared_bytes: 0, queries }
}
