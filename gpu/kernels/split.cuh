// What the kernels for spans of one row share. Constants: THREADS, TEAMS, JOINED_AT_ONCE, and those of heads.cuh.
//
// A block takes a *split* of one sequence's positions for a *team*, some query heads of one key head. It prepares their
// queries and the newest key and value itself, and the last block of a sequence to finish joins the splits.
#pragma once
#include "heads.cuh"

constexpr int TEAM_HEADS = divide_up(GROUP_HEADS, TEAMS);

// A head's weighted values over some positions, before they are divided by the total weight.
struct alignas(16) Partial {
  f32 sums[PADDED_DIM];
  f32 peak, total, padding[2];
};

// The row's own data, in shared memory. The queries are slabs of ROWS rows.
template <int ROWS>
struct alignas(128) Staged {
  u8 queries[ROWS * PADDED_DIM * 2];
  // The key, and the value.
  Packed<Pair, 4> newest[2][PADDED_DIM / 8];
  f32x2 gates[HAS_GATE ? TEAM_HEADS * HEAD_DIM / 2 : 1];
  f32 sinks[TEAM_HEADS];
  // These are next needed at the end, and would take up registers until then.
  Split split;
  int task;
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
  Joined joined{{}, NO_PEAK, 0};
#pragma unroll 1
  for (; count > 0; count -= BATCH, first = at(BATCH)) {
    f32x2 sums[BATCH], weights[BATCH];
    f32 peak = joined.peak;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      sums[i] = i < count ? reinterpret_cast<const f32x2*>(at(i)->sums)[pair] : f32x2{};
      weights[i] = i < count ? *reinterpret_cast<const f32x2*>(&at(i)->peak) : f32x2{NO_PEAK, 0};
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

// Blocks count their tasks down, which takes one register. An idle block's first is below zero.
DEVICE int first_task(const AttentionArgs& args) { return args.step->split_count * KV_HEADS * TEAMS - 1 - blockIdx.x; }

// The heads of the task with this index.
struct Team {
  const int team, kv_head, first_head, heads;

  DEVICE Team(u32 task)
      : team(task % (KV_HEADS * TEAMS)),
        kv_head(team / TEAMS),
        first_head(kv_head * GROUP_HEADS + team % TEAMS * TEAM_HEADS),
        heads(GROUP_HEADS % TEAMS ? smaller(TEAM_HEADS, GROUP_HEADS - team % TEAMS * TEAM_HEADS) : TEAM_HEADS) {}
};

// One block's work.
struct Task : Team {
  const AttentionArgs& args;
  const u32 index;
  const Split split;
  const u32* pages;

  DEVICE Task(const AttentionArgs& args, u32 index)
      : Team(index), args(args), index(index), split(listed_split()), pages(args.step->pages + split.first_page) {}

  DEVICE const Split& listed_split() const { return args.step->splits[index / (KV_HEADS * TEAMS)]; }
  DEVICE u32 page(int position) const { return pages[smaller<u32>(position, split.position) / PAGE_POSITIONS]; }

  // Fills `staged`, stores the newest key and value in the cache, and lets the block meet. It calls `start_fetching` as
  // soon as the cache may be read, which for its own is before the previous launch ends: it will lack only the newest.
  template <int ROWS, class Start>
  DEVICE void stage(Staged<ROWS>& staged, Start start_fetching) const {
    // A group of 32 threads takes a piece of a vector at a time: the key, the value, or after them a query.
    constexpr u32 HELD = NORMED_ROLES ? HEAD_PAIRS / 32 : 1, PIECES = HEAD_PAIRS / 32 / HELD;
    constexpr u32 FIRST = SHARES_CACHE ? QUERY : KEY, END = QUERY + TEAM_HEADS;
    constexpr int ROUNDS = divide_up((END - FIRST) * PIECES, THREADS / 32);
    constexpr int GATE_ROUNDS = divide_up(TEAM_HEADS * HEAD_DIM / 2, THREADS);
    const auto piece = [&](int round) { return (round * THREADS + threadIdx.x) / 32; };
    const auto gate_index = [&](int round) {
      return smaller<u32>(round * THREADS + threadIdx.x, heads * HEAD_DIM / 2 - 1);
    };

    if (!SHARES_CACHE) start_fetching();
    u8* newest_sheet = sheet_of(args, page(split.position), kv_head);
    HeadShare<32, HELD> shares[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const u32 vector = FIRST + piece(round) / PIECES;
      const int head = vector < QUERY ? kv_head : first_head + smaller<int>(vector - QUERY, heads - 1);
      shares[round].aim(args, Role(smaller<u32>(vector, QUERY)), split.row, split.position, head,
                        piece(round) % PIECES * 32 + threadIdx.x % 32);
    }
    if (threadIdx.x == 0) staged.split = listed_split(), staged.task = index;
    if (HAS_SINKS && threadIdx.x < heads) staged.sinks[threadIdx.x] = sink_of(args, first_head + threadIdx.x);
    await_previous_launch();
#pragma unroll
    for (auto& share : shares) share.load();
    f32x2 gates[GATE_ROUNDS];
#pragma unroll
    for (int round = 0; HAS_GATE && round < GATE_ROUNDS; round++)
      gates[round] = gate_pair(args, split.row, first_head * HEAD_DIM + 2 * gate_index(round));
    if (SHARES_CACHE) start_fetching();

#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      auto& share = shares[round];
      const u32 vector = FIRST + piece(round) / PIECES;
      share.finish(args);
#pragma unroll
      for (int i = 0; i < HELD; i++) {
        if (vector < QUERY && split.end > split.position) {
          staged.newest[vector][share.pair(i) / 4].at[share.pair(i) % 4] =
              Cache::store(newest_sheet + vector * Cache::SHEET_BYTES, u32(split.position) % PAGE_POSITIONS,
                           share.pair(i), share.pairs[i]);
        } else if (vector >= QUERY && vector < END) {
          slab_pair(staged.queries, ROWS, vector - QUERY, share.pair(i)) = ggml_cuda_cast<Pair>(share.pairs[i]);
        }
      }
    }
#pragma unroll
    for (int round = 0; HAS_GATE && round < GATE_ROUNDS; round++) staged.gates[gate_index(round)] = gates[round];
    __syncthreads();
  }
};

// Joins the block's arrays of partials, and then perhaps the splits. The arrays lie STRIDE bytes apart, and took
// batches of BATCH positions in turn. Lets the block meet, and gives its next task.
template <int ARRAYS, int STRIDE, int BATCH, int ROWS>
DEVICE int finish_task(const AttentionArgs& args, const Staged<ROWS>& staged, const Partial* partials) {
  const Split split = staged.split;
  const int task = staged.task, busy = smaller(divide_up(split.end - split.start, BATCH), ARRAYS);
  const Team own(task);
  const auto each_pair = [&](auto use) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < own.heads * (HEAD_DIM / 2); i += THREADS) use(i / (HEAD_DIM / 2), i % (HEAD_DIM / 2));
  };
  const auto store = [&](int head, int pair, Joined joined) {
    const f32 shrink = inverse_total(joined.total, joined.peak, HAS_SINKS ? staged.sinks[head] : 0);
    const f32x2 mean{joined.sums.x * shrink, joined.sums.y * shrink};
    store_pairs<1>(args.output, split.row, (own.first_head + head) * HEAD_DIM + 2 * pair,
                   {HAS_GATE ? gated(mean, staged.gates[head * (HEAD_DIM / 2) + pair]) : mean});
  };
  const auto of_split = [&](int index, int head) -> Partial& {
    return reinterpret_cast<Partial*>(args.partials)[(split.first_of_row + index) * HEADS + own.first_head + head];
  };
  each_pair([&](int head, int pair) {
    const Joined joined = join<ARRAYS, STRIDE>(partials + head, busy, pair);
    if (split.count == 1) return store(head, pair, joined);
    Partial& partial = of_split(split.index, head);
    reinterpret_cast<f32x2*>(partial.sums)[pair] = joined.sums;
    if (pair == 0) partial.peak = joined.peak, partial.total = joined.total;
  });
  if (split.count > 1 && last_block_to_arrive(args.counters + split.row * HEADS + own.team, split.count)) {
    each_pair([&](int head, int pair) {
      store(head, pair, join<JOINED_AT_ONCE, HEADS * sizeof(Partial)>(&of_split(0, head), split.count, pair));
    });
  }
  __syncthreads();
  return task - gridDim.x;
}
