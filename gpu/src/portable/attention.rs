//! Sizes `attention_portable_decode.cu` and `attention_portable_prompt.cu`, each within 48 KB of shared memory.

use castiron_graph::CacheType;

use super::Portable;
use crate::{AttentionKernels, AttentionShape, DecodeKernel, FlashAttention, KernelSet, PromptKernel};

const THREADS: usize = 256;

impl Portable {
    /// See [`Kernels::attention`](crate::Kernels::attention).
    pub fn attention(shape: AttentionShape, set: &mut KernelSet) -> Box<dyn AttentionKernels> {
        Box::new(FlashAttention::new(shape, decode(shape), prompt(shape, set), set))
    }
}

fn decode(shape: AttentionShape) -> DecodeKernel {
    let width = shape.padded_dim();
    // A thread holds at most 32 sums, and 64 bytes each of keys and of values.
    let (held_heads, batch_positions) = (1024 / width.max(256), 1024 / width);
    // Two groups may share a team's heads, if shared memory holds their queries and gates.
    let teams = shape.group_heads().div_ceil(if width <= 512 { 2 * held_heads } else { held_heads });
    let streams = THREADS / 32 / shape.group_heads().div_ceil(teams).div_ceil(held_heads);
    let kernel = shape.kernel("attention_portable_decode").constant("STREAMS", streams);
    DecodeKernel {
        kernel: kernel.constant("BATCH_POSITIONS", batch_positions),
        threads: THREADS,
        shared_bytes: 0,
        teams,
        round_positions: streams * batch_positions,
    }
}

fn prompt(shape: AttentionShape, set: &mut KernelSet) -> PromptKernel {
    // bf16 has no packed dot product, and its pairs take registers as f32.
    let sums = THREADS * if shape.cache_type == CacheType::Bf16 { 32 } else { 64 };
    let queries = (sums / shape.padded_dim()).clamp(16, 64);
    let kernel = shape.kernel("attention_portable_prompt").constant("THREADS", THREADS).constant("QUERIES", queries);
    PromptKernel { id: set.add(kernel), threads: THREADS, shared_bytes: 0, queries }
}
