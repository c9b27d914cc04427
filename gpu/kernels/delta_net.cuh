// What all kernels of a gated delta net share. Constants: KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, TAPS, TILED,
// CHAIN_ROWS, CHUNK_ROWS, MOST_SPANS and LENGTH_EPSILON.
//
// A slot of state holds, for each value head and each of its columns, KEY_DIM numbers that meet keys and queries. The
// *history* follows: the last TAPS - 1 mixed rows, oldest first.
#pragma once
#include "activation.cuh"
#include "quads.cuh"

constexpr int GROUP_HEADS = VALUE_HEADS / KEY_HEADS, HISTORY_ROWS = TAPS - 1;
constexpr int KEY_WIDTH = KEY_HEADS * KEY_DIM, VALUE_WIDTH = VALUE_HEADS * VALUE_DIM;
constexpr int MIXED_WIDTH = 2 * KEY_WIDTH + VALUE_WIDTH;
constexpr u64 HISTORY_START = u64(VALUE_WIDTH) * KEY_DIM, SLOT_LENGTH = HISTORY_START + HISTORY_ROWS * MIXED_WIDTH;

DEVICE int key_head_of(int head) { return TILED ? head % KEY_HEADS : head / GROUP_HEADS; }
DEVICE int value_head_of(int key_head, int member) {
  return TILED ? member * KEY_HEADS + key_head : key_head * GROUP_HEADS + member;
}

// Where heads start in a mixed row.
DEVICE int query_column(int key_head) { return key_head * KEY_DIM; }
DEVICE int key_column(int key_head) { return KEY_WIDTH + key_head * KEY_DIM; }
DEVICE int value_column(int head) { return 2 * KEY_WIDTH + head * VALUE_DIM; }

// The mixed column of an element of a value head's query, key and value, taken side by side.
DEVICE int mixed_column(int head, int element) {
  if (element >= 2 * KEY_DIM) return value_column(head) + element - 2 * KEY_DIM;
  return element < KEY_DIM ? query_column(key_head_of(head)) + element
                           : key_column(key_head_of(head)) + element - KEY_DIM;
}

// Where a column of a head's state lies in a slot.
DEVICE u64 memory_of(int head, int column) { return u64(head * VALUE_DIM + column) * KEY_DIM; }

DEVICE f32 dot(const Quad& a, const Quad& b, f32 sum = 0) {
#pragma unroll
  for (int i = 0; i < 4; i++) sum = fmaf(a.at[i], b.at[i], sum);
  return sum;
}

// What a key or a query is multiplied by. NaN if its sum of squares overflowed.
DEVICE f32 key_factor(f32 squares) { return inverse_rms(squares, 1, LENGTH_EPSILON); }
DEVICE f32 query_factor(f32 squares) { return key_factor(squares) * rsqrtf(KEY_DIM); }

// How a value head's state decays and is written.
struct Gates {
  f32 rate, bias;

  DEVICE Gates(const DeltaArgs& args, int head) : rate(args.decay_rates[head]), bias(args.decay_biases[head]) {}

  // The base 2 logarithm of the share of the state that is kept, and the strength of the write.
  DEVICE f32x2 of(f32 decay, f32 strength) const {
    const f32 x = decay + bias, softplus = fmaxf(x, 0) + log1pf(expf(-magnitude(x)));
    return {LOG2_E * rate * softplus, Sigmoid::of(strength)};
  }

  static DEVICE f32x2 load(const DeltaArgs& args, int row, int head) {
    return {row_of(args.decay, VALUE_HEADS, row)[head], row_of(args.strength, VALUE_HEADS, row)[head]};
  }
};

// The convolution of four neighbouring columns.
struct Filter {
  Quad weights[TAPS];

  DEVICE Filter(const DeltaArgs& args, int column) {
#pragma unroll
    for (int i = 0; i < TAPS; i++) weights[i] = quad_at(args.convolution + column * TAPS + 4 * i);
  }

  // The sums over the HISTORY_ROWS rows before one, oldest first.
  DEVICE Quad begin(const Quad* rows) const {
    Quad sums{};
#pragma unroll
    for (int tap = 0; tap < HISTORY_ROWS; tap++) add(sums, tap, rows[tap]);
    return sums;
  }

  DEVICE Quad finish(Quad sums, const Quad& row) const {
    add(sums, HISTORY_ROWS, row);
#pragma unroll
    for (f32& sum : sums.at) sum = Silu::of(sum);
    return sums;
  }

  DEVICE void add(Quad& sums, int tap, const Quad& row) const {
#pragma unroll
    for (int column = 0; column < 4; column++) {
      const int weight = column * TAPS + tap;
      sums.at[column] = fmaf(row.at[column], weights[weight / 4].at[weight % 4], sums.at[column]);
    }
  }
};

// A span of the step. Its rows count from its first.
struct Span {
  const DeltaArgs& args;
  int first_row, rows;
  bool has_past;
  const f32* before;
  f32* after;

  DEVICE Span(const DeltaArgs& args, int first_row) : args(args), first_row(first_row) {
    const RowInfo info = args.step->rows[first_row];
    rows = info.span_rows;
    has_past = info.position > 0;
    before = args.states + info.read_state * SLOT_LENGTH;
    after = args.states + info.write_state * SLOT_LENGTH;
  }

  // Where a row before the first lies in a slot.
  static DEVICE u64 history_of(int row) { return HISTORY_START + (row + HISTORY_ROWS) * MIXED_WIDTH; }

  // The last row stands for any after it.
  DEVICE Quad mixed(int row, int column) const {
    const f32* from =
        row < 0 ? before + history_of(row) : row_of(args.mixed, MIXED_WIDTH, first_row + smaller(row, rows - 1));
    return row >= 0 || has_past ? quad_at(from + column) : Quad{};
  }

  template <int ROWS>
  DEVICE void convolve(int row, int column, Quad (&results)[ROWS]) const {
    __builtin_assume(row >= 0);
    Quad inputs[HISTORY_ROWS + ROWS];
#pragma unroll
    for (int i = 0; i < HISTORY_ROWS + ROWS; i++) inputs[i] = mixed(row + i - HISTORY_ROWS, column);
    const Filter filter(args, column);
#pragma unroll
    for (int i = 0; i < ROWS; i++) results[i] = filter.finish(filter.begin(inputs + i), inputs[i + HISTORY_ROWS]);
  }

  // Takes the last HISTORY_ROWS rows.
  DEVICE void store_history(int column, const Quad* last) const {
#pragma unroll
    for (int i = 0; i < HISTORY_ROWS; i++) quad_at(after + history_of(i - HISTORY_ROWS) + column) = last[i];
  }

  DEVICE f32* output(int row, int head) const {
    return row_of(args.output, VALUE_WIDTH, first_row + row) + head * VALUE_DIM;
  }

  DEVICE const f32* gate(int row, int head) const {
    return row_of(args.gate, VALUE_WIDTH, first_row + row) + head * VALUE_DIM;
  }
};

// The span that has this chunk of a launch.
DEVICE DeltaSpan span_of_chunk(const DeltaPromptArgs& args, int chunk) {
  int index = 0;
#pragma unroll
  for (int i = 1; i < MOST_SPANS; i++) index += i < args.span_count && args.spans[i].first_chunk <= chunk;
  return args.spans[index];
}
