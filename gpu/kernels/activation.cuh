// Functions of one element.
#pragma once
#include "reduce.cuh"

struct Sigmoid {
  static DEVICE f32 of(f32 x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }
};

struct Silu {
  static DEVICE f32 of(f32 x) { return x * Sigmoid::of(x); }
};

struct GeluTanh {
  static DEVICE f32 of(f32 x) { return x * Sigmoid::of(x * fmaf(x * x, 0.0713548163f, 1.59576912f)); }
};
