// Attention for sequences that add one position: RoPE, the cache's update and flash attention in one launch.
// Constants: WARPS, and those of cache.cuh.
//
// A block takes a *split* of one sequence's positions, for up to 8 query heads of one key head. Those heads are the 8
// columns of `mma`, and positions its 16 rows. Each warp streams every WARPS-th 16 positions through its own buffer,
// and starts before the previous launch ends: only the newest position depends on it. The last block of a sequence to
// finish joins the splits.
#include "cache.cuh"
#include "mma.cuh"

constexpr int THREADS = WARPS * 32, BATCH_POSITIONS = 16, STEPS = PADDED_DIM / 16;
constexpr int TEAMS = divide_up(GROUP_HEADS, 8), TEAM_HEADS = divide_up(GROUP_HEADS, TEAMS);
constexpr int BATCH_BYTES = BATCH_POSITIONS * PADDED_DIM * 2;

// A head's weighted values over some positions, before they are divided by the total weight.
struct Partial {
  f32 sums[PADDED_DIM];
  f32 peak, total, padding[2];
};
// A warp's buffer holds a batch of keys and one of values, and at the end its partials.
constexpr int BUFFER_BYTES = 2 * BATCH_BYTES;
static_assert(8 * sizeof(Partial) <= BUFFER_BYTES);

extern __shared__ __align__(128) u8 memory[];
// The queries as a slab of 8 rows, then the newest key and value.
__shared__ __align__(128) u8 queries[8 * PADDED_DIM * 2];
__shared__ __align__(16) Pair newest[2][HEAD_PAIRS];

// Starts to copy 16 positions of a sheet into slabs of 16 rows.
DEVICE void fetch(u8* to, const u8* sheet, u32 position) {
  const int lane = lane_index(), first = position % PAGE_POSITIONS;
#pragma unroll
  for (int i = 0; i < BATCH_BYTES / 512; i++) {
    if constexpr (Cache::IS_SLABS) {
      copy_chunk(to + i * 512 + lane * 16,
                 sheet + (i / 4 * PAGE_POSITIONS + first) * SLAB_ROW_BYTES + i % 4 * 512 + lane * 16);
    } else {
      const int row = (i * 32 + lane) / (PADDED_DIM / 8), chunk = lane % (PADDED_DIM / 8);
      *reinterpret_cast<Packed<Pair, 4>*>(to + chunk_offset(BATCH_POSITIONS, row, chunk)) =
          Cache::load(sheet, first + row, chunk);
    }
  }
}

// Waits for a batch of keys (0) or values (1), and puts the newest among them if its `row` is there.
DEVICE void await_batch(u8* batch, int which, int row) {
  await_chunks<1>();
  if (row >= BATCH_POSITIONS) return;
  if (const int chunk = lane_index(); chunk < PADDED_DIM / 8) {
    *reinterpret_cast<Chunk*>(batch + chunk_offset(BATCH_POSITIONS, row, chunk)) =
        reinterpret_cast<const Chunk*>(newest[which])[chunk];
  }
  __syncwarp();
}

// The running softmax of one warp. A thread has heads 2t and 2t + 1.
struct Flash {
  f32 sums[STEPS][4] = {};
  f32 peaks[2] = {-3e38f, -3e38f}, totals[2] = {};

  // The weights of a batch whose rows up to `last_row` count, as operand B.
  DEVICE Packed<u32, 2> weigh(const u8* keys, int last_row, f32 scale) {
    const int lane = lane_index();
    f32 chains[2][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step += 2) {
      const FragmentA b = load_blocks(shared_address(queries) + chunk_offset(8, lane % 8, step * 2 + lane / 8));
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const u32 offset = chunk_offset(BATCH_POSITIONS, lane % 16, (step + i) * 2 + lane / 16);
        mma<Pair>(chains[i], load_blocks(shared_address(keys) + offset), b.blocks[2 * i], b.blocks[2 * i + 1]);
      }
    }
    f32 scores[4], fades[2];
    for (int i = 0; i < 4; i++)
      scores[i] = lane / 4 + i / 2 * 8 <= last_row ? (chains[0][i] + chains[1][i]) * scale : -infinity();
    for (int head = 0; head < 2; head++) {
      const f32 peak = fmaxf(peaks[head], reduce_lanes<4>(fmaxf(scores[head], scores[head + 2]), Largest{}));
      fades[head] = fast_exp2(peaks[head] - peak);
      peaks[head] = peak;
      totals[head] *= fades[head];
    }
#pragma unroll
    for (auto& of_step : sums) {
      for (int i = 0; i < 4; i++) of_step[i] *= fades[i % 2];
    }
    Packed<u32, 2> weights;
    for (int half = 0; half < 2; half++) {
      const f32x2 exact{fast_exp2(scores[2 * half] - peaks[0]), fast_exp2(scores[2 * half + 1] - peaks[1])};
      const Pair narrow = ggml_cuda_cast<Pair>(exact);
      totals[0] += ggml_cuda_cast<f32x2>(narrow).x;
      totals[1] += ggml_cuda_cast<f32x2>(narrow).y;
      weights.at[half] = transposed(narrow.bits);
    }
    return weights;
  }

  DEVICE void add(const u8* values, Packed<u32, 2> weights) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const u32 offset = chunk_offset(BATCH_POSITIONS, lane / 16 * 8 + lane % 8, step * 2 + lane / 8 % 2);
      mma<Pair>(sums[step], load_transposed_blocks(shared_address(values) + offset), weights.at[0], weights.at[1]);
    }
  }

  DEVICE void write(Partial* of_heads) const {
    const int lane = lane_index();
#pragma unroll
    for (int head = 0; head < 2; head++) {
      Partial& partial = of_heads[lane % 4 * 2 + head];
      const f32 total = reduce_lanes<4>(totals[head], Sum{});
      if (lane < 4) partial.peak = peaks[head], partial.total = total;
#pragma unroll
      for (int i = 0; i < STEPS * 2; i++) partial.sums[i * 8 + lane / 4] = sums[i / 2][i % 2 * 2 + head];
    }
  }
};

