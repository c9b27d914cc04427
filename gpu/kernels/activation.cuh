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

// How the products of a gate and of its up matrix combine.
template <class Activation>
struct PlainGate {
  static DEVICE f32 of(f32 gate, f32 up) { return Activation::of(gate) * up; }
};

// The constants are the bits of two f32. Comparisons keep a NaN, which fminf would drop.
template <u32 SLOPE, u32 LIMIT>
struct ClampedGate {
  static DEVICE f32 of(f32 gate, f32 up) {
    const f32 limit = bit_cast<f32>(LIMIT), capped = gate > limit ? limit : gate;
    return capped * Sigmoid::of(bit_cast<f32>(SLOPE) * capped) * ((up > limit ? limit : up < -limit ? -limit : up) + 1);
  }
};
