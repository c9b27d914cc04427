// Scores many rows, in f32. Constants: THREADS, ROWS, COLUMNS, and those of router.cuh.
//
// A block takes ROWS rows, COLUMNS scores and one split of the sum, which it divides again among its groups of 32
// threads. Within a group, 2 by 16 threads cover the patch.
#include "router.cuh"

constexpr int GROUPS = THREADS / 32, OWN_ROWS = ROWS / 2, OWN_SCORES = COLUMNS / 16;
constexpr int PATCHES = divide_up(SCORES, COLUMNS);

KERNEL(ExpertsArgs, THREADS) {
  __shared__ f32 partial[GROUPS][ROWS][COLUMNS];
  const int group = threadIdx.x / 32, own_row = threadIdx.x / 16 % 2, own_score = threadIdx.x % 16;
  const int split = blockIdx.x / PATCHES, first_score = blockIdx.x % PATCHES * COLUMNS, first_row = blockIdx.y * ROWS;
  const int share = round_up(divide_up(QUADS, args.splits * GROUPS), 2), start = (split * GROUPS + group) * share;
  await_previous_launch();

  f32 sums[OWN_ROWS][OWN_SCORES] = {};
#pragma unroll 2
  for (int quad = start; quad < smaller(start + share, QUADS); quad++) {
    Quad weights[OWN_SCORES];
#pragma unroll
    for (int i = 0; i < OWN_SCORES; i++) {
      weights[i] = router_quad(args, smaller(first_score + i * 16 + own_score, SCORES - 1), quad);
    }
#pragma unroll
    for (int row = 0; row < OWN_ROWS; row++) {
      const Quad x = row_quad(args, smaller(first_row + row * 2 + own_row, args.x.rows - 1), quad);
#pragma unroll
      for (int i = 0; i < OWN_SCORES; i++) add_products(sums[row][i], x, weights[i]);
    }
  }

#pragma unroll
  for (int i = 0; i < OWN_ROWS * OWN_SCORES; i++) {
    partial[group][i / OWN_SCORES * 2 + own_row][i % OWN_SCORES * 16 + own_score] =
        sums[i / OWN_SCORES][i % OWN_SCORES];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < ROWS * COLUMNS; i += THREADS) {
    const int row = first_row + i / COLUMNS, score = first_score + i % COLUMNS;
    f32 sum = 0;
    for (const auto& of_group : partial) sum += of_group[i / COLUMNS][i % COLUMNS];
    if (row < args.x.rows && score < SCORES) args.scores[(split * args.x.rows + row) * SCORE_STRIDE + score] = sum;
  }
}