struct Joined {
  f32x2 sums;
  f32 peak, total;
};

// Joins one pair of `count` partials that lie STRIDE bytes apart.
template <int BATCH, int STRIDE>
DEVICE Joined join(const Partial* first, int count, int pair) {
  const auto at = [&](int i) {
    return reinterpret_cast<const Partial*>(reinterpret_cast<const u8*>(first) + i * STRIDE);
  };
  Joined joined{{}, -3e38f, 0};
#pragma unroll 1
  for (; count > 0; count -= BATCH, first = at(BATCH)) {
    f32x2 sums[BATCH], weights[BATCH];
    f32 peak = joined.peak;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      sums[i] = i < count ? reinterpret_cast<const f32x2*>(at(i)->sums)[pair] : f32x2{};
      weights[i] = i < count ? *reinterpret_cast<const f32x2*>(&at(i)->peak) : f32x2{-3e38f, 0};
    }
    for (const f32x2 weight : weights) peak = fmaxf(peak, weight.x);
    const f32 fade = fast_exp2(joined.peak - peak);
    joined = {{joined.sums.x * fade, joined.sums.y * fade}, peak, joined.total * fade};
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const f32 factor = fast_exp2(weights[i].x - peak);
      joined.sums = {fmaf(factor, sums[i].x, joined.sums.x), fmaf(factor, sums[i].y, joined.sums.y)};
      joined.total = fmaf(factor, weights[i].y, joined.total);
    }
  }
  return joined;
}

// One block's work.
struct Task {
  const AttentionArgs& args;
  const Split split;
  const u32* pages;
  const int team, kv_head, first_head, heads;

  DEVICE Task(const AttentionArgs& args, int index)
      : args(args),
        split(args.step->splits[index / (KV_HEADS * TEAMS)]),
        pages(args.step->pages + split.first_page),
        team(index % (KV_HEADS * TEAMS)),
        kv_head(team / TEAMS),
        first_head(kv_head * GROUP_HEADS + team % TEAMS * TEAM_HEADS),
        heads(smaller(TEAM_HEADS, GROUP_HEADS - team % TEAMS * TEAM_HEADS)) {}

  DEVICE u32 page(int position) const { return pages[smaller<u32>(position, split.position) / PAGE_POSITIONS]; }

