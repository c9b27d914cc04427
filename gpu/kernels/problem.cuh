// One operand and one matrix, which is what a skeleton multiplies at a time. Constants: the macro EXPERTS.
//
// Without experts a problem is one of the launch's parts. With them it is a *group* of rows and their expert's matrix,
// from the stack of routed experts in part 0 or the shared expert in part 1. So every skeleton is also a grouped
// matmul.
#pragma once
#include "matrix.cuh"
#include "operand.cuh"

constexpr bool GROUPED = EXPERTS > 0;

#if EXPERTS

// It holds little and works out the rest where it is used, as registers are scarce.
struct Problem {
  const MatmulArgs& matmul;
  Group group;

  DEVICE Activations x() const {
    Activations x = matmul.x;
    x.operand += u64(u32(group.first_row)) * u32(round_up(x.width, SPAN_COLUMNS) * sizeof(f16));
    x.scales += group.first_row;
    x.rows = group.rows;
    x.width = stack().columns;
    return x;
  }

  DEVICE Part part() const {
    Part part = stack();
    const u32 index = group.expert == EXPERTS ? 0 : group.expert;
    const u64 matrix = index * part.expert_bytes, output = u64(u32(group.first_row)) * matmul.groups.output_row_bytes;
    part.matrix.tiles += matrix;
    part.matrix.factors += matrix / sizeof(f32x2);
    if (part.bias) part.bias += index * part.matrix.strips * 16;
    part.residual = nullptr;
    part.output.values += output / sizeof(f32);
    part.output.operand += output;
    part.output.scales += group.first_row;
    part.output.rows = group.rows;
    return part;
  }

 private:
  DEVICE const Part& stack() const { return matmul.parts[SHARED_EXPERTS && group.expert == EXPERTS]; }
};

#else

struct Problem {
  const MatmulArgs& matmul;
  const Part& own;

  DEVICE const Activations& x() const { return matmul.x; }
  DEVICE const Part& part() const { return own; }
};

#endif
