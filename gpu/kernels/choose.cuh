// What the kernels that choose a token share.
//
// A step with no `Shaping` runs choose.cu alone. Any other runs choose_adjust.cu, choose.cu, choose_narrow.cu three
// times and choose_draw.cu. Each spreads a row over many blocks, and the last of them to finish joins their results.
//
// Nothing is sorted. A logit's *depth* is its distance below the largest, over the temperature, in fixed point. Top-k,
// top-p and min-p each come down to a greatest depth, which is found in histograms of integers, so in any order.
#pragma once
#include "operand.cuh"
#include "reduce.cuh"

// A depth has two digits, each an index among BINS. What lies deeper, at 32 nats, can neither win nor add to a sum.
constexpr u32 DEPTHS = BINS * BINS;
constexpr f32 DEPTHS_A_NAT = DEPTHS / 32;

// What `choose_narrow.cu` has to do next for a row.
enum Stage : i32 { FIRST_DIGITS, SPLIT_FOR_TOP_K, SPLIT_FOR_TOP_P, NARROWED };

DEVICE u32 depth_of(f32 logit, f32 peak, f32 temperature) {
  return u32(fminf((peak - logit) * (DEPTHS_A_NAT / temperature), DEPTHS));
}

DEVICE u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The quantity whose largest is chosen.
DEVICE f32 score_of(f32 logit, u32 token, const OutputInfo& info) {
  if (info.temperature == 0) return logit;
  constexpr u64 GOLDEN = 0x9e3779b97f4a7c15;
  const u64 key = mix(info.seed + (info.position + 1ull) * GOLDEN);
  const f32 uniform = (u32(mix(key + (token + 1ull) * GOLDEN) >> 41) + 0.5f) * 0x1p-23f;
  return logit / info.temperature - logf(-log1pf(-uniform));
}

DEVICE Scored no_token() { return {-infinity(), ~0u}; }

DEVICE bool beats(Scored a, Scored b) { return a.score > b.score || (a.score == b.score && a.token < b.token); }

struct Better {
  DEVICE Scored operator()(Scored a, Scored b) const { return beats(b, a) ? b : a; }
};

// As `reduce_block`, in two barriers.
template <class T, class Combine>
DEVICE T reduce_groups(T value, Combine combine) {
  __shared__ T of_groups[THREADS / 32];
  value = reduce_lanes(value, combine);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_groups[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_groups[0];
#pragma unroll
  for (int group = 1; group < THREADS / 32; group++) value = combine(value, of_groups[group]);
  return value;
}

// Shows `visit` this thread's part of a row, loading several logits before it uses any.
template <class Visit>
DEVICE void for_each_logit(const f32* logits, u32 width, Visit visit) {
  constexpr int BATCH = TILE_TOKENS / THREADS;
  for (u32 first = blockIdx.y * TILE_TOKENS + threadIdx.x; first < width; first += gridDim.y * TILE_TOKENS) {
    f32 batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) batch[i] = logits[smaller(first + i * THREADS, width - 1)];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (first + i * THREADS < width) visit(first + i * THREADS, batch[i]);
    }
  }
}
