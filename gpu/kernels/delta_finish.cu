// Ends a delta net over long spans: norms and gates its results in place, and stores the histories, which every earlier
// launch has read by now. A block takes one head of one chunk, and 32 threads share a row. Constant: THREADS.
#include "delta_net.cuh"

constexpr int QUADS = divide_up(VALUE_DIM, 128), OWN_ROWS = CHUNK_ROWS / (THREADS / 32);
// Rows whose loads a thread has in flight together.
constexpr int BATCH_ROWS = 4;

DEVICE void store_histories(const Span& span, int head) {
  for (int column = (head * THREADS + threadIdx.x) * 4; column < MIXED_WIDTH; column += VALUE_HEADS * THREADS * 4) {
    Quad last[TAPS];
#pragma unroll
    for (int i = 0; i < HISTORY_ROWS; i++) last[i] = span.mixed(span.rows - HISTORY_ROWS + i, column);
    span.store_history(column, last);
  }
}

KERNEL(DeltaPromptArgs, THREADS) {
  // The last chunks come first, while their results are still in the cache.
  const int head = blockIdx.x, chunk = gridDim.y - 1 - blockIdx.y;
  const DeltaSpan place = span_of_chunk(args, chunk);
  const Span span(args.net, place.row);
  const auto column = [](int quad) { return int(quad * 32 + threadIdx.x % 32) * 4; };
  const auto load = [&](const f32* row, int quad) {
    return VALUE_DIM % 128 == 0 || column(quad) < VALUE_DIM ? quad_at(row + column(quad)) : Quad{};
  };
  Quad gains[QUADS];
#pragma unroll
  for (int quad = 0; quad < QUADS; quad++) gains[quad] = load(args.net.gains, quad);
  await_previous_launch();

  if (chunk == place.first_chunk) store_histories(span, head);
  const int first_own = (chunk - place.first_chunk) * CHUNK_ROWS + threadIdx.x / 32 * OWN_ROWS;
  for (int first = first_own; first < smaller(first_own + OWN_ROWS, span.rows); first += BATCH_ROWS) {
    Quad results[BATCH_ROWS][QUADS], gates[BATCH_ROWS][QUADS];
#pragma unroll
    for (int i = 0; i < BATCH_ROWS * QUADS; i++) {
      const int row = smaller(first + i / QUADS, span.rows - 1);
      results[i / QUADS][i % QUADS] = load(span.output(row, head), i % QUADS);
      gates[i / QUADS][i % QUADS] = load(span.gate(row, head), i % QUADS);
    }
#pragma unroll
    for (int row = 0; row < BATCH_ROWS; row++) {
      f32 squares = 0;
#pragma unroll
      for (const Quad& result : results[row]) squares = dot(result, result, squares);
      const f32 shrink = inverse_rms(reduce_lanes(squares, Sum{}), VALUE_DIM, args.net.epsilon);
#pragma unroll
      for (int quad = 0; quad < QUADS; quad++) {
        Quad& result = results[row][quad];
#pragma unroll
        for (int i = 0; i < 4; i++)
          result.at[i] = result.at[i] * shrink * gains[quad].at[i] * Silu::of(gates[row][quad].at[i]);
        if (first + row < span.rows && column(quad) < VALUE_DIM)
          quad_at(span.output(first + row, head) + column(quad)) = result;
      }
    }
  }
}
