// Functions of one element.
#pragma once
#include "reduce.cuh"

struct Silu {
  static DEVICE f32 of(f32 x) { return x * fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }
};
