// Cuts each expert's rows into groups, and writes each row into the operands of its groups. A block takes one row.
// Constants: THREADS, HELD, and those of routing.cuh.
#include "prepare.cuh"
#include "routing.cuh"

struct Extent {
  int rows, groups;
};

// Where each expert's rows and groups start, and last where they all end. 32 threads call this.
DEVICE void lay_out(const ExpertsArgs& args, int lane, int* counts, Extent* starts) {
  constexpr int EACH = divide_up(SCORES + 1, 32);
  Extent own[EACH], total{}, start{};
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int expert = lane * EACH + i, count = expert < SCORES ? args.counts[expert] : 0;
    if (expert < SCORES) counts[expert] = count;
    own[i] = total;
    total = {total.rows + round_up(count, 2), total.groups + int(u32(count + args.group_rows - 1) / args.group_rows)};
  }
#pragma unroll
  for (int mask = 1; mask < 32; mask *= 2) {
    const Extent other{shuffle_xor(total.rows, mask), shuffle_xor(total.groups, mask)};
    if (lane & mask) start = {start.rows + other.rows, start.groups + other.groups};
    total = {total.rows + other.rows, total.groups + other.groups};
  }
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    if (lane * EACH + i <= SCORES) starts[lane * EACH + i] = {start.rows + own[i].rows, start.groups + own[i].groups};
  }
}

KERNEL(ExpertsArgs, THREADS) {
  __shared__ RowSums sums[THREADS / 32 * HELD];
  __shared__ int counts[SCORES];
  __shared__ Extent starts[SCORES + 1];
  __shared__ Pick picks[SLOTS];
  const Activations& x = args.x;
  const int row = blockIdx.x, thread = threadIdx.x, most = args.group_rows;
  RowPreparer<THREADS / 32, HELD> preparer(args.how, x.width, thread);
  await_previous_launch();
  if (thread < SLOTS) picks[thread] = args.picks[row * SLOTS + thread];
  preparer.measure(row_of(x.values, x.width, row), sums);
  if (thread < 32) lay_out(args, thread, counts, starts);
  __syncthreads();

  if (row == 0 && thread == 0) *args.group_count = starts[SCORES].groups;
  const RowSums total = preparer.total(sums);
  for (int slot = 0; slot < SLOTS; slot++) {
    const int expert = picks[slot].expert, index = u32(picks[slot].place) / most,
              within = picks[slot].place - index * most;
    const Group group{expert, starts[expert].rows + index * most, smaller(most, counts[expert] - index * most)};
    preparer.write(total, x.operand + u64(group.first_row) * round_up(x.width, SPAN_COLUMNS) * sizeof(f16), group.rows,
                   within);
    if (thread != slot) continue;
    x.scales[group.first_row + within] = preparer.scale(total);
    args.picks[row * SLOTS + slot].place = group.first_row + within;
    if (within == 0) args.groups[starts[expert].groups + index] = group;
  }
}
