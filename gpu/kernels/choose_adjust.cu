// Applies a row's mask, biases and penalties, and finds the largest result. Also ranks the logits as they were.
// Constants: those of choose.cuh.
//
// A block takes one tile of the row, and first spreads the entries of the row's lists that fall there over shared
// memory.
#include "choose.cuh"

constexpr i32 UNSEEN = -1;

__shared__ i32 times[TILE_TOKENS];
__shared__ f32 biases[TILE_TOKENS];

DEVICE void spread_lists(const ChooseArgs& args, const Rules& rules, u32 first) {
  for (int i = threadIdx.x; i < TILE_TOKENS; i += THREADS) times[i] = UNSEEN, biases[i] = 0;
  __syncthreads();
#pragma unroll 8
  for (int i = threadIdx.x; i < rules.seen_count; i += THREADS) {
    const Seen seen = rules.seen[i];
    if (seen.token - first < TILE_TOKENS) times[seen.token - first] = seen.times;
  }
  for (int i = threadIdx.x; i < rules.bias_count; i += THREADS) {
    const Scored bias = rules.biases[i];
    if (bias.token - first < TILE_TOKENS) biases[bias.token - first] = bias.score;
  }
  __syncthreads();
  for (int back = threadIdx.x; back < rules.fresh_rows; back += THREADS) {
    const RowInfo& fresh = args.step->rows[args.step->outputs[blockIdx.x].row - back];
    if (const u32 at = (fresh.chosen ? args.chosen[fresh.token] : fresh.token) - first; at < TILE_TOKENS) {
      atomicMax(&times[at], 0);
      atomicAdd(&times[at], 1);
    }
  }
  __syncthreads();
}

// Writes the best `count` of what `each` shows this block's threads, in order.
template <class Each>
DEVICE void rank(Scored* ranked, int count, Each each) {
  Scored previous = no_token();
  for (int place = 0; place < count; place++) {
    Scored best = no_token();
    each([&](Scored other) {
      if (place == 0 || beats(previous, other)) best = Better{}(best, other);
    });
    previous = reduce_groups(best, Better{});
    if (threadIdx.x == 0) ranked[place] = previous;
  }
}

KERNEL(ChooseArgs, THREADS) {
  await_previous_launch();
  const int row = blockIdx.x, tiles = gridDim.y;
  const Rules& rules = args.rules[row];
  if (!rules.is_shaped) return;
  const u32 first = blockIdx.y * TILE_TOKENS;
  spread_lists(args, rules, first);

  const f32* logits = row_of(args.logits, args.width, row);
  f32* adjusted = row_of(args.adjusted, args.width, row);
  f32 peak = -infinity();
  for_each_logit(logits, args.width, [&](u32 token, f32 logit) {
    if (rules.mask && !(rules.mask[token / 32] >> token % 32 & 1)) logit = -infinity();
    logit += biases[token - first];
    const i32 count = times[token - first];
    if (count != UNSEEN) logit = logit < 0 ? logit * rules.repetition : logit / rules.repetition;
    if (count > 0) logit -= rules.presence + rules.frequency * count;
    adjusted[token] = logit;
    peak = fmaxf(peak, logit);
  });
  TileSummary* summaries = args.summaries + row * tiles;
  peak = reduce_groups(peak, Largest{});
  if (threadIdx.x == 0) summaries[blockIdx.y].peak = peak;
  rank(summaries[blockIdx.y].likeliest, rules.likeliest_count,
       [&](auto offer) { for_each_logit(logits, args.width, [&](u32 token, f32 logit) { offer({logit, token}); }); });

  if (!last_block_to_arrive(args.counters + row, tiles)) return;
  Tally& tally = args.tallies[row];
  for (int tile = threadIdx.x; tile < tiles; tile += THREADS) peak = fmaxf(peak, summaries[tile].peak);
  peak = reduce_groups(peak, Largest{});
  rank(tally.likeliest, rules.likeliest_count, [&](auto offer) {
    for (int i = threadIdx.x; i < tiles * rules.likeliest_count; i += THREADS) {
      offer(summaries[i % tiles].likeliest[i / tiles]);
    }
  });
  Histogram& histogram = args.histograms[row];
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
    histogram.counts[bin] = histogram.digit_sums[bin] = histogram.split[bin] = 0;
  }
  if (threadIdx.x != 0) return;
  const bool narrows = args.step->outputs[row].temperature > 0 && (rules.top_k > 0 || rules.top_p < 1);
  tally.peak = peak;
  tally.deepest = u32(fminf(rules.min_p_nats * DEPTHS_A_NAT, DEPTHS - 1));
  tally.stage = narrows ? FIRST_DIGITS : NARROWED;
}
