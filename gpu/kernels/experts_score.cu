// Scores a few rows, in f32. A block takes one row and OWN scores, whose weights it loads while the launch before ends.
// Constants: THREADS, OWN, WIDTH, and those of routing.cuh.
#include "quads.cuh"
#include "routing.cuh"

constexpr int QUADS = divide_up(WIDTH, 4), HELD = divide_up(QUADS, THREADS);

// The thread's four columns of a row, with zeros past its end.
DEVICE Quad quad_of(const f32* rows, int row, int held) {
  const int quad = held * THREADS + threadIdx.x;
  Quad values = reinterpret_cast<const Quad*>(row_of(rows, WIDTH, row))[smaller(quad, QUADS - 1)];
#pragma unroll
  for (int i = 0; i < 4; i++)
    values.at[i] = (held + 1) * THREADS * 4 <= WIDTH || quad * 4 + i < WIDTH ? values.at[i] : 0;
  return values;
}

KERNEL(ExpertsArgs, THREADS) {
  // The last sum is of the row's squares.
  __shared__ f32 partial[THREADS / 32][OWN + 1];
  const int first = blockIdx.x * OWN, row = blockIdx.y, thread = threadIdx.x;
  Quad weights[HELD][OWN];
#pragma unroll
  for (int i = 0; i < HELD * OWN; i++)
    weights[i / OWN][i % OWN] = quad_of(args.router, smaller(first + i % OWN, SCORES - 1), i / OWN);
  const f32 bias = args.router_bias[smaller(first + thread % OWN, SCORES - 1)];
  start_next_launch();
  await_previous_launch();

  f32 sums[OWN + 1] = {};
#pragma unroll
  for (int held = 0; held < HELD; held++) {
    const Quad x = quad_of(args.x.values, row, held);
#pragma unroll
    for (int i = 0; i < 4 * (OWN + 1); i++) {
      sums[i / 4] = fmaf(x.at[i % 4], i / 4 < OWN ? weights[held][i / 4].at[i % 4] : x.at[i % 4], sums[i / 4]);
    }
  }
#pragma unroll
  for (int i = 0; i <= OWN; i++) {
    sums[i] = reduce_lanes(sums[i], Sum{});
    if (thread % 32 == 0) partial[thread / 32][i] = sums[i];
  }
  __syncthreads();
  if (thread >= OWN || first + thread >= SCORES) return;
  f32 sum = 0, squares = 0;
  for (const auto& of_group : partial) sum += of_group[thread], squares += of_group[OWN];
  args.scores[row * SCORES + first + thread] = fmaf(sum, inverse_rms(squares, WIDTH, args.how.epsilon), bias);
}
