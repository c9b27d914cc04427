// Flash attention for prompts, over a cache that already holds their keys and values.
// Constants: WARPS, SLOTS, PAGES, and those of cache.cuh.
//
// A block takes WARPS * 16 *queries* of one key head, counting its query heads within each position, so they all share
// the sheets that the last warps stream through a ring, PAGES pages a *round*. Queries stay in registers as operand A.
// With wgmma, the softmax of one round runs while the tensor cores add the values of the round before.
#include "cache.cuh"
#include "wgmma.cuh"

constexpr int KEYS = PAGES * PAGE_POSITIONS, STEPS = PADDED_DIM / 16, SLABS = PADDED_DIM / SLAB_COLUMNS;
constexpr int SLAB_BYTES = KEYS * SLAB_ROW_BYTES, SLOT_BYTES = SLABS * SLAB_BYTES, COPYING_WARPS = 4;

// Warps that decode a sheet hold all of it at once, so that they wait for memory only once.
constexpr int COPYING_REGISTERS = Cache::IS_SLABS ? 32 : 88;

using SheetFillers = Fillers<WARPS, COPYING_WARPS>;

// The ring's slots take keys and values in turn.
extern __shared__ __align__(1024) u8 memory[];
__shared__ Ring ring;

// Fills a slot with a round's keys (0) or values (1).
DEVICE void fill_slot(Cursor at, const u8* (&sheets)[PAGES], int which) {
  u8* to = memory + at.slot * SLOT_BYTES;
  if constexpr (Cache::IS_SLABS) {
    constexpr int BYTES = SLAB_BYTES / PAGES;
    Fill<SheetFillers> fill(ring, at);
#pragma unroll
    for (int i = 0; i < SLABS * PAGES; i++) {
      fill.copy(to + i * BYTES, sheets[i % PAGES] + which * Cache::SHEET_BYTES + i / PAGES * BYTES, BYTES,
                Reads::AGAIN);
    }
  } else {
    static_assert(Cache::IS_SLABS || PAGES == 1);
    constexpr int CHUNKS = PADDED_DIM / 8, ROWS_AT_ONCE = SheetFillers::THREADS / CHUNKS, HELD = KEYS / ROWS_AT_ONCE;
    const int row = SheetFillers::thread() / CHUNKS, chunk = SheetFillers::thread() % CHUNKS;
    Packed<Pair, 4> chunks[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++)
      chunks[i] = Cache::load(sheets[0] + which * Cache::SHEET_BYTES, row + i * ROWS_AT_ONCE, chunk);
    ring.await_empty(at);
#pragma unroll
    for (int i = 0; i < HELD; i++)
      *reinterpret_cast<Packed<Pair, 4>*>(to + chunk_offset(KEYS, row + i * ROWS_AT_ONCE, chunk)) = chunks[i];
    ring.mark_filled(at.slot);
  }
}

DEVICE void stream_sheets(const AttentionArgs& args, const QueryBlock& block, int kv_head, int last_position) {
  const u32* pages = args.step->pages + block.first_page;
  const int last_page = last_position / PAGE_POSITIONS;
  Cursor at;
  for (int first = 0; first <= last_page; first += PAGES) {
    // The last page stands in for any that the sequence lacks, all of whose positions are masked.
    const u8* sheets[PAGES];
#pragma unroll
    for (int i = 0; i < PAGES; i++) sheets[i] = sheet_of(args, pages[smaller(first + i, last_page)], kv_head);
#pragma unroll 1
    for (int which = 0; which < 2; which++, at.advance(SLOTS)) fill_slot(at, sheets, which);
  }
}

// One warp's 16 queries. A thread has queries g and g + 8.
struct Flash {
  FragmentA queries[STEPS], weights[KEYS / 16];
  f32 scores[KEYS / 2], sums[PADDED_DIM / 2] = {};
  f32 peaks[2] = {-3e38f, -3e38f}, totals[2] = {}, fades[2];
  int positions[2];

