// How the portable matmuls find their work. Constants: ROWS.
#pragma once
#include "epilogue.cuh"
#include "problem.cuh"

// ROWS rows of a problem, and one *unit* of its strips.
struct Patch {
  Problem problem;
  int unit, first_row;
};

// Calls use(patch) unless the block has none. Neighbouring blocks read the same weights.
template <class Use>
DEVICE void with_patch(const MatmulArgs& matmul, Use use) {
#if EXPERTS
  const int row_patches = divide_up(matmul.groups.most_rows, ROWS), index = blockIdx.x / row_patches;
  if (index >= *matmul.groups.count) return;
  const Patch patch{{matmul, matmul.groups.list[index]}, int(blockIdx.y), int(blockIdx.x % row_patches) * ROWS};
  if (patch.first_row < patch.problem.x().rows && patch.unit < patch.problem.part().units) use(patch);
#else
  const int row_patches = divide_up(matmul.x.rows, ROWS), unit = blockIdx.x / row_patches;
  const Part& part = part_of(matmul, unit);
  use(Patch{{matmul, part}, unit - part.first_unit, int(blockIdx.x % row_patches) * ROWS});
#endif
}
