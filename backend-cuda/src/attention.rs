//! Sizes `attention_decode.cu` and `attention_prompt.cu` for a target.

use castiron_gpu::{AttentionShape, DecodeKernel, FlashAttention, KernelSet, PromptKernel};
use castiron_graph::CacheType;

use crate::{
    args::RING_SLOTS,
    kernels::{COPYING_WARPS, DECLARED_SHARED_BYTES},
    target::Target,
};

/// The queries of wider heads would crowd the keys out of shared memory.
const WIDEST_HEAD: usize = 512;
/// The positions that a warp takes at a time in decoding, and the queries that it holds in a prompt.
const WARP_ROWS: usize = 16;
/// The columns of `mma`, which are query heads in decoding.
const TEAM_HEADS: usize = 8;
const MOST_DECODE_WARPS: usize = 12;
/// The most columns of a head whose sums one warp holds.
const DECODE_SLICE: usize = 128;
const PROMPT_SLICE: usize = 256;
/// The widest head whose queries stay in registers through a prompt.
const WIDEST_HELD_QUERY: usize = 128;

/// `None` if the target cannot run this shape on its tensor cores.
pub(crate) fn on_tensor_cores(target: Target, shape: AttentionShape, set: &mut KernelSet) -> Option<FlashAttention> {
    let lacks_type = shape.cache_type == CacheType::Bf16 && target.tier < 80;
    if target.portable || lacks_type || shape.head_dim > WIDEST_HEAD {
        return None;
    }
    let (decode, prompt) = (Decode::fit(target, shape)?, Prompt::fit(target, shape)?);
    Some(FlashAttention::new(shape, decode.kernel(shape), prompt.kernel(shape, set), set))
}

struct Decode {
    streams: usize,
    slices: usize,
    shared_bytes: usize,
}

impl Decode {
    fn fit(target: Target, shape: AttentionShape) -> Option<Self> {
        let room = if target.tier >= 80 { target.half_shared_bytes(false) } else { target.shared_bytes };
        let shared_bytes = room - DECLARED_SHARED_BYTES - shape.staged_bytes(TEAM_HEADS);
        let stream_bytes = 2 * WARP_ROWS * shape.padded_dim() * size_of::<u16>();
        let slices = shape.padded_dim().div_ceil(DECODE_SLICE);
        let streams = (shared_bytes / stream_bytes).min(MOST_DECODE_WARPS / slices);
        (streams > 0).then_some(Self { streams, slices, shared_bytes })
    }

    fn kernel(self, shape: AttentionShape) -> DecodeKernel {
        DecodeKernel {
            kernel: shape.kernel("attention_decode").constant("SLICES", self.slices),
            threads: self.streams * self.slices * 32,
            shared_bytes: self.shared_bytes,
            teams: shape.group_heads().div_ceil(TEAM_HEADS),
            round_positions: self.streams * WARP_ROWS,
        }
    }
}

struct Prompt {
    warps: usize,
    slices: usize,
    keys: usize,
    slots: usize,
    holds_queries: bool,
    shared_bytes: usize,
}

impl Prompt {
    fn fit(target: Target, shape: AttentionShape) -> Option<Self> {
        let (head_bytes, holds_queries) =
            (shape.padded_dim() * size_of::<u16>(), shape.padded_dim() <= WIDEST_HELD_QUERY);
        // Only with wgmma do the copying warps hand over their registers, which wide heads need.
        let warps = if holds_queries || target.has_wgmma { 8 } else { 4 };
        let slices = shape.padded_dim().div_ceil(PROMPT_SLICE);
        let query_bytes = if holds_queries { 0 } else { warps / slices * WARP_ROWS * head_bytes };
        // wgmma reaches its full rate with 128 keys, if the registers can hold their scores.
        let most_keys = if target.has_wgmma && holds_queries && shape.cache_type != CacheType::Q8_0 { 128 } else { 64 };
        let room = target.shared_bytes - DECLARED_SHARED_BYTES - query_bytes;
        let keys = [most_keys, 32, 16].into_iter().find(|keys| 2 * keys * head_bytes <= room)?;
        let slots = (room / (keys * head_bytes)).min(RING_SLOTS);
        Some(Self { warps, slices, keys, slots, holds_queries, shared_bytes: slots * keys * head_bytes + query_bytes })
    }

    fn kernel(self, shape: AttentionShape, set: &mut KernelSet) -> PromptKernel {
        let Self { warps, slices, keys, slots, holds_queries, shared_bytes } = self;
        let kernel = (shape.kernel("attention_prompt").constant("WARPS", warps))
            .constant("SLICES", slices)
            .constant("KEYS", keys)
            .constant("SLOTS", slots)
            .constant("HOLDS_QUERIES", holds_queries.into());
        let (threads, queries) = ((warps + COPYING_WARPS) * 32, warps / slices * WARP_ROWS);
        PromptKernel { id: set.add(kernel), threads, shared_bytes, queries }
    }
}