  DEVICE void start_scores(Cursor at) {
    const u32 keys = shared_address(memory + at.slot * SLOT_BYTES);
    ring.await_full(at);
#if HAS_WGMMA
    begin_products();
    wgmma<KEYS, Pair, false, false>(scores, queries[0], describe_slabs(keys));
#pragma unroll
    for (int step = 1; step < STEPS; step++) {
      wgmma<KEYS, Pair>(scores, queries[step], describe_slabs(keys) + (step / 4 * SLAB_BYTES + step % 4 * 32) / 16);
    }
    end_product_group();
#else
    for (f32& score : scores) score = 0;
#pragma unroll
    for (int step = 0; step < STEPS; step += 2) {
      const u32 own = keys + chunk_offset(KEYS, lane_index() % 8, step * 2 + lane_index() / 8);
#pragma unroll
      for (int group = 0; group < KEYS / 8; group++) {
        const FragmentA b = load_blocks(own + group * 8 * SLAB_ROW_BYTES);
        mma<Pair>(scores + group * 4, queries[step], b.blocks[0], b.blocks[1]);
        mma<Pair>(scores + group * 4, queries[step + 1], b.blocks[2], b.blocks[3]);
      }
    }
#endif
  }

  DEVICE void start_sums(Cursor at) {
    const u32 values = shared_address(memory + at.slot * SLOT_BYTES);
    ring.await_full(at);
    begin_products();
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++) {
#if HAS_WGMMA
      wgmma<PADDED_DIM, Pair, true>(sums, weights[step], describe_slabs(values, SLAB_BYTES) + step * SLAB_ROW_BYTES);
#else
#pragma unroll
      for (int group = 0; group < PADDED_DIM / 8; group += 2) {
        const u32 offset = chunk_offset(KEYS, lane_index() % 16, group + lane_index() / 16);
        const FragmentA b = load_transposed_blocks(values + offset + step * 16 * SLAB_ROW_BYTES);
        mma<Pair>(sums + group * 4, weights[step], b.blocks[0], b.blocks[1]);
        mma<Pair>(sums + group * 4 + 4, weights[step], b.blocks[2], b.blocks[3]);
      }
#endif
    }
    end_product_group();
  }

  // Turns a round's scores into unnormalised weights, in place.
  DEVICE void exponentiate(int round, bool masked, f32 scale) {
    pin(scores);
    if (masked) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++) {
        if (round * KEYS + i / 4 * 8 + lane_index() % 4 * 2 + i % 2 > positions[i / 2 % 2]) scores[i] = -infinity();
      }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const auto score = [&](int i) -> f32& { return scores[i / 2 * 4 + half * 2 + i % 2]; };
      f32 peak = score(0);
#pragma unroll
      for (int i = 1; i < KEYS / 4; i++) peak = fmaxf(peak, score(i));
      peak = fmaxf(peaks[half], reduce_lanes<1, 4>(peak, Largest{}) * scale);
      fades[half] = fast_exp2(peaks[half] - peak);
      peaks[half] = peak;
      totals[half] *= fades[half];
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) totals[half] += score(i) = fast_exp2(fmaf(score(i), scale, -peak));
    }
    pin(scores);
  }

  // Readies those weights, and the sums so far, for the round's values.
  DEVICE void adopt_weights() {
    pin(sums);
    if (__any_sync(~0u, fades[0] != 1 || fades[1] != 1)) {
#pragma unroll
      for (int i = 0; i < PADDED_DIM / 2; i++) sums[i] *= fades[i / 2 % 2];
    }
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) {
      weights[i / 4].blocks[i % 4] = ggml_cuda_cast<Pair>(f32x2{scores[2 * i], scores[2 * i + 1]}).bits;
    }
#pragma unroll
    for (FragmentA& a : weights) pin(a);
    pin(sums);
  }
};

