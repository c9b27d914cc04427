// Chooses a token from each row of logits, as `Sampling` defines. Constants: those of choose.cuh.
//
// Of a row that is shaped it finds only the softmax's denominator.
#include "choose.cuh"

DEVICE Candidate nothing() { return {no_token(), 0, -3e38f, 0}; }

struct Join {
  DEVICE Candidate operator()(const Candidate& a, const Candidate& b) const {
    Candidate joined = beats(b.best, a.best) ? b : a;
    joined.peak = fmaxf(a.peak, b.peak);
    joined.total =
        a.total * fast_exp2((a.peak - joined.peak) * LOG2_E) + b.total * fast_exp2((b.peak - joined.peak) * LOG2_E);
    return joined;
  }
};

KERNEL(ChooseArgs, THREADS) {
  await_previous_launch();
  const int row = blockIdx.x, share = blockIdx.y, shares = gridDim.y;
  const bool is_shaped = args.rules && args.rules[row].is_shaped;
  OutputInfo info = args.step->outputs[row];
  if (is_shaped) info.temperature = 0;
  const f32* logits = row_of(args.logits, args.width, row);

  Candidate joined = nothing();
#pragma unroll 4
  for (u32 token = share * THREADS + threadIdx.x; token < args.width; token += shares * THREADS) {
    const f32 logit = logits[token];
    // logit - logit is NaN for a logit that is not finite, which spoils the total.
    joined = Join{}(joined, {{score_of(logit, token, info), token}, logit, logit, 1 + (logit - logit)});
  }
  joined = reduce_block<THREADS>(joined, Join{});
  Candidate* candidates = args.candidates + row * shares;
  if (threadIdx.x == 0) candidates[share] = joined;

  if (!last_block_to_arrive(args.counters + row, shares)) return;
  joined = reduce_block<THREADS>(threadIdx.x < shares ? candidates[threadIdx.x] : nothing(), Join{});
  if (threadIdx.x != 0) return;
  if (is_shaped) {
    args.tallies[row].unshaped = joined;
    return;
  }
  const u32 token = joined.best.token < args.width ? joined.best.token : 0;
  args.chosen[row] = token;
  args.step->choices[row] = {token, joined.logit - joined.peak - logf(joined.total)};
}
