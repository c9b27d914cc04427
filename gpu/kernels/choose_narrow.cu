// One pass of the search for the greatest depth that top-k and top-p keep. Constants: those of choose.cuh.
//
// The first pass counts tokens by the first digit of their depth. A limit that falls among the tokens of one bin takes
// another pass, which splits that bin by the second digit. A row that needs no more passes leaves at once.
#include "choose.cuh"

constexpr int OWN_BINS = BINS / THREADS;

// The first bin at which a running sum reaches its target, and what was lacking before it. BINS if there is none.
struct Crossing {
  u32 bin;
  f32 lacking;
};

struct Earlier {
  DEVICE Crossing operator()(Crossing a, Crossing b) const { return b.bin < a.bin ? b : a; }
};

// `target` is told the sum of all the weights.
template <class Weight, class Target>
DEVICE Crossing find_crossing(Weight weight_of, Target target) {
  __shared__ f32 of_groups[THREADS / 32];
  f32 weights[OWN_BINS], through = 0;
#pragma unroll
  for (int i = 0; i < OWN_BINS; i++) through += weights[i] = weight_of(threadIdx.x * OWN_BINS + i);
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const f32 earlier = shuffle_up(through, distance);
    if (lane >= distance) through += earlier;
  }
  if (lane == 31) of_groups[threadIdx.x / 32] = through;
  const f32 earlier = shuffle_up(through, 1);
  f32 before = lane ? earlier : 0, total = 0;
  __syncthreads();
#pragma unroll
  for (int group = 0; group < THREADS / 32; group++) {
    if (group == threadIdx.x / 32) before += total;
    total += of_groups[group];
  }
  Crossing found{BINS, 0};
  f32 lacking = target(total) - before;
#pragma unroll
  for (int i = 0; i < OWN_BINS; i++) {
    if (found.bin == BINS && weights[i] > 0 && weights[i] >= lacking) found = {threadIdx.x * OWN_BINS + i, lacking};
    lacking -= weights[i];
  }
  return reduce_groups(found, Earlier{});
}

DEVICE f32 probability_at(f32 depth) { return fast_exp2(depth * (-LOG2_E / DEPTHS_A_NAT)); }

// The last block's part. All of its threads hold the same values.
struct Search {
  const Rules& rules;
  Histogram& histogram;
  u32 deepest;
  Crossing crossing;

  DEVICE void keep_through(u32 bin, u32 digit = BINS - 1) { deepest = smaller(deepest, bin * BINS + digit); }

  DEVICE Stage seek_top_k() {
    if (rules.top_k == 0) return seek_top_p(BINS);
    crossing = find_crossing([&](u32 bin) { return f32(histogram.counts[bin]); }, [&](f32) { return rules.top_k; });
    if (crossing.bin < BINS && histogram.counts[crossing.bin] > crossing.lacking) return SPLIT_FOR_TOP_K;
    keep_through(crossing.bin);
    return seek_top_p(crossing.bin);
  }

  DEVICE Stage split_for_top_k() {
    const auto count_of = [&](u32 digit) { return f32(histogram.split[digit]); };
    const u32 last = find_crossing(count_of, [&](f32) { return crossing.lacking; }).bin;
    keep_through(crossing.bin, last);
    // Top-p is to see only what is kept of the bin.
    for (u32 digit = threadIdx.x; digit < BINS; digit += THREADS) {
      if (const u32 count = histogram.split[digit]; count > 0 && digit > last) {
        atomicAdd(&histogram.counts[crossing.bin], -count);
        atomicAdd(&histogram.digit_sums[crossing.bin], -count * digit);
      }
      histogram.split[digit] = 0;
    }
    fence_device();
    __syncthreads();
    fence_device();
    return seek_top_p(crossing.bin);
  }

  DEVICE Stage seek_top_p(u32 last_bin) {
    if (rules.top_p >= 1) return NARROWED;
    // A bin is so narrow that its tokens weigh as if all lay at their mean depth, to 3 parts in 100,000.
    const auto probability_of = [&](u32 bin) {
      const f32 count = histogram.counts[bin], digits = histogram.digit_sums[bin];
      return count > 0 && bin <= last_bin ? count * probability_at(bin * BINS + digits / count) : 0.0f;
    };
    crossing = find_crossing(probability_of, [&](f32 total) { return total * rules.top_p; });
    if (crossing.bin < BINS && histogram.counts[crossing.bin] > 1) return SPLIT_FOR_TOP_P;
    keep_through(crossing.bin);
    return NARROWED;
  }

  DEVICE Stage split_for_top_p() {
    const auto probability_of = [&](u32 digit) {
      return histogram.split[digit] * probability_at(crossing.bin * BINS + digit);
    };
    const u32 last = find_crossing(probability_of, [&](f32) { return crossing.lacking; }).bin;
    keep_through(crossing.bin, smaller<u32>(last, BINS - 1));
    return NARROWED;
  }
};

KERNEL(ChooseArgs, THREADS) {
  __shared__ u32 counts[BINS], digit_sums[BINS];
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) counts[bin] = digit_sums[bin] = 0;
  __syncthreads();
  await_previous_launch();
  const int row = blockIdx.x;
  Tally& tally = args.tallies[row];
  if (!args.rules[row].is_shaped || tally.stage == NARROWED) return;
  const i32 stage = tally.stage;
  const f32 peak = tally.peak, temperature = args.step->outputs[row].temperature;
  Search search{args.rules[row], args.histograms[row], tally.deepest, {tally.split_bin, tally.lacking}};

  for_each_logit(row_of(args.adjusted, args.width, row), args.width, [&](u32, f32 logit) {
    const u32 depth = depth_of(logit, peak, temperature), bin = depth / BINS, digit = depth % BINS;
    if (stage == FIRST_DIGITS && bin < BINS) {
      atomicAdd(&counts[bin], 1);
      atomicAdd(&digit_sums[bin], digit);
    } else if (stage != FIRST_DIGITS && bin == search.crossing.bin) {
      atomicAdd(&counts[digit], 1);
    }
  });
  __syncthreads();
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
    if (counts[bin])
      atomicAdd((stage == FIRST_DIGITS ? search.histogram.counts : search.histogram.split) + bin, counts[bin]);
    if (digit_sums[bin]) atomicAdd(search.histogram.digit_sums + bin, digit_sums[bin]);
  }

  if (!last_block_to_arrive(args.counters + row, gridDim.y)) return;
  const Stage next = stage == FIRST_DIGITS      ? search.seek_top_k()
                     : stage == SPLIT_FOR_TOP_K ? search.split_for_top_k()
                                                : search.split_for_top_p();
  if (threadIdx.x != 0) return;
  tally.stage = next;
  tally.deepest = search.deepest;
  tally.split_bin = search.crossing.bin;
  tally.lacking = search.crossing.lacking;
}
