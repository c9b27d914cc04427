//! Divides a step between a kernel for spans of one row and a kernel for prompts.

use super::{AttentionKernels, AttentionShape, AttentionWork};
use crate::{
    Context, Kernel, KernelId, KernelSet, Launch, SpanInfo,
    args::{AttentionArgs, QueryBlock, Split},
    kernels::Fixed,
};

/// Splits start at multiples of this.
const SPLIT_POSITIONS: usize = 16;
/// The splits whose sums a thread loads at once.
const JOINED_AT_ONCE: usize = 12;

/// A kernel built on `split.cuh`, whose blocks take splits in turn.
pub struct DecodeKernel {
    /// With its own constants. Those of `split.cuh` are added to it.
    pub kernel: Kernel,
    /// Threads in a block.
    pub threads: usize,
    /// Dynamic shared memory for a block.
    pub shared_bytes: usize,
    /// The blocks that share a key head's query heads.
    pub teams: usize,
    /// The positions that a block takes at a time.
    pub round_positions: usize,
}

/// A kernel that takes a query block of one key head in each block.
pub struct PromptKernel {
    /// The kernel.
    pub id: KernelId,
    /// Threads in a block.
    pub threads: usize,
    /// Dynamic shared memory for a block.
    pub shared_bytes: usize,
    /// Queries in a block, at least 16.
    pub queries: usize,
}

/// Attention by a backend's two kernels.
pub struct FlashAttention {
    shape: AttentionShape,
    decode: DecodeKernel,
    decode_id: KernelId,
    /// Stores a prompt's keys and values, unless the cache is another stage's.
    store: Option<Fixed>,
    prompt: PromptKernel,
}

impl FlashAttention {
    /// Adds to `set` the decoding kernel, and the one that stores a prompt's keys and values.
    pub fn new(shape: AttentionShape, decode: DecodeKernel, prompt: PromptKernel, set: &mut KernelSet) -> Self {
        let threads = 32 * shape.kv_heads.next_multiple_of(2).min(8);
        let store = (!shape.extras.shares_cache).then(|| Fixed::new(shape.kernel("cache_store"), threads, set));
        let kernel = decode.kernel.clone().constant("THREADS", decode.threads).constant("TEAMS", decode.teams);
        let decode_id = set.add(kernel.constant("JOINED_AT_ONCE", JOINED_AT_ONCE));
        Self { shape, decode, decode_id, store, prompt }
    }

    fn blocks_per_split(&self) -> usize {
        self.shape.kv_heads * self.decode.teams
    }

    /// How many splits suit a row that sees so many positions.
    fn split_count(&self, seen: usize, multiprocessors: usize) -> usize {
        let DecodeKernel { threads, teams, round_positions, .. } = self.decode;
        let rounds = seen.div_ceil(round_positions);
        // Joining splits costs about as much as two more rounds.
        if rounds <= 3 {
            return 1;
        }
        // One block joins them, and each of its waits for memory takes about half a round. With wide heads it would soon
        // spend more time than further splits save.
        let passes = (self.shape.group_heads().div_ceil(teams) * self.shape.head_dim / 2).div_ceil(threads);
        let balanced = (2 * rounds * JOINED_AT_ONCE / passes).isqrt();
        let resident = multiprocessors / self.blocks_per_split();
        rounds.div_ceil(2).min(balanced).min(resident).min(seen / SPLIT_POSITIONS).max(1)
    }

    /// Splits depend on the sequence's length alone, so a row has the same bits among any others.
    fn split(&self, span: SpanInfo, multiprocessors: usize, splits: &mut Vec<Split>) {
        let end = span.position + 1;
        let seen = self.shape.window.map_or(end, |window| window.min(end));
        let count = self.split_count(seen, multiprocessors);
        let skipped = (end - seen) / SPLIT_POSITIONS;
        let batches = end.div_ceil(SPLIT_POSITIONS) - skipped;
        let boundary = |index: usize| ((skipped + batches * index / count) * SPLIT_POSITIONS).min(end);
        let first_of_row = splits.len() as i32;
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
        let (queries, block) = (span.rows * self.shape.group_heads(), self.prompt.queries);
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
        let (mut launches, rows) = (Vec::new(), args.output.rows as usize);
        let store = || self.store.map(|store| store.launch([rows, 1], args));
        launches.extend(work.is_stepwise.then(store).flatten());
        if !work.splits.is_empty() {
            let DecodeKernel { threads, shared_bytes, .. } = self.decode;
            // A second block on each multiprocessor loads while the first joins its sums, but leaves no room
            // for the next launch.
            let crowded = rows * self.blocks_per_split() > context.multiprocessors;
            let blocks = context.multiprocessors * if crowded { 2 } else { 1 };
            // It reads the cache before it waits for the launch ahead.
            let may_overlap = launches.is_empty();
            launches.push(Launch {
                shared_bytes,
                may_overlap,
                ..Launch::new(self.decode_id, [blocks, 1], threads, args)
            });
        }
        if !work.query_blocks.is_empty() {
            let PromptKernel { id, threads, shared_bytes, .. } = self.prompt;
            let blocks = [work.query_blocks.len() * self.shape.kv_heads, 1];
            launches.extend(store());
            launches.push(Launch { shared_bytes, ..Launch::new(id, blocks, threads, args) });
        }
        launches
    }
}
