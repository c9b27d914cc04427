// Picks each row's experts, and counts each expert's rows. A group takes one row. Constants: THREADS, and those of
// routing.cuh.
//
// Rows get their places in the order that they arrive, which changes no result: a product's bits depend on its row
// alone.
#include "operand.cuh"
#include "routing.cuh"

KERNEL(ExpertsArgs, THREADS) {
  const int row = (blockIdx.x * THREADS + threadIdx.x) / 32, lane = threadIdx.x % 32;
  const int own_row = smaller(row, args.x.rows - 1);
  await_previous_launch();
  const auto score = [&](int i) {
    if (!args.split) return args.scores[own_row * SCORES + i];
    const auto part = [&](int half) {
      return reinterpret_cast<f32x2*>(row_of(args.scores, 2 * SCORES, 2 * own_row + half))[i];
    };
    const f32x2 rounded = part(0), lost = part(1);
    return lost.y + lost.x + rounded.y + rounded.x + args.router_bias[i];
  };
  Pick pick = Picker(lane, score).pick(args.expert_scales);
  if (lane >= SLOTS || row != own_row) return;
  pick.place = atomicAdd(args.counts + pick.expert, 1u);
  args.picks[row * SLOTS + lane] = pick;
}
