// Attention for sequences that add one position, on any GPU. Constants: STREAMS, BATCH_POSITIONS, and those of
// split.cuh.
//
// Each *stream* takes every STREAMS-th *batch* of a split's positions, straight from memory into registers. It is a
// group of 32 threads, or SHARERS groups that divide the team's heads where one could not hold them all. LANES threads
// share a position, 16 bytes each, and use them for each of their heads. The next batch's keys are on their way while
// the values are added, and its values while its keys are scored.
#include "split.cuh"

constexpr int SHARERS = THREADS / 32 / STREAMS, OWN_HEADS = divide_up(TEAM_HEADS, SHARERS);
constexpr int ROUND_POSITIONS = STREAMS * BATCH_POSITIONS;
constexpr int LANES = smaller(PADDED_DIM / 8, 32), CHUNKS = PADDED_DIM / 8 / LANES;
// A group takes ABREAST positions at once, and so a thread TURNS of a batch.
constexpr int ABREAST = 32 / LANES, TURNS = BATCH_POSITIONS / ABREAST;

using Chunk = Packed<Pair, 4>;

DEVICE int own_chunk(int index) { return index * LANES + threadIdx.x % LANES; }
DEVICE int own_position(int batch, int turn) { return batch + turn * ABREAST + threadIdx.x % 32 / LANES; }

// A thread's share of a batch of keys or values.
struct Batch {
  Chunk chunks[TURNS][CHUNKS];

  DEVICE void fetch(const Task& task, Role role, u32 page, int batch) {
    if (batch >= task.split.end) return;
    const u8* sheet = sheet_of(task.args, page, task.kv_head) + role * Cache::SHEET_BYTES;
#pragma unroll
    for (int i = 0; i < TURNS * CHUNKS; i++) {
      const int slot = own_position(u32(batch) % PAGE_POSITIONS, i / CHUNKS);
      chunks[i / CHUNKS][i % CHUNKS] = Cache::load(sheet, slot, own_chunk(i % CHUNKS));
    }
  }

  DEVICE void take_newest(const Chunk* newest, int batch, int position) {
    if (SHARES_CACHE || batch + BATCH_POSITIONS <= position) return;
#pragma unroll
    for (int i = 0; i < TURNS * CHUNKS; i++) {
      if (own_position(batch, i / CHUNKS) == position) chunks[i / CHUNKS][i % CHUNKS] = newest[own_chunk(i % CHUNKS)];
    }
  }
};

// One head's running softmax over a thread's positions.
struct Flash {
  f32x2 sums[CHUNKS * 4] = {};
  f32 peak = NO_PEAK, total = 0, weights[TURNS];

  DEVICE void raise_peak(f32 other) {
    const f32 higher = fmaxf(peak, other), fade = fast_exp2(peak - higher);
    peak = higher, total *= fade;
#pragma unroll
    for (f32x2& sum : sums) sum = {sum.x * fade, sum.y * fade};
  }

  DEVICE void weigh(const Chunk (&query)[CHUNKS], const Batch& keys, int batch, int position, Scoring scoring) {
    f32 highest = NO_PEAK;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      f32 product = 0;
#pragma unroll
      for (int i = 0; i < CHUNKS * 4; i++)
        product = dot_add(query[i / 4].at[i % 4], keys.chunks[turn][i / 4].at[i % 4], product);
      const f32 score = scoring.capped(reduce_lanes<1, LANES>(product, Sum{})) * scoring.factor;
      weights[turn] = sees(position, own_position(batch, turn)) ? score : -infinity();
      highest = fmaxf(highest, weights[turn]);
    }
    raise_peak(highest);
#pragma unroll
    for (f32& weight : weights) total += weight = fast_exp2(weight - peak);
  }

  DEVICE void add(const Batch& values) {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
#pragma unroll
      for (int i = 0; i < CHUNKS * 4; i++) {
        const f32x2 value = ggml_cuda_cast<f32x2>(values.chunks[turn][i / 4].at[i % 4]);
        sums[i] = {fmaf(weights[turn], value.x, sums[i].x), fmaf(weights[turn], value.y, sums[i].y)};
      }
    }
  }

  // Joins the positions that the group took abreast.
  DEVICE void write(Partial& partial) {
    if (ABREAST > 1) raise_peak(reduce_lanes<LANES>(peak, Largest{}));
    total = reduce_lanes<LANES>(total, Sum{});
#pragma unroll
    for (f32x2& sum : sums) sum = {reduce_lanes<LANES>(sum.x, Sum{}), reduce_lanes<LANES>(sum.y, Sum{})};
    if (threadIdx.x % 32 >= LANES) return;
    if (threadIdx.x % 32 == 0) partial.peak = peak, partial.total = total;
#pragma unroll
    for (int i = 0; i < CHUNKS * 4; i++) reinterpret_cast<f32x2*>(partial.sums)[own_chunk(i / 4) * 4 + i % 4] = sums[i];
  }
};

DEVICE void attend(const Task& task, Staged<TEAM_HEADS>& staged, Partial (&partials)[STREAMS][TEAM_HEADS]) {
  const Split& split = task.split;
  const int stream = threadIdx.x / 32 / SHARERS, first_head = threadIdx.x / 32 % SHARERS * OWN_HEADS;
  int batch = split.start + stream * BATCH_POSITIONS;
  // Pages are looked up a round ahead.
  const u32 first = task.page(batch);
  u32 next = task.page(batch + ROUND_POSITIONS);
  Batch keys, values;
  task.stage(staged, [&] {
    keys.fetch(task, KEY, first, batch);
    values.fetch(task, VALUE, first, batch);
  });

  const Scoring scoring = Scoring::at(task.args, split.position);
  Flash heads[OWN_HEADS];
  for (; batch < split.end; batch += ROUND_POSITIONS) {
    const u32 after = task.page(batch + 2 * ROUND_POSITIONS);
    keys.take_newest(staged.newest[KEY], batch, split.position);
#pragma unroll
    for (int head = 0; head < OWN_HEADS; head++) {
      const int row = smaller(first_head + head, TEAM_HEADS - 1);
      Chunk query[CHUNKS];
#pragma unroll
      for (int i = 0; i < CHUNKS; i++)
        query[i] = *reinterpret_cast<const Chunk*>(staged.queries + chunk_offset(TEAM_HEADS, row, own_chunk(i)));
      heads[head].weigh(query, keys, batch, split.position, scoring);
    }
    keys.fetch(task, KEY, next, batch + ROUND_POSITIONS);
    values.take_newest(staged.newest[VALUE], batch, split.position);
#pragma unroll
    for (Flash& head : heads) head.add(values);
    values.fetch(task, VALUE, next, batch + ROUND_POSITIONS);
    next = after;
  }
#pragma unroll
  for (int head = 0; head < OWN_HEADS; head++) {
    if (first_head + head < TEAM_HEADS) heads[head].write(partials[stream][first_head + head]);
  }
  __syncthreads();
}

KERNEL(AttentionArgs, THREADS) {
  __shared__ Staged<TEAM_HEADS> staged;
  __shared__ Partial partials[STREAMS][TEAM_HEADS];
  int index = first_task(args);
  if (index < 0) await_previous_launch();
#pragma unroll 1
  while (index >= 0) {
    attend(Task(args, index), staged, partials);
    index = finish_task<STREAMS, sizeof(partials[0]), BATCH_POSITIONS>(args, staged, partials[0]);
  }
}
