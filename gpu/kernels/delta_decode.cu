// The whole of a delta net for *chains* of up to CHAIN_ROWS rows, which in decoding are single rows. A block takes one
// value head of one chain, with its state in registers. A row has the same bits wherever in a chain it lies.
//
// The state and the history are fetched before the wait. That is sound even when a graph is repeated: the gate is
// narrower than the mixed rows, so a launch that makes one of them always lies between two of these.
#include "delta_memory.cuh"

constexpr int COLUMNS = divide_up(VALUE_DIM, TEAMS), ELEMENTS = 2 * KEY_DIM + VALUE_DIM;
// The first threads convolve, one counts, and each of the last takes the gates of a row.
constexpr int COUNTING_THREAD = THREADS - 33, FIRST_GATING_THREAD = THREADS - CHAIN_ROWS;
static_assert(ELEMENTS / 4 <= COUNTING_THREAD && VALUE_DIM <= THREADS && CHAIN_ROWS <= 32);

// A row after its convolution. Its results replace its values.
struct alignas(16) Row {
  f32 query_key_and_values[ELEMENTS], kept, strength;

  DEVICE f32* values() { return query_key_and_values + 2 * KEY_DIM; }
};

DEVICE bool owns_column(int index) {
  return (index + 1) * TEAMS <= VALUE_DIM || index * TEAMS + team_index() < VALUE_DIM;
}

// Calls use(index, column) for the columns of the thread's team. The last column stands for any that is past it.
template <class Use>
DEVICE void for_each_column(Use use) {
#pragma unroll
  for (int i = 0; i < COLUMNS; i++) use(i, owns_column(i) ? i * TEAMS + team_index() : VALUE_DIM - 1);
}

DEVICE void learn(Slice (&memory)[COLUMNS], Row& row) {
  const Slice key = Slice::of(row.query_key_and_values + KEY_DIM);
  const f32 factor = key_factor(key.times(key)), kept = row.kept;
  f32 changes[COLUMNS];
  for_each_column([&](int i, int column) {
    changes[i] = memory[i].change_for(key, factor, owns_column(i) ? row.values()[column] : 0, kept, row.strength);
  });
  for_each_column([&](int i, int) { memory[i].learn(key, kept, changes[i]); });
}

DEVICE void recall(const Slice (&memory)[COLUMNS], Row& row) {
  // Keeps the state's stores, which take longest, ahead of this, and the team's reads of the values too.
  sync_lanes();
  f32 results[COLUMNS];
  const Slice query = Slice::of(row.query_key_and_values);
  const f32 shrink = query_factor(query.times(query));
  for_each_column([&](int i, int) { results[i] = memory[i].times(query) * shrink; });
  for_each_column([&](int i, int column) {
    if (leads_team() && owns_column(i)) row.values()[column] = results[i];
  });
}

DEVICE f32 sum_of_squares(const f32* results) {
  f32 squares = 0;
#pragma unroll
  for (int first = 0; first < VALUE_DIM; first += 32) {
    const int index = first + threadIdx.x % 32;
    if (index < VALUE_DIM) squares = fmaf(results[index], results[index], squares);
  }
  return reduce_lanes(squares, Sum{});
}

// A block leaves half of the registers to the launches before and after it, unless it could not do without them.
KERNEL(DeltaArgs, THREADS, COLUMNS* Slice::QUADS <= 16 && TAPS <= 4 ? 2 : 1) {
  __shared__ Row rows[CHAIN_ROWS];
  const int head = blockIdx.x, first_row = args.first_row + blockIdx.y, thread = threadIdx.x;
  Span span(args, first_row);
  span.rows = args.step->rows[first_row].chain;
  if (span.rows == 0) return await_previous_launch();

  // Spare threads repeat the loads of the last that has work, so that none of the loads is behind a branch.
  const bool convolves = 4 * thread < ELEMENTS;
  const int element = smaller(4 * thread, ELEMENTS - 4), column = mixed_column(head, element);
  const int own_result = smaller(thread, VALUE_DIM - 1), gated_row = thread - FIRST_GATING_THREAD;
  const auto own_quad = [&](int row) -> Quad& { return quad_at(rows[row].query_key_and_values + element); };
  Quad window[TAPS];
#pragma unroll
  for (int i = 0; i < HISTORY_ROWS; i++) window[i] = span.mixed(i - HISTORY_ROWS, column);
  const Filter filter(args, column);
  const Gates gates(args, head);
  const f32 gain = args.gains[own_result];
  Slice memory[COLUMNS];
  if (span.has_past)
    for_each_column([&](int i, int own) { memory[i] = Slice::of(span.before + memory_of(head, own)); });
  // Only a load whose value has been used is sure to be over at the barrier.
  if (convolves) own_quad(0) = filter.begin(window);
  __syncthreads();

  await_previous_launch();
  window[HISTORY_ROWS] = span.mixed(0, column);
  const f32x2 controls = Gates::load(args, first_row + smaller(larger(gated_row, 0), span.rows - 1), head);
  f32 gate = span.gate(0, head)[own_result];
  // A group's heads share the history of their queries and keys, so only the last to have read it may replace it.
  u32* readers = args.counters + first_row * KEY_HEADS + key_head_of(head);
  const bool is_last_reader = GROUP_HEADS == 1 || (thread == COUNTING_THREAD && last_to_count(readers, GROUP_HEADS));
  if (convolves) {
    own_quad(0) = filter.finish(own_quad(0), window[HISTORY_ROWS]);
#pragma unroll 1
    for (int row = 1; row < span.rows; row++) {
#pragma unroll
      for (int i = 0; i < HISTORY_ROWS; i++) window[i] = window[i + 1];
      window[HISTORY_ROWS] = span.mixed(row, column);
      own_quad(row) = filter.finish(filter.begin(window), window[HISTORY_ROWS]);
    }
  } else if (gated_row >= 0) {
    const f32x2 found = gates.of(controls.x, controls.y);
    rows[gated_row].kept = fast_exp2(found.x), rows[gated_row].strength = found.y;
  }
  const bool owns_history = any_in_block(is_last_reader) || element >= 2 * KEY_DIM;
  if (convolves && owns_history) span.store_history(column, window + 1);

#pragma unroll 1
  for (int row = 0;; row++) {
    learn(memory, rows[row]);
    if (row == span.rows - 1) break;
    recall(memory, rows[row]);
  }
  for_each_column([&](int i, int own) {
    if (owns_column(i)) memory[i].store(span.after + memory_of(head, own));
  });
  recall(memory, rows[span.rows - 1]);
  __syncthreads();

#pragma unroll 1
  for (int row = 0; row < span.rows; row++) {
    if (row > 0) gate = span.gate(row, head)[own_result];
    const f32* results = rows[row].values();
    const f32 normalized = results[own_result] * inverse_rms(sum_of_squares(results), VALUE_DIM, args.epsilon);
    if (thread < VALUE_DIM) span.output(row, head)[thread] = normalized * gain * Silu::of(gate);
  }
}