DEVICE void attend(const AttentionArgs& args, const QueryBlock& block, int kv_head, int rounds, int warp) {
  const int lane = lane_index();
  const auto query_of = [&](int half) { return block.first_query + warp * 16 + lane / 4 + half * 8; };
  Flash flash;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int query = smaller(query_of(half), block.end_query - 1), head = kv_head * GROUP_HEADS + query % GROUP_HEADS;
    flash.positions[half] = block.position + query / GROUP_HEADS;
    f32x2 pairs[STEPS * 2];
#pragma unroll
    for (int i = 0; i < STEPS * 2; i++)
      pairs[i] = head_pair(args.rope, args.queries, HEADS, block.row + query / GROUP_HEADS, head, i * 4 + lane % 4);
#pragma unroll
    for (int i = 0; i < STEPS * 2; i++)
      pairs[i] = turned(pairs[i], head_turn(args, i * 4 + lane % 4, flash.positions[half]));
#pragma unroll
    for (int i = 0; i < STEPS * 2; i++) {
      flash.queries[i / 2].blocks[i % 2 * 2 + half] = ggml_cuda_cast<Pair>(within_range(args, pairs[i])).bits;
    }
  }
#pragma unroll
  for (FragmentA& a : flash.queries) pin(a);

  const int unmasked_rounds = (block.position + block.first_query / GROUP_HEADS + 1) / KEYS;
  const f32 scale = args.scale * LOG2_E;
  Cursor keys, values;
  const auto next_of = [](Cursor at) { return at.advance(SLOTS), at; };
  flash.start_scores(keys);
  await_products<0>();
  ring.release(keys.slot);
  flash.exponentiate(0, unmasked_rounds == 0, scale);
  flash.adopt_weights();
#pragma unroll 1
  for (int round = 1; round < rounds; round++) {
    values = next_of(keys), keys = next_of(values);
    if (HAS_WGMMA) flash.start_scores(keys);
    flash.start_sums(values);
    if (!HAS_WGMMA) flash.start_scores(keys);
    await_products<1>();
    ring.release(keys.slot);
    flash.exponentiate(round, round >= unmasked_rounds, scale);
    await_products<0>();
    ring.release(values.slot);
    flash.adopt_weights();
  }
  flash.start_sums(next_of(keys));
  await_products<0>();
  pin(flash.sums);

  // A thread has the same pair of each run, and those of one span share a chunk of an operand.
  constexpr int RUNS = HEAD_DIM % 128 == 0 ? 4 : HEAD_DIM % 64 == 0 ? 2 : 1;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const f32 shrink = fast_reciprocal(reduce_lanes<1, 4>(flash.totals[half], Sum{}));
    const int query = query_of(half), head = kv_head * GROUP_HEADS + query % GROUP_HEADS;
#pragma unroll
    for (int i = 0; i < PADDED_DIM / 8 / RUNS; i++) {
      const int group = i / 4 * 4 * RUNS + i % 4, column = group * 8 + lane % 4 * 2;
      f32x2 pairs[RUNS];
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        const f32* own = flash.sums + (group + run * 4) * 4 + half * 2;
        pairs[run] = {own[0] * shrink, own[1] * shrink};
      }
      if (query < block.end_query && column < HEAD_DIM)
        store_pairs(args.output, block.row + query / GROUP_HEADS, head * HEAD_DIM + column, pairs);
    }
  }
}

KERNEL(AttentionArgs, (WARPS + COPYING_WARPS) * 32, 1) {
  const int warp = warp_index(), kv_head = blockIdx.x % KV_HEADS;
  const QueryBlock block = args.step->query_blocks[blockIdx.x / KV_HEADS];
  const int last_position = block.position + (block.end_query - 1) / GROUP_HEADS;
  ring.init(warp, WARPS, Cache::IS_SLABS ? SheetFillers::ARRIVALS : COPYING_WARPS);
  fence_for_async_units();
  __syncthreads();
  await_previous_launch();
  if (warp < WARPS) {
    take_registers<WARPS, 1, COPYING_REGISTERS>();
    attend(args, block, kv_head, last_position / KEYS + 1, warp);
  } else {
    give_registers<COPYING_REGISTERS>();
    const auto stream = [&] { stream_sheets(args, block, kv_head, last_position); };
    if (!Cache::IS_SLABS) stream();
    if (Cache::IS_SLABS) SheetFillers::run(warp, stream);
  }
}
