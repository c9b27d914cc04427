// Reads rows and the router, four columns at a time. Constants: WIDTH, and those of routing.cuh.
#pragma once
#include "operand.cuh"
#include "routing.cuh"

using Quad = Packed<f32, 4>;
constexpr int QUADS = divide_up(WIDTH, 4);

DEVICE Quad row_quad(const ExpertsArgs& experts, int row, int quad) {
  Quad values = reinterpret_cast<const Quad*>(row_of(experts.x.values, WIDTH, row))[quad];
#pragma unroll
  for (int i = WIDTH % 4; i % 4 > 0; i++) values.at[i] = quad == QUADS - 1 ? 0 : values.at[i];
  return values;
}

DEVICE Quad router_quad(const ExpertsArgs& experts, int score, int quad) {
  return reinterpret_cast<const Quad*>(experts.router)[quad * SCORE_STRIDE + score];
}

DEVICE void add_products(f32& sum, const Quad& a, const Quad& b) {
#pragma unroll
  for (int i = 0; i < 4; i++) sum = fmaf(a.at[i], b.at[i], sum);
}
