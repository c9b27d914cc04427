// Picks a row's experts from its scores. Constants: EXPERTS, CHOSEN, SHARED_EXPERTS, RENORMALIZE.
//
// A row has a *slot* for each expert that it uses, the best first and the shared one last. The shared expert's index is
// EXPERTS, and so is that of its score.
#pragma once
#include "activation.cuh"
#include "args.cuh"

constexpr int SLOTS = CHOSEN + SHARED_EXPERTS, SCORES = EXPERTS + SHARED_EXPERTS;

// The group of a slot when there is one row.
DEVICE Group lone_group(int expert, int slot) { return {expert, 2 * slot, 1}; }

// 32 threads share a row, and thread s ends up with slot s.
class Picker {
 public:
  template <class Score>
  DEVICE Picker(int lane, Score score) : lane(lane), shared_score(SHARED_EXPERTS ? score(EXPERTS) : 0) {
#pragma unroll
    for (int i = 0; i < HELD; i++) scores[i] = i * 32 + lane < EXPERTS ? score(i * 32 + lane) : -infinity();
  }

  // `largest` gives all the threads the largest of their words.
  template <class Reduce>
  DEVICE int expert(Reduce largest) {
    u32 keys[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) keys[i] = i * 32 + lane < EXPERTS ? key_of(scores[i]) : TAKEN;
    int own = EXPERTS;
#pragma unroll 1
    for (int slot = 0; slot < CHOSEN; slot++) {
      u32 best = TAKEN, first = 0;
#pragma unroll
      for (int i = 0; i < HELD; i++) best = larger(best, keys[i]);
      best = largest(best);
#pragma unroll
      for (int i = HELD - 1; i >= 0; i--) first = keys[i] == best ? ~u32(i * 32 + lane) : first;
      const int picked = ~largest(first);
#pragma unroll
      for (int i = 0; i < HELD; i++) keys[i] = i * 32 + lane == picked ? TAKEN : keys[i];
      if (slot == lane) own = picked, own_score = score_of(best);
    }
    return own;
  }

  // `scales` may be null.
  DEVICE Pick pick(const f32* scales) {
    const int own = expert([](u32 word) { return reduce_lanes(word, Largest{}); });
    const f32 peak = reduce_lanes(own_score, Largest{}), weight = expf(own_score - peak);
    f32 total = RENORMALIZE ? weight : 0;
#pragma unroll
    for (int i = 0; i < HELD && !RENORMALIZE; i++) total += expf(scores[i] - peak);
    total = reduce_lanes(total, Sum{});
    if (own == EXPERTS) return {own, 0, Sigmoid::of(shared_score)};
    return {own, 0, weight / total * (scales ? scales[own] : 1)};
  }

 private:
  static constexpr int HELD = divide_up(EXPERTS, 32);
  static constexpr u32 TAKEN = 0, SIGN = 1u << 31;
  const int lane;
  const f32 shared_score;
  f32 scores[HELD], own_score = -infinity();

  // Words in the order of the scores. NaN comes first, so that it reaches the result.
  static DEVICE u32 key_of(f32 score) {
    const u32 bits = bit_cast<u32>(score + 0.f);
    return score != score ? ~0u : bits & SIGN ? ~bits : bits | SIGN;
  }

  static DEVICE f32 score_of(u32 key) { return bit_cast<f32>(key & SIGN ? key ^ SIGN : ~key); }
};
