// Part of a head's state in registers, which advances one row at a time. Constant: THREADS.
//
// A *team* of eight neighbouring threads shares some columns. Each holds every eighth quad of them, so that a team
// reads and writes 128 bytes at once, and a sum takes three shuffles.
#pragma once
#include "delta_net.cuh"

constexpr int TEAM_THREADS = 8, TEAMS = THREADS / TEAM_THREADS;

DEVICE int team_index() { return threadIdx.x / TEAM_THREADS; }
DEVICE bool leads_team() { return threadIdx.x % TEAM_THREADS == 0; }

// A thread's share of KEY_DIM numbers.
struct Slice {
  static constexpr int QUADS = divide_up(KEY_DIM, 4 * TEAM_THREADS);
  Quad quads[QUADS] = {};

  template <class Use>
  static DEVICE void for_each_quad(Use use) {
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
      const int element = (i * TEAM_THREADS + threadIdx.x % TEAM_THREADS) * 4;
      if ((i + 1) * TEAM_THREADS * 4 <= KEY_DIM || element < KEY_DIM) use(i, element);
    }
  }

  static DEVICE Slice of(const f32* whole) {
    Slice slice;
    for_each_quad([&](int i, int element) { slice.quads[i] = quad_at(whole + element); });
    return slice;
  }

  DEVICE void store(f32* whole) const {
    for_each_quad([&](int i, int element) { quad_at(whole + element) = quads[i]; });
  }

  // The dot product of the whole team.
  DEVICE f32 times(const Slice& other) const {
    f32 sums[2] = {};
#pragma unroll
    for (int i = 0; i < QUADS; i++) sums[i % 2] = dot(quads[i], other.quads[i], sums[i % 2]);
    return reduce_lanes<1, TEAM_THREADS>(sums[0] + sums[1], Sum{});
  }

  // The multiple of `key` that a row adds to this column of the state. The true key is `key` times `factor`.
  DEVICE f32 change_for(const Slice& key, f32 factor, f32 value, f32 kept, f32 strength) const {
    return strength * factor * fmaf(-kept * factor, times(key), value);
  }

  DEVICE void learn(const Slice& key, f32 kept, f32 change) {
#pragma unroll
    for (int i = 0; i < 4 * QUADS; i++) {
      f32& held = quads[i / 4].at[i % 4];
      held = fmaf(change, key.quads[i / 4].at[i % 4], kept * held);
    }
  }
};
