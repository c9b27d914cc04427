// What every attention kernel does to heads, scores and results. Constants: those of cache.cuh, WINDOW (zero for none),
// SHARES_CACHE, the HAS_ flags, and the macro ROTARY, a type of rope.cuh.
#pragma once
#include "activation.cuh"
#include "cache.cuh"
#include "rope.cuh"
#include "soft_cap.cuh"

using HeadRotary = ROTARY;
enum Role : u32 { KEY, VALUE, QUERY };
constexpr u32 NORMED_ROLES = HAS_KEY_NORM << KEY | HAS_VALUE_NORM << VALUE | HAS_QUERY_NORM << QUERY;
static_assert(!SHARES_CACHE || !(HAS_KEY_NORM || HAS_VALUE_NORM));

// Below every score, and finite, so that differences of peaks are never NaN.
constexpr f32 NO_PEAK = -3e38f;

// A thread's HELD pairs of one head, LANES apart, on their way from a matmul's result to the cache's order. Under a
// norm, LANES neighbouring threads hold the whole head. The three stages are apart so that loads can overlap, and only
// `load` needs the previous launch.
template <int LANES, int HELD>
class HeadShare {
 public:
  f32x2 pairs[HELD];

  DEVICE u32 pair(int held) const { return first + held * LANES; }

  DEVICE void aim(const AttentionArgs& args, Role own_role, int row, int position, int head, u32 first_pair) {
    role = own_role, first = first_pair;
    source =
        head * HEAD_DIM + (role == QUERY ? row_of(args.queries, HEADS * HEAD_DIM, row)
                                         : row_of(role == KEY ? args.keys : args.values, KV_HEADS * HEAD_DIM, row));
    const HeadRotary rotary(args.rope, args.step, row, position);
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      const f32x2 turn = rotary.turn(real_pair(i));
      turns[i] = role == VALUE ? f32x2{1, 0} : turn;
    }
    if (is_normed()) gather(norm(args).gains, gains);
  }

  DEVICE void load() { gather(source, pairs); }

  // Applies the norm and the turn. Padding becomes zero, and so does what the cache's type cannot hold, which fails the
  // step.
  DEVICE void finish(const AttentionArgs& args) {
    f32 squares = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      if (pair(i) >= HEAD_DIM / 2) pairs[i] = {};
      squares = fmaf(pairs[i].x, pairs[i].x, fmaf(pairs[i].y, pairs[i].y, squares));
    }
    if (is_normed()) {
      const f32 shrink = inverse_rms(reduce_lanes<1, LANES>(squares, Sum{}), HEAD_DIM, norm(args).epsilon);
#pragma unroll
      for (int i = 0; i < HELD; i++) pairs[i] = {pairs[i].x * shrink * gains[i].x, pairs[i].y * shrink * gains[i].y};
    }
    constexpr f32 LIMIT = SAME_TYPE<Pair, f16x2> ? 65520.f : 0x1.ffp127f;
    bool all_fit = true;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      const f32x2 pair = turned(pairs[i], turns[i]);
      const bool fits = fabsf(pair.x) < LIMIT && fabsf(pair.y) < LIMIT;
      pairs[i] = fits ? pair : f32x2{};
      all_fit &= fits;
    }
    if (!all_fit) *args.step->out_of_range = 1;
  }

 private:
  const f32* source;
  f32x2 turns[HELD], gains[HELD] = {};
  Role role;
  u32 first;

  DEVICE u32 real_pair(int held) const { return smaller<u32>(pair(held), HEAD_DIM / 2 - 1); }
  DEVICE bool is_normed() const { return NORMED_ROLES >> role & 1; }

  // Values keep their order. With one branch for all pairs, each load is at a fixed offset.
  DEVICE void gather(const f32* head, f32x2 (&to)[HELD]) const {
    if (role == VALUE) {
#pragma unroll
      for (int i = 0; i < HELD; i++) to[i] = reinterpret_cast<const f32x2*>(head)[real_pair(i)];
    } else {
#pragma unroll
      for (int i = 0; i < HELD; i++) to[i] = HeadRotary::load(head, real_pair(i));
    }
  }

  DEVICE Norm norm(const AttentionArgs& args) const {
    return role == QUERY ? args.query_norm : role == KEY ? args.key_norm : args.value_norm;
  }
};

// Where a pair lies in slabs of `rows` heads.
DEVICE Pair& slab_pair(u8* slabs, int rows, int row, u32 pair) {
  return reinterpret_cast<Pair*>(slabs + chunk_offset(rows, row, pair / 4))[pair % 4];
}

// The first position that a row sees.
DEVICE int first_seen(int position) { return WINDOW ? larger(position - WINDOW + 1, 0) : 0; }

DEVICE bool sees(int position, int key_position) {
  return WINDOW ? u32(position - key_position) < u32(WINDOW) : key_position <= position;
}

// A row's score for a key, in powers of two, is `capped(product) * factor`. The factor is positive.
struct Scoring {
  f32 factor, inner;

  DEVICE static Scoring at(const AttentionArgs& args, int position) {
    f32 scale = args.scale;
    if (HAS_SHARPENING) scale *= fmaf(args.sharpening_rate, logf(1 + u32(position) / args.sharpening_period), 1);
    return HAS_SOFT_CAP ? Scoring{args.soft_cap * LOG2_E, scale / args.soft_cap} : Scoring{scale * LOG2_E, 0};
  }

  DEVICE f32 capped(f32 product) const { return HAS_SOFT_CAP ? hyperbolic_tangent(product * inner) : product; }
};

DEVICE f32 sink_of(const AttentionArgs& args, int head) { return HAS_SINKS ? args.sinks[head] * LOG2_E : 0; }

// The factor that turns a head's weighted values into its result.
DEVICE f32 inverse_total(f32 total, f32 peak, f32 sink) {
  return fast_reciprocal(HAS_SINKS ? total + fast_exp2(sink - peak) : total);
}

// The gate's pair at an even column of the result.
DEVICE f32x2 gate_pair(const AttentionArgs& args, int row, u32 column) {
  return HAS_GATE ? *reinterpret_cast<const f32x2*>(row_of(args.gate, HEADS * HEAD_DIM, row) + column) : f32x2{};
}

DEVICE f32x2 gated(f32x2 pair, f32x2 gate) {
  return HAS_GATE ? f32x2{pair.x * Sigmoid::of(gate.x), pair.y * Sigmoid::of(gate.y)} : pair;
}
