// Picks each row's experts, and counts each expert's rows. A block takes one row. Constants: THREADS, and those of
// router.cuh.
//
// Rows get their places in the order that they arrive, which changes no result: a product's bits depend on its row
// alone.
#include "router.cuh"

KERNEL(ExpertsArgs, THREADS) {
  __shared__ f32 scores[SCORES], squares[THREADS / 32];
  const int row = blockIdx.x, thread = threadIdx.x;
  await_previous_launch();

  for (int score = thread; score < SCORES; score += THREADS) {
    f32 sum = args.scores[row * SCORE_STRIDE + score];
#pragma unroll 7
    for (int split = 1; split < args.splits; split++)
      sum += args.scores[(split * args.x.rows + row) * SCORE_STRIDE + score];
    scores[score] = sum;
  }
  f32 square = 0;
#pragma unroll 4
  for (int quad = thread; quad < QUADS && args.splits > 0; quad += THREADS) {
    const Quad x = row_quad(args, row, quad);
    add_products(square, x, x);
  }
  square = reduce_lanes(square, Sum{});
  if (thread % 32 == 0) squares[thread / 32] = square;
  __syncthreads();
  if (thread >= 32) return;

  square = 0;
  for (const f32 part : squares) square += part;
  const f32 shrink = inverse_rms(square, WIDTH, args.how.epsilon);
  const auto score = [&](int i) { return args.splits > 0 ? fmaf(scores[i], shrink, args.router_bias[i]) : scores[i]; };
  Pick pick = Picker(thread, score).pick(args.expert_scales);
  if (thread >= SLOTS) return;
  pick.place = atomicAdd(args.counts + pick.expert, 1u);
  args.picks[row * SLOTS + thread] = pick;
}
