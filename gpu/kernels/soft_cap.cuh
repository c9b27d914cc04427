// The function behind soft caps.
#pragma once
#include "reduce.cuh"

// Near zero the exponential's form loses its digits, and a series takes over.
DEVICE f32 hyperbolic_tangent(f32 x) {
  const f32 square = x * x, series = x * fmaf(square, fmaf(square, fmaf(square, -17.f / 315, 2.f / 15), -1.f / 3), 1);
  return square < 0.04f ? series : fmaf(-2, fast_reciprocal(1 + fast_exp2(2 * LOG2_E * x)), 1);
}
