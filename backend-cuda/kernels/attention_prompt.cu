// Flash attention for prompts, over a cache that already holds their keys and values.
// Constants: WARPS, SLICES, KEYS, SLOTS, HOLDS_QUERIES, and those of heads.cuh.
//
// The last warps stream sheets through a ring, KEYS positions a *round*. Each of the others has 16 of the block's
// queries as operand A: in registers if it HOLDS_QUERIES, else in shared memory. Where the sums of a whole head would
// not fit in its registers, SLICES warps score the same queries, and each sums a *slice* of the columns. With wgmma,
// the softmax of one round runs while the tensor cores add the values of the round before.
#include "query_block.cuh"
#include "wgmma.cuh"

constexpr int STEPS = PADDED_DIM / 16, SLABS = PADDED_DIM / SLAB_COLUMNS, SLICE_DIM = PADDED_DIM / SLICES;
constexpr int QUERY_WARPS = WARPS / SLICES, QUERIES = QUERY_WARPS * 16;
// A round is PIECES runs of positions, each within a page.
constexpr int PIECE_KEYS = smaller(KEYS, PAGE_POSITIONS), PIECES = KEYS / PIECE_KEYS;
constexpr int SLAB_BYTES = KEYS * SLAB_ROW_BYTES, SLOT_BYTES = SLABS * SLAB_BYTES, COPYING_WARPS = 4;
// Overlapping two rounds holds two slots, so it needs a third for copies to go on meanwhile.
constexpr bool OVERLAPS = HAS_WGMMA && SLOTS > 2;

// Warps that decode a sheet hold much of it at once, so that they seldom wait for memory.
constexpr int COPYING_REGISTERS = Cache::IS_SLABS ? 32 : 88;

using SheetFillers = Fillers<WARPS, COPYING_WARPS>;

// The ring's slots take keys and values in turn. Behind them lie any queries.
extern __shared__ __align__(1024) u8 memory[];
__shared__ Ring ring;

DEVICE u8* staged_queries() { return memory + SLOTS * SLOT_BYTES; }

// The positions that a block reads.
struct Rounds {
  int start, count;

  DEVICE Rounds(const Queries& queries)
      : start(first_seen(queries.first_position()) / PIECE_KEYS * PIECE_KEYS),
        count(u32(queries.last_position() - start) / KEYS + 1) {}

  DEVICE int position(int round) const { return start + round * KEYS; }
};

// The keys at a position, which may be past the last. The last page then stands in, and all of it is masked.
DEVICE const u8* sheet_at(const AttentionArgs& args, const Queries& queries, u32 position) {
  const u32 page = queries.pages(args)[smaller<u32>(position, queries.last_position()) / PAGE_POSITIONS];
  return sheet_of(args, page, queries.kv_head);
}

DEVICE int row_in_sheet(u32 position) { return KEYS < PAGE_POSITIONS ? position % PAGE_POSITIONS : 0; }

// Fills the ring from sheets that are slabs already.
DEVICE void copy_sheets(const AttentionArgs& args, const Queries& queries) {
  constexpr int BYTES = PIECE_KEYS * SLAB_ROW_BYTES;
  Cursor at;
  for (u32 position = Rounds(queries).start; position <= queries.last_position(); position += KEYS) {
    const u8* sheets[PIECES];
#pragma unroll
    for (int i = 0; i < PIECES; i++) sheets[i] = sheet_at(args, queries, position + i * PIECE_KEYS);
#pragma unroll 1
    for (int role = KEY; role <= VALUE; role++, at.advance(SLOTS)) {
      Fill<SheetFillers> fill(ring, at);
#pragma unroll
      for (int i = 0; i < SLABS * PIECES; i++) {
        const int row = i / PIECES * PAGE_POSITIONS + row_in_sheet(position);
        fill.copy(memory + at.slot * SLOT_BYTES + i * BYTES,
                  sheets[i % PIECES] + role * Cache::SHEET_BYTES + row * SLAB_ROW_BYTES, BYTES, Reads::AGAIN);
      }
    }
  }
}

