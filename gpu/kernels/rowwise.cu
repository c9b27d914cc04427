// The ops that fusion left on their own. A block takes one row. Constants: THREADS, and the macro OP, one of the
// structs below.
#include "activation.cuh"
#include "operand.cuh"
#include "rope.cuh"

struct Row {
  const RowwiseArgs& args;
  const f32 *a, *b;
  f32* output;

  template <class Element>
  DEVICE void fill(Element element) const {
    for (int i = threadIdx.x; i < args.width; i += THREADS) output[i] = element(i);
  }

  template <class Element, class Combine>
  DEVICE f32 reduce(f32 start, Element element, Combine combine) const {
    for (int i = threadIdx.x; i < args.width; i += THREADS) start = combine(start, element(i));
    return reduce_block<THREADS>(start, combine);
  }
};

struct Add {
  static DEVICE void run(Row row) {
    row.fill([&](int i) { return row.a[i] + row.b[i]; });
  }
};

struct Mul {
  static DEVICE void run(Row row) {
    row.fill([&](int i) { return row.a[i] * row.b[i]; });
  }
};

struct Bias {
  static DEVICE void run(Row row) {
    row.fill([&](int i) { return row.a[i] + row.args.vector[i]; });
  }
};

template <class Activation>
struct Activate {
  static DEVICE void run(Row row) {
    row.fill([&](int i) { return Activation::of(row.a[i]); });
  }
};

struct RmsNorm {
  static DEVICE void run(Row row) {
    const f32 squares = row.reduce(0, [&](int i) { return row.a[i] * row.a[i]; }, Sum{});
    const f32 shrink = inverse_rms(squares, row.args.width, row.args.epsilon);
    row.fill([&](int i) { return row.a[i] * shrink * row.args.vector[i]; });
  }
};

struct Softmax {
  static DEVICE void run(Row row) {
    const f32 peak = row.reduce(-infinity(), [&](int i) { return row.a[i]; }, Largest{});
    const auto weight = [&](int i) { return expf(row.a[i] - peak); };
    const f32 total = row.reduce(0, weight, Sum{});
    row.fill([&](int i) { return weight(i) / total; });
  }
};

struct Rotate {
  static DEVICE void run(Row row) {
    const Rope& rope = row.args.rope;
    const int head_dim = row.args.head_dim, position = row.args.step->rows[blockIdx.x].position;
    for (int i = threadIdx.x; i < row.args.width / 2; i += THREADS) {
      const int head = 2 * i / head_dim * head_dim, pair = i % (head_dim / 2);
      const f32x2 result = turned(load_pair(rope, row.a + head, head_dim, pair), turn_of(rope, pair, position));
      row.output[head + element_of(rope, head_dim, pair, 0)] = result.x;
      row.output[head + element_of(rope, head_dim, pair, 1)] = result.y;
    }
  }
};

struct SelectOutputs {
  static DEVICE void run(Row row) {
    const f32* source = row_of(row.args.a, row.args.width, row.args.step->outputs[blockIdx.x].row);
    row.fill([&](int i) { return source[i]; });
  }
};

KERNEL(RowwiseArgs, THREADS) {
  await_previous_launch();
  const auto own = [&](f32* values) { return row_of(values, args.width, blockIdx.x); };
  OP::run({args, own(args.a), own(args.b), own(args.output)});
}
