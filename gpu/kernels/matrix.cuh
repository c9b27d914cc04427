// Where a matrix's tiles lie: first tile 0 of every strip, then tile 1, and so on. Neighbouring strips, which a block
// works on together, are then one copy.
#pragma once
#include "args.cuh"
#include "tile.cuh"

DEVICE u32 bytes_of(const Matrix& matrix, int tile) {
  return tile == matrix.last_tile ? matrix.last_tile_bytes : matrix.tile_bytes;
}

DEVICE u8* tile_of(const Matrix& matrix, u32 strip, u32 tile) {
  return matrix.tiles + u64(matrix.strips) * (tile * matrix.tile_bytes) + u64(strip) * bytes_of(matrix, tile);
}

// The part that a block or a group of strips belongs to.
DEVICE const Part& part_of(const MatmulArgs& matmul, int unit) {
  int index = 0;
  while (unit >= matmul.parts[index].first_unit + matmul.parts[index].units) index++;
  return matmul.parts[index];
}
