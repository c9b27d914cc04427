// Chooses among the tokens that a shaped row keeps, and reports its likeliest. Constants: those of choose.cuh.
#include "choose.cuh"

KERNEL(ChooseArgs, THREADS) {
  await_previous_launch();
  const int row = blockIdx.x, shares = gridDim.y;
  const Rules& rules = args.rules[row];
  if (!rules.is_shaped) return;
  const OutputInfo info = args.step->outputs[row];
  const Tally& tally = args.tallies[row];
  const f32 peak = tally.peak;
  const u32 deepest = tally.deepest;

  Scored best = no_token();
  for_each_logit(row_of(args.adjusted, args.width, row), args.width, [&](u32 token, f32 logit) {
    if (logit == peak || (info.temperature > 0 && depth_of(logit, peak, info.temperature) <= deepest)) {
      best = Better{}(best, {score_of(logit, token, info), token});
    }
  });
  best = reduce_groups(best, Better{});
  Candidate* candidates = args.candidates + row * shares;
  if (threadIdx.x == 0) candidates[blockIdx.y].best = best;

  if (!last_block_to_arrive(args.counters + row, shares)) return;
  best = reduce_groups(threadIdx.x < shares ? candidates[threadIdx.x].best : no_token(), Better{});
  const auto report = [&](u32 token) {
    token = token < args.width ? token : 0;
    const f32 logit = row_of(args.logits, args.width, row)[token];
    return Choice{token, logit - tally.unshaped.peak - logf(tally.unshaped.total)};
  };
  if (threadIdx.x < rules.likeliest_count) rules.likeliest[threadIdx.x] = report(tally.likeliest[threadIdx.x].token);
  if (threadIdx.x != 0) return;
  const Choice choice = report(best.token);
  args.chosen[row] = choice.token;
  args.step->choices[row] = choice;
}
