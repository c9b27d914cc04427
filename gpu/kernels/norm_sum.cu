// `(residual + norm(branch)) * factor`, where the branch is one term, or the sum of two under norms of their own.
// Constants: THREADS, HELD, TERMS.
//
// A block holds one row in registers, HELD quads in each thread. It has the gains before the previous launch ends, and
// then waits for memory once.
#include "quads.cuh"

// This thread's columns of a row, with zeros past its end.
struct Share {
  Quad quads[HELD];

  static DEVICE int column(int held) { return (held * THREADS + threadIdx.x) * 4; }

  // Only the last quad can lie past the end.
  static DEVICE Share of(const f32* row, int width) {
    Share share;
#pragma unroll
    for (int held = 0; held < HELD; held++)
      share.quads[held] = quad_at(row + (held + 1 < HELD || column(held) < width ? column(held) : 0));
#pragma unroll
    for (int i = 0; i < 4; i++) share[HELD * 4 - 4 + i] = column(HELD - 1) + i < width ? share[HELD * 4 - 4 + i] : 0;
    return share;
  }

  DEVICE f32& operator[](int index) { return quads[index / 4].at[index % 4]; }
};

// Puts COUNT rows under their norms, with one barrier. Each COUNT has shared memory of its own.
template <int COUNT>
DEVICE void normalize(Share* rows, Share* gains, const Norm* norms, int width) {
  __shared__ f32 of_groups[COUNT][THREADS / 32];
#pragma unroll
  for (int row = 0; row < COUNT; row++) {
    f32 squares = 0;
#pragma unroll
    for (int i = 0; i < HELD * 4; i++) squares = fmaf(rows[row][i], rows[row][i], squares);
    squares = reduce_lanes(squares, Sum{});
    if (threadIdx.x % 32 == 0) of_groups[row][threadIdx.x / 32] = squares;
  }
  __syncthreads();
#pragma unroll
  for (int row = 0; row < COUNT; row++) {
    f32 squares = 0;
#pragma unroll
    for (const f32 part : of_groups[row]) squares += part;
    const f32 shrink = inverse_rms(squares, width, norms[row].epsilon);
#pragma unroll
    for (int i = 0; i < HELD * 4; i++) rows[row][i] = rows[row][i] * shrink * gains[row][i];
  }
}

KERNEL(NormSumArgs, THREADS) {
  const int width = args.width;
  Share gains = Share::of(args.norm.gains, width), term_gains[2], terms[TERMS];
#pragma unroll
  for (int term = 0; TERMS == 2 && term < 2; term++) term_gains[term] = Share::of(args.term_norms[term].gains, width);
  await_previous_launch();
#pragma unroll
  for (int term = 0; term < TERMS; term++) terms[term] = Share::of(row_of(args.terms[term], width, blockIdx.x), width);
  Share result = Share::of(row_of(args.residual, width, blockIdx.x), width);
  if constexpr (TERMS == 2) {
    normalize<2>(terms, term_gains, args.term_norms, width);
#pragma unroll
    for (int i = 0; i < HELD * 4; i++) terms[0][i] += terms[TERMS - 1][i];
  }
  normalize<1>(terms, &gains, &args.norm, width);
#pragma unroll
  for (int i = 0; i < HELD * 4; i++) result[i] = (result[i] + terms[0][i]) * args.factor;
#pragma unroll
  for (int held = 0; held < HELD; held++) {
    if (Share::column(held) < width)
      quad_at(row_of(args.output, width, blockIdx.x) + Share::column(held)) = result.quads[held];
  }
}