// Fills the ring from sheets of codes, in *batches* of rows. A thread has the next two on their way from memory.
DEVICE void decode_sheets(const AttentionArgs& args, const Queries& queries) {
  static_assert(Cache::IS_SLABS || PIECES == 1);
  constexpr int CHUNKS = PADDED_DIM / 8, ROWS_AT_ONCE = SheetFillers::THREADS / CHUNKS;
  constexpr int HELD = smaller(KEYS / ROWS_AT_ONCE, 8), BATCH_ROWS = HELD * ROWS_AT_ONCE, BATCHES = KEYS / BATCH_ROWS;
  const int chunk = SheetFillers::thread() % CHUNKS, row = SheetFillers::thread() / CHUNKS;
  Q8Cache::Codes held[2][HELD];
  // A round's batches are those of its keys, then those of its values.
  const auto fetch = [&](const u8* sheet, u32 position, int batch) {
    const u8* own = sheet + batch / BATCHES * Cache::SHEET_BYTES;
    const int first = row_in_sheet(position) + batch % BATCHES * BATCH_ROWS + opaque(row);
#pragma unroll
    for (int i = 0; i < HELD; i++) held[batch % 2][i] = Q8Cache::fetch(own, first + i * ROWS_AT_ONCE, chunk);
  };
  u32 position = Rounds(queries).start;
  const u8* sheet = sheet_at(args, queries, position);
  fetch(sheet, position, 0), fetch(sheet, position, 1);
#pragma unroll 1
  for (Cursor at; position <= queries.last_position(); position += KEYS) {
    const u8* next = sheet_at(args, queries, position + KEYS);
#pragma unroll
    for (int batch = 0; batch < 2 * BATCHES; batch++) {
      if (batch % BATCHES == 0) ring.await_empty(at);
      u8* to = memory + at.slot * SLOT_BYTES + batch % BATCHES * BATCH_ROWS * SLAB_ROW_BYTES;
#pragma unroll
      for (int i = 0; i < HELD; i++) {
        // The swizzle repeats every 8 rows, which leaves constant offsets from a few addresses.
        const int below = i * ROWS_AT_ONCE;
        u8* place = to + chunk_offset(KEYS, row + below % 8, chunk) + below / 8 * 8 * SLAB_ROW_BYTES;
        *reinterpret_cast<Packed<f16x2, 4>*>(place) = Q8Cache::decode(held[batch % 2][i]);
      }
      if ((batch + 1) % BATCHES == 0) ring.mark_filled(at.slot), at.advance(SLOTS);
      batch + 2 < 2 * BATCHES ? fetch(sheet, position, batch + 2) : fetch(next, position + KEYS, batch % 2);
    }
    sheet = next;
  }
}

// One warp's 16 queries. A thread has queries g and g + 8.
struct Flash {
  const u32 first_query, slice;
  FragmentA held[HOLDS_QUERIES ? STEPS : 1], weights[KEYS / 16];
  f32 scores[KEYS / 2], sums[SLICE_DIM / 2];
  f32 peaks[2] = {NO_PEAK, NO_PEAK}, totals[2] = {}, fades[2];
  int positions[2];
  Scoring scorings[2];

  DEVICE Flash(u32 warp)
      : first_query(SLICES > 1 ? warp % QUERY_WARPS * 16 : warp * 16), slice(SLICES > 1 ? warp / QUERY_WARPS : 0) {}

  DEVICE int own_query(int half) const { return first_query + lane_index() / 4 + half * 8; }

  DEVICE void take_queries(const AttentionArgs& args, const Queries& queries, int warp) {
    if constexpr (!HOLDS_QUERIES) {
      queries.stage<QUERIES, WARPS>(args, staged_queries(), warp);
      fence_for_async_units();
      sync_warps(1, WARPS);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Query query = queries[own_query(half)];
      positions[half] = query.position, scorings[half] = Scoring::at(args, query.position);
      if constexpr (HOLDS_QUERIES) {
        HeadShare<4, STEPS * 2> share;
        share.aim(args, QUERY, query.row, query.position, query.head, threadIdx.x % 4);
        share.load();
        share.finish(args);
#pragma unroll
        for (int i = 0; i < STEPS * 2; i++)
          held[i / 2].blocks[i % 2 * 2 + half] = ggml_cuda_cast<Pair>(share.pairs[i]).bits;
      }
    }
#pragma unroll
    for (int step = 0; HOLDS_QUERIES && step < STEPS; step++) pin(held[step]);
#pragma unroll
    for (int i = 0; i < SLICE_DIM / 2; i++) sums[i] = 0;
  }