  // Turns the queries and the newest key into shared memory, and stores that key and its value in the cache.
  DEVICE void take_newest() const {
    constexpr int PAIRS = (TEAM_HEADS + 2) * HEAD_PAIRS, ROUNDS = divide_up(PAIRS, THREADS);
    // Vectors 0 and 1 are the key and the value. All that does not depend on them is done before the wait.
    const f32* places[ROUNDS][2];
    f32x2 turns[ROUNDS];
    u8* newest_sheet = sheet_of(args, page(split.position), kv_head);
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const u32 index = round * THREADS + threadIdx.x, vector = index / HEAD_PAIRS,
                pair = smaller<u32>(index % HEAD_PAIRS, HEAD_DIM / 2 - 1);
      const f32* head =
          vector < 2 ? row_of(vector ? args.values : args.keys, KV_HEADS * HEAD_DIM, split.row) + kv_head * HEAD_DIM
                     : row_of(args.queries, HEADS * HEAD_DIM, split.row) +
                           (first_head + smaller<int>(vector - 2, heads - 1)) * HEAD_DIM;
      const Rope rope = vector == 1 ? Rope{} : args.rope;
      for (int i = 0; i < 2; i++) places[round][i] = head + element_of(rope, HEAD_DIM, pair, i);
      turns[round] = turn_of(rope, pair, split.position);
    }
    await_previous_launch();
    f32x2 pairs[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) pairs[round] = {*places[round][0], *places[round][1]};
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const u32 index = round * THREADS + threadIdx.x, vector = index / HEAD_PAIRS, pair = index % HEAD_PAIRS;
      const f32x2 value = pair < HEAD_DIM / 2 ? within_range(args, turned(pairs[round], turns[round])) : f32x2{};
      if (vector < 2 && split.end > split.position) {
        newest[vector][pair] =
            Cache::store(newest_sheet + vector * Cache::SHEET_BYTES, u32(split.position) % PAGE_POSITIONS, pair, value);
      } else if (vector >= 2 && index < PAIRS) {
        reinterpret_cast<Pair*>(queries + chunk_offset(8, vector - 2, pair / 4))[pair % 4] =
            ggml_cuda_cast<Pair>(value);
      }
    }
  }

  // Leaves each warp's partials in its buffer.
  DEVICE void attend(int warp) const {
    u8 *keys = memory + warp * BUFFER_BYTES, *values = keys + BATCH_BYTES;
    const auto start_fetch = [&](int which, u32 page, int position) {
      if (position < split.end)
        fetch(keys + which * BATCH_BYTES, sheet_of(args, page, kv_head) + which * Cache::SHEET_BYTES, position);
      end_chunk_group();
    };
    int position = split.start + warp * BATCH_POSITIONS;
    // Pages are looked up a round ahead.
    const u32 first = page(position);
    u32 next = page(position + WARPS * BATCH_POSITIONS);
    start_fetch(0, first, position);
    start_fetch(1, first, position);
    take_newest();
    __syncthreads();

    Flash flash;
    while (position < split.end) {
      const int newest_row = split.position - position;
      position += WARPS * BATCH_POSITIONS;
      const u32 after = position + WARPS * BATCH_POSITIONS < split.end ? page(position + WARPS * BATCH_POSITIONS) : 0;
      await_batch(keys, 0, newest_row);
      const auto weights = flash.weigh(keys, newest_row, args.scale * LOG2_E);
      start_fetch(0, next, position);
      await_batch(values, 1, newest_row);
      flash.add(values, weights);
      __syncwarp();
      start_fetch(1, next, position);
      next = after;
    }
    flash.write(reinterpret_cast<Partial*>(keys));
    __syncthreads();
  }

  DEVICE void finish() const {
    const auto each_pair = [&](auto use) {
      for (u32 i = threadIdx.x; i < heads * (HEAD_DIM / 2); i += THREADS) use(i / (HEAD_DIM / 2), i % (HEAD_DIM / 2));
    };
    const auto store = [&](int head, int pair, Joined joined) {
      const f32 shrink = fast_reciprocal(joined.total);
      store_pairs<1>(args.output, split.row, (first_head + head) * HEAD_DIM + 2 * pair,
                     {{joined.sums.x * shrink, joined.sums.y * shrink}});
    };
    const auto of_split = [&](int index, int head) -> Partial& {
      return reinterpret_cast<Partial*>(args.partials)[(split.first_of_row + index) * HEADS + first_head + head];
    };
    const int busy_warps = smaller(divide_up(split.end - split.start, BATCH_POSITIONS), WARPS);
    each_pair([&](int head, int pair) {
      const Joined joined = join<WARPS, BUFFER_BYTES>(reinterpret_cast<Partial*>(memory) + head, busy_warps, pair);
      if (split.count == 1) return store(head, pair, joined);
      Partial& partial = of_split(split.index, head);
      reinterpret_cast<f32x2*>(partial.sums)[pair] = joined.sums;
      if (pair == 0) partial.peak = joined.peak, partial.total = joined.total;
    });
    if (split.count == 1 || !last_block_to_arrive(args.counters + split.row * HEADS + team, split.count)) return;
    each_pair([&](int head, int pair) {
      store(head, pair, join<12, HEADS * sizeof(Partial)>(&of_split(0, head), split.count, pair));
    });
  }
};

KERNEL(AttentionArgs, THREADS, TIER >= 80 ? 2 : 1) {
  const int warp = warp_index(), tasks = args.step->split_count * KV_HEADS * TEAMS;
  if (blockIdx.x >= tasks) {
    // An idle block keeps its place while the next launch lands, which would otherwise put two blocks on this SM.
    await_previous_launch();
    for (const u32 start = clock(); STARTS_EARLY && u32(clock()) - start < 3000;) __nanosleep(100);
  }
#pragma unroll 1
  for (int index = blockIdx.x; index < tasks; index += gridDim.x) {
    const Task task(args, index);
    task.attend(warp);
    task.finish();
    __syncthreads();
  }
}
