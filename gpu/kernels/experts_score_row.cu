// Scores a few rows, in f32. A block takes one row and two scores, whose weights it loads while the launch before ends.
// Constants: THREADS, and those of router.cuh.
#include "router.cuh"

KERNEL(ExpertsArgs, THREADS) {
  constexpr int HELD = divide_up(QUADS, THREADS);
  __shared__ f32 partial[THREADS / 32][3];
  const int first = blockIdx.x * 2, row = blockIdx.y, thread = threadIdx.x;
  const auto quad = [&](int held) { return smaller(held * THREADS + thread, QUADS - 1); };
  Quad weights[HELD][2];
#pragma unroll
  for (int held = 0; held < HELD; held++) {
    for (int i = 0; i < 2; i++) weights[held][i] = router_quad(args, first + i, quad(held));
  }
  const f32 bias = args.router_bias[first + thread % 2];
  await_previous_launch();

  f32 sums[3] = {};
#pragma unroll
  for (int held = 0; held < HELD; held++) {
    Quad x = row_quad(args, row, quad(held));
    if (held * THREADS + thread >= QUADS) x = {};
    for (int i = 0; i < 3; i++) add_products(sums[i], x, i < 2 ? weights[held][i] : x);
  }
#pragma unroll
  for (int i = 0; i < 3; i++) {
    sums[i] = reduce_lanes(sums[i], Sum{});
    if (thread % 32 == 0) partial[thread / 32][i] = sums[i];
  }
  __syncthreads();
  if (thread >= 2) return;
  f32 sum = 0, squares = 0;
  for (const auto& of_group : partial) sum += of_group[thread], squares += of_group[2];
  args.scores[row * SCORE_STRIDE + first + thread] = fmaf(sum, inverse_rms(squares, WIDTH, args.how.epsilon), bias);
}
