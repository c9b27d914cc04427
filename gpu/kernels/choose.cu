// Chooses a token from each row of logits, as `Sampling` defines. Constant: THREADS.
//
// The blocks of a row each scan a share of it, and the last to finish joins their results.
#include "operand.cuh"
#include "reduce.cuh"

DEVICE u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

DEVICE f32 gumbel_noise(u64 seed, u32 position, u32 token) {
  constexpr u64 GOLDEN = 0x9e3779b97f4a7c15;
  const u64 key = mix(seed + (position + 1ull) * GOLDEN);
  const f32 uniform = (u32(mix(key + (token + 1ull) * GOLDEN) >> 41) + 0.5f) * 0x1p-23f;
  return -logf(-log1pf(-uniform));
}

DEVICE Candidate nothing() { return {-infinity(), ~0u, 0, -3e38f, 0}; }

struct Join {
  DEVICE Candidate operator()(const Candidate& a, const Candidate& b) const {
    Candidate joined = b.score > a.score || (b.score == a.score && b.token < a.token) ? b : a;
    joined.peak = fmaxf(a.peak, b.peak);
    joined.total =
        a.total * fast_exp2((a.peak - joined.peak) * LOG2_E) + b.total * fast_exp2((b.peak - joined.peak) * LOG2_E);
    return joined;
  }
};

KERNEL(ChooseArgs, THREADS) {
  await_previous_launch();
  const int row = blockIdx.x, share = blockIdx.y, shares = gridDim.y;
  const OutputInfo info = args.step->outputs[row];
  const f32* logits = row_of(args.logits, args.width, row);

  Candidate best = nothing();
#pragma unroll 4
  for (u32 token = share * THREADS + threadIdx.x; token < args.width; token += shares * THREADS) {
    const f32 logit = logits[token];
    const f32 score =
        info.temperature > 0 ? logit / info.temperature + gumbel_noise(info.seed, info.position, token) : logit;
    // logit - logit is NaN for a logit that is not finite, which spoils the total.
    best = Join{}(best, {score, token, logit, logit, 1 + (logit - logit)});
  }
  best = reduce_block<THREADS>(best, Join{});
  Candidate* candidates = args.candidates + row * shares;
  if (threadIdx.x == 0) candidates[share] = best;

  if (!last_block_to_arrive(args.counters + row, shares)) return;
  best = reduce_block<THREADS>(threadIdx.x < shares ? candidates[threadIdx.x] : nothing(), Join{});
  if (threadIdx.x != 0) return;
  const u32 token = best.token < args.width ? best.token : 0;
  args.chosen[row] = token;
  args.step->choices[row] = {token, best.logit - best.peak - logf(best.total)};
}