  // 16 columns of the queries as operand A, where `slabs` is the address of any that are staged.
  template <bool IN_REGISTERS = HOLDS_QUERIES>
  DEVICE auto query_operand(u32 slabs, int step) const {
    if constexpr (IN_REGISTERS) {
      return held[step];
    } else {
#if HAS_WGMMA
      const u32 own = slabs + (QUERIES > 64 ? first_query / 64 * 64 * SLAB_ROW_BYTES : 0);
      return describe_slabs(own) + (step / 4 * QUERIES * SLAB_ROW_BYTES + step % 4 * 32) / 16;
#else
      return load_blocks(slabs + chunk_offset(QUERIES, first_query + lane_index() % 16, step * 2 + lane_index() / 16));
#endif
    }
  }

  DEVICE void start_scores(Cursor at) {
    const u32 slot = shared_address(memory + at.slot * SLOT_BYTES), keys = HOLDS_QUERIES ? slot : opaque(slot);
    const u32 queries = HOLDS_QUERIES ? 0 : opaque(shared_address(staged_queries()));
    ring.await_full(at);
#if HAS_WGMMA
    begin_products();
    wgmma<KEYS, Pair, false, false>(scores, query_operand(queries, 0), describe_slabs(keys));
#pragma unroll
    for (int step = 1; step < STEPS; step++) {
      wgmma<KEYS, Pair>(scores, query_operand(queries, step),
                        describe_slabs(keys) + (step / 4 * SLAB_BYTES + step % 4 * 32) / 16);
    }
    end_product_group();
#else
    for (f32& score : scores) score = 0;
#pragma unroll
    for (int step = 0; step < STEPS; step += 2) {
      const u32 own = keys + chunk_offset(KEYS, lane_index() % 8, step * 2 + lane_index() / 8);
      const FragmentA a[2] = {query_operand(queries, step), query_operand(queries, step + 1)};
#pragma unroll
      for (int group = 0; group < KEYS / 8; group++) {
        const FragmentA b = load_blocks(own + group * 8 * SLAB_ROW_BYTES);
        mma<Pair>(scores + group * 4, a[0], b.blocks[0], b.blocks[1]);
        mma<Pair>(scores + group * 4, a[1], b.blocks[2], b.blocks[3]);
      }
    }
#endif
  }

  DEVICE void start_sums(Cursor at) {
    const u32 values = shared_address(memory + at.slot * SLOT_BYTES + slice * (SLOT_BYTES / SLICES));
    ring.await_full(at);
    begin_products();
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++) {
#if HAS_WGMMA
      wgmma<SLICE_DIM, Pair, true>(sums, weights[step], describe_slabs(values, SLAB_BYTES) + step * SLAB_ROW_BYTES);
#else
#pragma unroll
      for (int group = 0; group < SLICE_DIM / 8; group += 2) {
        const u32 offset = chunk_offset(KEYS, lane_index() % 16, group + lane_index() / 16);
        const FragmentA b = load_transposed_blocks(values + offset + step * 16 * SLAB_ROW_BYTES);
        mma<Pair>(sums + group * 4, weights[step], b.blocks[0], b.blocks[1]);
        mma<Pair>(sums + group * 4 + 4, weights[step], b.blocks[2], b.blocks[3]);
      }
#endif
    }
    end_product_group();
  }

  // Turns the products of the round that starts at `position` into unnormalised weights, in place.
  DEVICE void exponentiate(int position, bool masked) {
    pin(scores);
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) scores[i] = scorings[i / 2 % 2].capped(scores[i]);
    if (masked) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++) {
        if (!sees(positions[i / 2 % 2] - position - lane_index() % 4 * 2, i / 4 * 8 + i % 2)) scores[i] = -infinity();
      }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const auto score = [&](int i) -> f32& { return scores[i / 2 * 4 + half * 2 + i % 2]; };
      const f32 scale = scorings[half].factor;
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
      for (int i = 0; i < SLICE_DIM / 2; i++) sums[i] *= fades[i / 2 % 2];
    }
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) {
      weights[i / 4].blocks[i % 4] = ggml_cuda_cast<Pair>(f32x2{scores[2 * i], scores[2 * i + 1]}).bits;
    }
