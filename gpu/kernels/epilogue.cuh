// What becomes of a matmul's sums, for every skeleton. An epilogue belongs to one row of a strip's upper half and the
// same row of its lower half. `addend` is apart from `store` so that a skeleton can start those loads early.
#pragma once
#include "activation.cuh"
#include "operand.cuh"

// sums + bias + residual, for two neighbouring outputs.
class PlainEpilogue {
 public:
  DEVICE PlainEpilogue(const Part& part, int strip, int line)
      : part(part), column(strip * 16 + line * 2), factors(part.matrix.factors[strip * 8 + line]) {
    bias = part.bias ? *reinterpret_cast<const f32x2*>(part.bias + column) : f32x2{};
  }

  DEVICE f32x2 addend(int row) const { return part.residual ? *at(part.residual, row) : f32x2{}; }

  DEVICE void store(int row, RowScale scale, f32x2 addend, f32x2 sums) const {
    *at(part.output.values, row) = {fmaf(sums.x * factors.x, scale.factor, bias.x) + addend.x,
                                    fmaf(sums.y * factors.y, scale.factor, bias.y) + addend.y};
  }

 private:
  const Part& part;
  const int column;
  const f32x2 factors;
  f32x2 bias;

  DEVICE f32x2* at(f32* values, int row) const {
    return reinterpret_cast<f32x2*>(row_of(values, part.output.width, row) + column);
  }
};

// activation(gate) * up. Strip s holds the outputs of an operand's chunk s, so it can write the next matmul's operand.
// No thread knows the row's largest result, so the range guard is a bound: by Cauchy and Schwarz, neither product
// exceeds the length of the input times that of the matrix's longest row.
template <class Activation, bool TO_OPERAND>
class GatedEpilogue {
 public:
  DEVICE GatedEpilogue(const Part& part, int strip, int line)
      : output(part.output), strip(strip), line(line), factors(part.matrix.factors[strip * 8 + line]),
        reach(*part.matrix.longest_rows) {}

  DEVICE f32x2 addend(int) const { return {}; }

  DEVICE void store(int row, RowScale scale, f32x2, f32x2 sums) const {
    const f32 value = Activation::of(sums.x * factors.x * scale.factor) * (sums.y * factors.y * scale.factor);
    if constexpr (TO_OPERAND) {
      const f32 gain = gain_to_fit_f16(magnitude_bits((reach.x * scale.length) * (reach.y * scale.length)));
      reinterpret_cast<f16*>(chunk_of(output.operand, output.rows, row, strip))[line] = ggml_cuda_cast<f16>(value * gain);
      if (strip == 0 && line == 0) output.scales[row] = {inverse_gain(gain), infinity()};
    } else {
      row_of(output.values, output.width, row)[column_of(strip, line)] = value;
    }
  }

 private:
  const Activations& output;
  const int strip, line;
  const f32x2 factors, reach;
};

// The part that a block or a group of strips belongs to.
DEVICE const Part& part_of(const MatmulArgs& matmul, int unit) {
  int index = 0;
  while (unit >= matmul.parts[index].first_unit + matmul.parts[index].units) index++;
  return matmul.parts[index];
}

DEVICE const u8* tile_of(const Matrix& matrix, int strip, int tile) {
  return matrix.tiles + u64(strip) * matrix.strip_bytes + tile * matrix.tile_bytes;
}
