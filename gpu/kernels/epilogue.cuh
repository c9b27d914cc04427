// What becomes of a matmul's sums, for every skeleton. An epilogue belongs to one *line* of a strip, which is a row of
// its upper half and the same row of its lower half, and to the step's rows from `first_row` on. It skips those past
// the last. `addend` is apart from `store` so that a skeleton can start those loads early.
#pragma once
#include "activation.cuh"
#include "operand.cuh"

// sums + bias + residual, for two neighbouring outputs.
class PlainEpilogue {
 public:
  DEVICE PlainEpilogue(const Part& part, int strip, int line, int first_row)
      : rows(part.output.rows - first_row),
        residual_rows(part.residual ? rows : 0),
        stride(round_up(part.output.width, SPAN_COLUMNS) / 2),
        factors(part.matrix.factors[strip * 8 + line]),
        bias(part.bias ? reinterpret_cast<const f32x2*>(part.bias)[strip * 8 + line] : f32x2{}) {
    const u64 first = u64(first_row) * stride + strip * 8 + line;
    output = reinterpret_cast<f32x2*>(part.output.values) + first;
    residual = reinterpret_cast<const f32x2*>(part.residual) + first;
  }

  DEVICE f32x2 addend(int row) const { return load_if(row < residual_rows, residual + u64(stride) * u32(row), {}); }

  DEVICE void store(int row, RowScale scale, f32x2 addend, f32x2 sums) const {
    const f32x2 result{fmaf(sums.x * factors.x, scale.factor, bias.x) + addend.x,
                       fmaf(sums.y * factors.y, scale.factor, bias.y) + addend.y};
    store_if(row < rows, output + u64(stride) * u32(row), result);
  }

  static DEVICE void store_scale(const Part&, int, RowScale) {}

 private:
  int rows, residual_rows;
  u32 stride;
  f32x2 factors, bias;
  f32x2* output;
  const f32x2* residual;
};

// A gate over its up matrix. Strip s holds the outputs of an operand's chunk s, so it can write the next matmul's
// operand, under the gain that prepare.cuh chose.
template <class Gate, bool BIASED, bool TO_OPERAND>
class GatedEpilogue {
 public:
  DEVICE GatedEpilogue(const Part& part, int strip, int line, int first_row)
      : output(part.output),
        strip(strip),
        line(line),
        first_row(first_row),
        factors(part.matrix.factors[strip * 8 + line]),
        bias(BIASED ? reinterpret_cast<const f32x2*>(part.bias)[column_of(strip, line)] : f32x2{}) {}

  DEVICE f32x2 addend(int) const { return {}; }

  DEVICE void store(int row, RowScale scale, f32x2, f32x2 sums) const {
    const auto product = [&](f32 sum, f32 bias) { return BIASED ? fmaf(sum, scale.factor, bias) : sum * scale.factor; };
    const f32 value = Gate::of(product(sums.x * factors.x, bias.x), product(sums.y * factors.y, bias.y));
    const bool exists = row < output.rows - first_row;
    if constexpr (TO_OPERAND) {
      // The swizzle repeats every 8 rows, which leaves constant offsets from a few addresses.
      u8* chunk = chunk_of(output.operand, output.rows, first_row + row % 8, strip) + row / 8 * 8 * SLAB_ROW_BYTES;
      store_if(exists, reinterpret_cast<f16*>(chunk) + line, ggml_cuda_cast<f16>(value * scale.gate_gain));
    } else if (exists) {
      row_of(output.values, output.width, first_row + row)[column_of(strip, line)] = value;
    }
  }

  // Some thread calls this for each row.
  static DEVICE void store_scale(const Part& part, int row, RowScale scale) {
    if (TO_OPERAND && row < part.output.rows) part.output.scales[row] = {inverse_gain(scale.gate_gain), 0};
  }

 private:
  Activations output;
  int strip, line, first_row;
  f32x2 factors, bias;
};
