// A delta net's recurrence over long spans, one row after another in f32, for any shape. `delta_finish.cu` follows it.
//
// The columns of a state do not meet, so a block takes only one for each of its teams, of one head of one span. It
// convolves a batch of rows into shared memory, and then walks through them with no barrier.
#include "delta_memory.cuh"

constexpr int SHARES = divide_up(VALUE_DIM, TEAMS), ELEMENTS = 2 * KEY_DIM + TEAMS;
constexpr int BATCH_ROWS = KEY_DIM <= 128 ? TEAMS : TEAMS / 2;
// The rows that a thread convolves at once.
constexpr int RUN_ROWS = 4;

struct alignas(16) Factors {
  f32 query, key, kept, strength;
};

KERNEL(DeltaPromptArgs, THREADS, KEY_DIM <= 128 ? 2 : 1) {
  // For each row its query, its key, and the block's values.
  __shared__ Quad batch[BATCH_ROWS][ELEMENTS / 4];
  __shared__ Factors factors[BATCH_ROWS];
  const int head = blockIdx.x / SHARES, first_column = blockIdx.x % SHARES * TEAMS, team = team_index();
  const bool has_column = first_column + team < VALUE_DIM;
  const Span span(args.net, args.spans[blockIdx.y].row);
  const Gates gates(args.net, head);
  Slice memory;
  if (span.has_past && has_column) memory = Slice::of(span.before + memory_of(head, first_column + team));
  await_previous_launch();

  for (int first = 0; first < span.rows; first += BATCH_ROWS) {
    const int rows = smaller(BATCH_ROWS, span.rows - first), own_row = smaller(team, rows - 1);
    const f32x2 controls = Gates::load(args.net, span.first_row + first + own_row, head);
    for (int task = threadIdx.x; task < divide_up(rows, RUN_ROWS) * (ELEMENTS / 4); task += THREADS) {
      const int row = task / (ELEMENTS / 4) * RUN_ROWS, quad = task % (ELEMENTS / 4);
      const int element = 4 * quad + (4 * quad < 2 * KEY_DIM ? 0 : first_column);
      Quad run[RUN_ROWS];
      span.convolve(first + row, mixed_column(head, smaller(element, 2 * KEY_DIM + VALUE_DIM - 4)), run);
#pragma unroll
      for (int i = 0; i < RUN_ROWS; i++) batch[row + i][quad] = run[i];
    }
    __syncthreads();

    const Slice query = Slice::of(batch[own_row][0].at), key = Slice::of(batch[own_row][KEY_DIM / 4].at);
    const f32x2 found = gates.of(controls.x, controls.y);
    const Factors own{query_factor(query.times(query)), key_factor(key.times(key)), fast_exp2(found.x), found.y};
    if (leads_team() && team < rows) factors[team] = own;
    __syncthreads();

#pragma unroll 4
    for (int row = 0; row < rows; row++) {
      const f32* inputs = batch[row][0].at;
      const Factors its = factors[row];
      const Slice key = Slice::of(inputs + KEY_DIM);
      memory.learn(key, its.kept, memory.change_for(key, its.key, inputs[2 * KEY_DIM + team], its.kept, its.strength));
      const f32 result = memory.times(Slice::of(inputs)) * its.query;
      if (leads_team() && has_column) span.output(first + row, head)[first_column + team] = result;
    }
    __syncthreads();
  }
  if (has_column) memory.store(span.after + memory_of(head, first_column + team));
}
