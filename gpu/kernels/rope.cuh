// Rotary position embedding.
#pragma once
#include "args.cuh"
#include "platform.cuh"

// The cosine and sine for a pair at a position. Fixed-point turns wrap exactly, so far positions lose no precision.
DEVICE f32x2 turn_of(const Rope& rope, int pair, int position) {
  if (!rope.turns) return {1, 0};
  return fast_cosine_and_sine(i32(rope.turns[pair] * u32(position) >> 32) * (6.28318530718f * 0x1p-32f));
}

// Where a pair's first (0) or second (1) element lies in its head.
DEVICE int element_of(const Rope& rope, int head_dim, int pair, int which) {
  return rope.halves ? pair + which * (head_dim / 2) : 2 * pair + which;
}

DEVICE f32x2 load_pair(const Rope& rope, const f32* head, int head_dim, int pair) {
  return {head[element_of(rope, head_dim, pair, 0)], head[element_of(rope, head_dim, pair, 1)]};
}

DEVICE f32x2 turned(f32x2 pair, f32x2 turn) {
  return {fmaf(pair.x, turn.x, -pair.y * turn.y), fmaf(pair.x, turn.y, pair.y * turn.x)};
}
