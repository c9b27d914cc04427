// Attention for any GPU, in f32, over a cache that already holds the step's keys and values. Constant: THREADS.
//
// A block takes one head of one row, THREADS positions at a time: each thread scores one position, then adds every few
// of those positions' values to one chunk of the result.
#include "cache.cuh"

constexpr int CHUNKS = PADDED_DIM / 8, SHARERS = THREADS / CHUNKS;

KERNEL(AttentionArgs, THREADS) {
  __shared__ f32x2 query[HEAD_PAIRS], partial[SHARERS][HEAD_PAIRS];
  __shared__ f32 weights[THREADS];
  await_previous_launch();
  const int row = blockIdx.x, head = blockIdx.y, chunk = threadIdx.x % CHUNKS, sharer = threadIdx.x / CHUNKS;
  const RowInfo info = args.step->rows[row];
  if (info.span_rows == 0) return;
  const auto load = [&](int position, int sheet, int chunk) {
    const u8* keys = sheet_of(args, args.step->pages[info.first_page + position / PAGE_POSITIONS], head / GROUP_HEADS);
    return Cache::load(keys + sheet * Cache::SHEET_BYTES, position % PAGE_POSITIONS, chunk);
  };
  for (int pair = threadIdx.x; pair < HEAD_PAIRS; pair += THREADS) {
    const f32x2 unturned = head_pair(args.rope, args.queries, HEADS, row, head, pair);
    query[pair] = within_range(args, turned(unturned, head_turn(args, pair, info.position)));
  }
  __syncthreads();

  f32 peak = -infinity(), total = 0;
  f32x2 sums[4] = {};
  for (int first = 0; first <= info.position; first += THREADS) {
    const int count = smaller(info.position + 1 - first, THREADS);
    f32 score = -infinity();
    if (threadIdx.x < count) {
      score = 0;
      for (int at = 0; at < CHUNKS; at++) {
        const auto keys = load(first + threadIdx.x, 0, at);
        for (int i = 0; i < 4; i++) {
          const f32x2 key = ggml_cuda_cast<f32x2>(keys.at[i]);
          score += key.x * query[at * 4 + i].x + key.y * query[at * 4 + i].y;
        }
      }
      score *= args.scale * LOG2_E;
    }
    const f32 new_peak = fmaxf(peak, reduce_block<THREADS>(score, Largest{})), fade = fast_exp2(peak - new_peak);
    peak = new_peak;
    weights[threadIdx.x] = fast_exp2(score - peak);
    total = total * fade + reduce_block<THREADS>(weights[threadIdx.x], Sum{});
    for (f32x2& sum : sums) sum = {sum.x * fade, sum.y * fade};
    for (int at = sharer; at < count; at += SHARERS) {
      const auto values = load(first + at, 1, chunk);
      for (int i = 0; i < 4; i++) {
        const f32x2 value = ggml_cuda_cast<f32x2>(values.at[i]);
        sums[i] = {sums[i].x + weights[at] * value.x, sums[i].y + weights[at] * value.y};
      }
    }
  }

  for (int i = 0; i < 4; i++) partial[sharer][chunk * 4 + i] = sums[i];
  __syncthreads();
  for (int pair = threadIdx.x; pair < HEAD_DIM / 2; pair += THREADS) {
    f32x2 sum{};
    for (const auto& of_sharer : partial) sum = {sum.x + of_sharer[pair].x, sum.y + of_sharer[pair].y};
    store_pairs<1>(args.output, row, head * HEAD_DIM + 2 * pair, {{sum.x / total, sum.y / total}});
  }
}