#pragma unroll
    for (FragmentA& a : weights) pin(a);
    pin(sums);
  }

  DEVICE void write(const AttentionArgs& args, const Queries& queries) {
    const u32 first_column = slice * SLICE_DIM + threadIdx.x % 4 * 2;
    // A thread has the same pair of each run, and those of one span share a chunk of an operand.
    constexpr int RUNS = HEAD_DIM % 128 == 0 ? 4 : HEAD_DIM % 64 == 0 ? 2 : 1;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Query query = queries[own_query(half)];
      const f32 shrink = inverse_total(reduce_lanes<1, 4>(totals[half], Sum{}), peaks[half], sink_of(args, query.head));
      // No store comes between the gate's loads, so that they overlap.
      f32x2 results[SLICE_DIM / 8];
#pragma unroll
      for (int group = 0; group < SLICE_DIM / 8; group++) {
        const f32* own = sums + group * 4 + half * 2;
        const u32 column = first_column + group * 8;
        const f32x2 gate = gate_pair(
            args, query.row, query.head * HEAD_DIM + (HEAD_DIM == PADDED_DIM || column < HEAD_DIM ? column : 0));
        results[group] = gated({own[0] * shrink, own[1] * shrink}, gate);
      }
#pragma unroll
      for (int i = 0; i < SLICE_DIM / 8 / RUNS; i++) {
        const int group = i / 4 * 4 * RUNS + i % 4, column = first_column + group * 8;
        f32x2 pairs[RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; run++) pairs[run] = results[group + run * 4];
        if (query.is_real && column < HEAD_DIM)
          store_pairs(args.output, query.row, query.head * HEAD_DIM + column, pairs);
      }
    }
  }
};

DEVICE void attend(const AttentionArgs& args, const Queries& queries, int warp) {
  Flash flash(warp);
  flash.take_queries(args, queries, warp);
  const Rounds rounds(queries);
  // Every query sees all of a round that starts between these.
  const int earliest = first_seen(queries.last_position()), latest = queries.first_position() + 1 - KEYS;
  const auto exponentiate = [&](int round) {
    const int position = rounds.position(round);
    flash.exponentiate(position, position > latest || (WINDOW && position < earliest));
  };
  Cursor keys, values;
  const auto next_of = [](Cursor at) { return at.advance(SLOTS), at; };
  const auto score = [&](int round) {
    flash.start_scores(keys);
    await_products<0>();
    ring.release(keys.slot);
    exponentiate(round);
  };
  score(0);
  flash.adopt_weights();
#pragma unroll 1
  for (int round = 1; round < rounds.count; round++) {
    values = next_of(keys), keys = next_of(values);
    if (OVERLAPS) flash.start_scores(keys);
    flash.start_sums(values);
    if (OVERLAPS) {
      await_products<1>();
      ring.release(keys.slot);
      exponentiate(round);
      complete(flash.totals[0] + flash.totals[1]);
    }
    await_products<0>();
    ring.release(values.slot);
    if (!OVERLAPS) score(round);
    flash.adopt_weights();
  }
  flash.start_sums(next_of(keys));
  await_products<0>();
  pin(flash.sums);
  flash.write(args, queries);
}

KERNEL(AttentionArgs, (WARPS + COPYING_WARPS) * 32, 1) {
  const int warp = warp_index();
  const Queries queries(args);
  ring.init(warp, WARPS, Cache::IS_SLABS ? SheetFillers::ARRIVALS : COPYING_WARPS);
  fence_for_async_units();
  __syncthreads();
  await_previous_launch();
  if (warp < WARPS) {
    take_registers<WARPS, 1, COPYING_REGISTERS>();
    attend(args, queries, warp);
  } else {
    give_registers<COPYING_REGISTERS>();
    if constexpr (Cache::IS_SLABS) {
      SheetFillers::run(warp, [&] { copy_sheets(args, queries); });
    } else {
      decode_sheets(args, queries);
    }
  }
}
