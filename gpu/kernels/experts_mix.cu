// Adds up what a row's experts made of it, in the order of their slots. A thread takes four columns. Constants:
// THREADS, and those of routing.cuh.
#include "quads.cuh"
#include "routing.cuh"

KERNEL(ExpertsArgs, THREADS) {
  __shared__ Pick picks[SLOTS];
  const int row = blockIdx.y, thread = threadIdx.x, quad = blockIdx.x * THREADS + thread;
  start_next_launch();
  // Two matmuls have come since the picks or the scores.
  if (args.picks) {
    if (thread < SLOTS) picks[thread] = args.picks[row * SLOTS + thread];
  } else if (thread < 32) {
    const Pick pick = Picker(thread, [&](int i) { return args.scores[i]; }).pick(args.expert_scales);
    if (thread < SLOTS) picks[thread] = {pick.expert, lone_group(pick.expert, thread).first_row, pick.weight};
  }
  __syncthreads();
  await_previous_launch();
  if (args.picks && blockIdx.x == 0 && thread < SLOTS) args.counts[picks[thread].expert] = 0;
  if (quad * 4 >= args.x.width) return;

  const auto at = [&](f32* values, int row) {
    return reinterpret_cast<Quad*>(row_of(values, args.x.width, row)) + quad;
  };
  Quad sum = args.residual ? *at(args.residual, row) : Quad{};
#pragma unroll
  for (const Pick& pick : picks) {
    const Quad product = *at(args.products, pick.place);
    for (int i = 0; i < 4; i++) sum.at[i] = fmaf(pick.weight, product.at[i], sum.at[i]);
  }
  *at(args.output, row) = sum;
}
