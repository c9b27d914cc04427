//! Divides attention between `attention_decode.cu` and `attention_prompt.cu`.

use castiron_gpu::{
    AttentionKernels, AttentionShape, AttentionWork, CacheStore, Context, KernelId, KernelSet, Launch, SpanInfo,
    args::{AttentionArgs, QueryBlock, Split},
};
use castiron_graph::{CacheType, PAGE_POSITIONS};

use crate::{
    args::RING_SLOTS,
    kernels::{COPYING_WARPS, DECLARED_SHARED_BYTES},
    target::Target,
};

/// Wider heads would not fit in registers.
const WIDEST_HEAD: usize = 256;
/// The positions that a warp takes at a time in decoding, and the queries that it holds in a prompt.
const WARP_ROWS: usize = 16;
const MOST_DECODE_WARPS: usize = 12;
const PROMPT_WARPS: usize = 8;

pub(crate) struct FlashAttention {
    shape: AttentionShape,
    store: CacheStore,
    decode: KernelId,
    decode_warps: usize,
    decode_shared_bytes: usize,
    prompt: KernelId,
    prompt_shared_bytes: usize,
}

impl FlashAttention {
    /// `None` if the target cannot run this shape on its tensor cores.
    pub(crate) fn new(target: Target, shape: AttentionShape, set: &mut KernelSet) -> Option<Self> {
        let head_bytes = shape.padded_dim() * size_of::<u16>();
        // wgmma reaches its full rate with 128 keys, if the registers can hold their scores.
        let has_registers = shape.padded_dim() <= 128 && shape.cache_type != CacheType::Q8_0;
        let pages = if target.has_wgmma && has_registers { 2 } else { 1 };
        let (slot_bytes, warp_bytes) = (pages * PAGE_POSITIONS * head_bytes, 2 * WARP_ROWS * head_bytes);
        let slots = ((target.shared_bytes - DECLARED_SHARED_BYTES) / slot_bytes).min(RING_SLOTS);
        let lacks_type = shape.cache_type == CacheType::Bf16 && target.tier < 80;
        if target.portable || lacks_type || shape.head_dim > WIDEST_HEAD || slots < 2 {
            return None;
        }
        // The kernel declares 8 queries, a key and a value.
        let room = if target.tier >= 80 { target.half_shared_bytes(false) } else { target.shared_bytes };
        let decode_shared_bytes = room - DECLARED_SHARED_BYTES - 10 * head_bytes;
        let decode_warps = (decode_shared_bytes / warp_bytes).min(MOST_DECODE_WARPS);
        Some(Self {
            shape,
            store: CacheStore::new(shape, 2, set),
            decode: set.add(shape.kernel("attention_decode").constant("WARPS", decode_warps)),
            decode_warps,
            decode_shared_bytes,
            prompt: set.add(
                shape
                    .kernel("attention_prompt")
                    .constant("WARPS", PROMPT_WARPS)
                    .constant("SLOTS", slots)
                    .constant("PAGES", pages),
            ),
            prompt_shared_bytes: slots * slot_bytes,
        })
    }

    /// Blocks for each split: one for up to 8 query heads of each key head.
    fn teams(&self) -> usize {
        self.shape.kv_heads * self.shape.group_heads().div_ceil(8)
    }

    /// Splits depend on the sequence's length alone, so a row has the same bits among any others.
    fn split(&self, span: SpanInfo, multiprocessors: usize, splits: &mut Vec<Split>) {
        let batches = (span.position + 1).div_ceil(WARP_ROWS);
        let rounds = batches.div_ceil(self.decode_warps);
        // Joining splits costs about as much as two more rounds.
        let count = if rounds <= 3 { 1 } else { rounds.div_ceil(2).min((multiprocessors / self.teams()).max(1)) };
        let (first_of_row, boundary) =
            (splits.len() as i32, |index: usize| (batches * index / count * WARP_ROWS).min(span.position + 1));
        splits.extend((0..count).map(|index| Split {
            row: span.row as i32,
            position: span.position as i32,
            first_page: span.first_page as i32,
            start: boundary(index) as i32,
            end: boundary(index + 1) as i32,
            index: index as i32,
            count: count as i32,
            first_of_row,
        }));
    }
}

impl AttentionKernels for FlashAttention {
    fn divide(&self, span: SpanInfo, multiprocessors: usize, work: &mut AttentionWork) {
        if span.rows == 1 {
            return self.split(span, multiprocessors, &mut work.splits);
        }
        let (queries, block) = (span.rows * self.shape.group_heads(), PROMPT_WARPS * WARP_ROWS);
        // The last queries see the most keys, so they start first.
        work.query_blocks.extend((0..queries).step_by(block).rev().map(|first| QueryBlock {
            row: span.row as i32,
            position: span.position as i32,
            first_page: span.first_page as i32,
            first_query: first as i32,
            end_query: queries.min(first + block) as i32,
        }));
    }

    fn split_bytes(&self) -> usize {
        self.shape.heads * (self.shape.padded_dim() + 4) * size_of::<f32>()
    }

    fn launches(&self, args: AttentionArgs, work: &AttentionWork, context: &Context) -> Vec<Launch> {
        let mut launches = Vec::new();
        if !work.splits.is_empty() {
            // A second block on each SM loads while the first joins its sums, but leaves no room for the next launch.
            let crowded = args.output.rows as usize * self.teams() > context.multiprocessors;
            let blocks = context.multiprocessors * if crowded { 2 } else { 1 };
            let launch = Launch::new(self.decode, [blocks, 1], self.decode_warps * 32, args);
            launches.push(Launch { shared_bytes: self.decode_shared_bytes, ..launch });
        }
        if !work.query_blocks.is_empty() {
            let blocks = [work.query_blocks.len() * self.shape.kv_heads, 1];
            let launch = Launch::new(self.prompt, blocks, (PROMPT_WARPS + COPYING_WARPS) * 32, args);
            launches.extend([self.store.launch(args), Launch { shared_bytes: self.prompt_shared_bytes, ..launch }]);
        }
        launches
    }
}
