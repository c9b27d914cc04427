// How activations lie on the device.
//
// Rows of f32 are padded to whole spans. A matmul's *operand* is f16, under one power of two for each row, and ordered
// to meet the weights of tile.cuh: *chunk* p of a span is the 16 bytes that hold pair p of each of its four runs. Eight
// chunks of every row make a *slab*, in which a row's chunks are swizzled by its index. So a plain copy of a slab is
// what matrix instructions read from shared memory with no bank conflicts. Whoever writes an operand zeroes its
// padding.
#pragma once
#include "args.cuh"
#include "tile.cuh"

constexpr int CHUNK_BYTES = 16, SLAB_COLUMNS = 64, SLAB_ROW_BYTES = 128;

template <class T>
DEVICE T* row_of(T* values, int width, int row) {
  return values + u64(row) * round_up(width, SPAN_COLUMNS);
}

// Where a row's chunk lies in slabs of `rows` rows.
template <class Offset = u32>
DEVICE Offset chunk_offset(int rows, int row, u32 chunk) {
  return (Offset(chunk / 8) * rows + row) * SLAB_ROW_BYTES + ((chunk ^ row) % 8) * CHUNK_BYTES;
}

DEVICE u8* chunk_of(u8* operand, int rows, int row, u32 chunk) { return operand + chunk_offset<u64>(rows, row, chunk); }

// The column of a chunk's element.
DEVICE int column_of(u32 chunk, u32 element) {
  return chunk / 16 * SPAN_COLUMNS + element / 2 * RUN_COLUMNS + chunk % 16 * 2 + element % 2;
}

// Stores the pairs at one even column of COUNT neighbouring runs. An operand takes them unscaled.
template <int COUNT>
DEVICE void store_pairs(const Activations& to, int row, u32 column, const f32x2 (&pairs)[COUNT]) {
  if (to.values) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      *reinterpret_cast<f32x2*>(row_of(to.values, to.width, row) + column + i * RUN_COLUMNS) = pairs[i];
    }
    return;
  }
  Packed<f16x2, COUNT> narrow;
#pragma unroll
  for (int i = 0; i < COUNT; i++) narrow.at[i] = ggml_cuda_cast<f16x2>(pairs[i]);
  u8* chunk = chunk_of(to.operand, to.rows, row, column / SPAN_COLUMNS * 16 + column % RUN_COLUMNS / 2);
  *reinterpret_cast<decltype(narrow)*>(chunk + column % SPAN_COLUMNS / RUN_COLUMNS * sizeof(f16x2)) = narrow;
  if (column == 0) to.scales[row] = {1, 0};
}
