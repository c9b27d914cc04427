// Rotary position embedding.
#pragma once
#include "args.cuh"
#include "platform.cuh"

// The turning of one row. A head's first TURNED_PAIRS pairs turn. The elements of its first SPLIT_PAIRS pairs lie that
// far apart, and those of the rest are neighbours.
template <u32 TURNED_PAIRS, int SPLIT_PAIRS, bool HAS_GAIN, bool HAS_LONG>
class Rotary {
 public:
  DEVICE Rotary(const Rope& rope, const StepInfo* step, int row, int position)
      : turns(HAS_LONG && step->rows[row].is_long ? rope.long_turns : rope.turns),
        gain(HAS_GAIN ? rope.gain : 1),
        position(position) {}

  // A pair's cosine and sine. Fixed-point turns wrap exactly, so far positions lose no precision.
  DEVICE f32x2 turn(u32 pair) const {
    if constexpr (TURNED_PAIRS > 0) {
      const i32 fraction = turns[smaller(pair, TURNED_PAIRS - 1)] * position >> 32;
      const f32x2 unit = fast_cosine_and_sine(fraction * (6.28318530718f * 0x1p-32f));
      if (pair < TURNED_PAIRS) return {unit.x * gain, unit.y * gain};
    }
    return {1, 0};
  }

  // Where a pair's first (0) or second (1) element lies in a head.
  static DEVICE int element(int pair, int which) {
    return pair < SPLIT_PAIRS ? pair + which * SPLIT_PAIRS : 2 * pair + which;
  }

  static DEVICE f32x2 load(const f32* head, int pair) {
    if (SPLIT_PAIRS == 0) return reinterpret_cast<const f32x2*>(head)[pair];
    return {head[element(pair, 0)], head[element(pair, 1)]};
  }

 private:
  const u64* turns;
  f32 gain;
  u32 position;
};

DEVICE f32x2 turned(f32x2 pair, f32x2 turn) {
  return {fmaf(pair.x, turn.x, -pair.y * turn.y), fmaf(pair.x, turn.y, pair.y * turn.x)};
}
