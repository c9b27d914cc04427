// The ops that fusion left on their own. The grid's first index is the row, and the blocks along its second share that
// row. Constants: THREADS, and the macro OP, one of the structs below.
#include "activation.cuh"
#include "quads.cuh"
#include "rope.cuh"
#include "soft_cap.cuh"

// This thread among all that share its row.
DEVICE int sharer() { return blockIdx.y * THREADS + threadIdx.x; }
DEVICE int sharers() { return gridDim.y * THREADS; }

struct Row {
  const RowwiseArgs& args;
  const f32 *a, *b, *vector;
  f32* output;

  // Writes `function` of the elements in each column of some rows.
  template <class Function, class... Sources>
  DEVICE void map(Function function, Sources... sources) const {
    for (int column = sharer() * 4; column < args.width; column += sharers() * 4) {
      const auto apply = [&](auto... quads) {
        return Quad{function(quads.at[0]...), function(quads.at[1]...), function(quads.at[2]...),
                    function(quads.at[3]...)};
      };
      quad_at(output + column) = apply(quad_at(sources + column)...);
    }
  }
};

struct Add {
  static DEVICE void run(Row row) { row.map(Sum{}, row.a, row.b); }
};

struct Bias {
  static DEVICE void run(Row row) { row.map(Sum{}, row.a, row.vector); }
};

struct Mul {
  static DEVICE void run(Row row) {
    row.map([](f32 a, f32 b) { return a * b; }, row.a, row.b);
  }
};

struct Scale {
  static DEVICE void run(Row row) {
    row.map([&](f32 x) { return x * row.args.number; }, row.a);
  }
};

struct SoftCap {
  static DEVICE void run(Row row) {
    const f32 cap = row.args.number, shrink = fast_reciprocal(cap);
    row.map([&](f32 x) { return cap * hyperbolic_tangent(x * shrink); }, row.a);
  }
};

template <class Activation>
struct Activate {
  static DEVICE void run(Row row) {
    row.map([](f32 x) { return Activation::of(x); }, row.a);
  }
};

// The indices are padded with zeros.
struct Columns {
  static DEVICE void run(Row row) {
    row.map([&](f32 index) { return row.a[bit_cast<u32>(index)]; }, row.vector);
  }
};

struct SelectOutputs {
  static DEVICE void run(Row row) {
    row.map([](f32 x) { return x; }, row_of(row.args.a, row.args.width, row.args.step->outputs[blockIdx.x].row));
  }
};

// LANES threads, which are 32 or the whole block, take each run of columns.
template <int LANES>
struct RmsNorm {
  static DEVICE void run(Row row) {
    const int run = row.args.run, lane = threadIdx.x % LANES;
    for (int index = sharer() / LANES; index < row.args.width / run; index += sharers() / LANES) {
      const f32* values = row.a + index * run;
      f32 squares = 0;
#pragma unroll 8
      for (int i = lane; i < run; i += LANES) squares = fmaf(values[i], values[i], squares);
      squares = LANES == 32 ? reduce_lanes(squares, Sum{}) : reduce_block<THREADS>(squares, Sum{});
      const f32 shrink = inverse_rms(squares, run, row.args.number);
      for (int i = lane; i < run; i += LANES) row.output[index * run + i] = values[i] * shrink * row.vector[i];
    }
  }
};

// One block takes the row.
struct Softmax {
  static DEVICE void run(Row row) {
    const auto reduce = [&](f32 start, auto element, auto combine) {
      for (int i = threadIdx.x; i < row.args.width; i += THREADS) start = combine(start, element(row.a[i]));
      return reduce_block<THREADS>(start, combine);
    };
    const f32 peak = reduce(-infinity(), [](f32 x) { return x; }, Largest{});
    const auto weight = [&](f32 x) { return expf(x - peak); };
    const f32 total = reduce(0, weight, Sum{});
    row.map([&](f32 x) { return weight(x) / total; }, row.a);
  }
};

template <class Turning>
struct Rotate {
  static DEVICE void run(Row row) {
    const RowwiseArgs& args = row.args;
    const Turning rotary(args.rope, args.step, blockIdx.x, args.step->rows[blockIdx.x].position);
    for (int i = sharer(); i < args.width / 2; i += sharers()) {
      const int pair = i % (args.run / 2), head = 2 * (i - pair);
      const f32x2 result = turned(Turning::load(row.a + head, pair), rotary.turn(pair));
      row.output[head + Turning::element(pair, 0)] = result.x;
      row.output[head + Turning::element(pair, 1)] = result.y;
    }
  }
};

KERNEL(RowwiseArgs, THREADS) {
  await_previous_launch();
  const auto own = [&](f32* values) { return row_of(values, args.input_width, blockIdx.x); };
  OP::run({args, own(args.a), own(args.b), reinterpret_cast<const f32*>(args.vector),
           row_of(args.output, args.width, blockIdx.x)});
}
