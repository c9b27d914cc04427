// Makes a matmul's operand. A block takes one row, and holds it in registers. Constants: THREADS, HELD, SPLITS.
//
// If it SPLITS, each row becomes two: itself as f16, and what that rounding lost. With a router split likewise, a
// matmul then scores rows as exactly as f32 would.
#include "prepare.cuh"

KERNEL(PrepareArgs, THREADS) {
  __shared__ RowSums sums[THREADS / 32 * HELD];
  const Activations& x = args.x;
  RowPreparer<THREADS / 32, HELD> preparer(args.how, x.width, threadIdx.x);
  await_previous_launch();
  preparer.measure(row_of(x.values, x.width, blockIdx.x), sums);
  __syncthreads();
  const u32 row = blockIdx.x * (1 + SPLITS);
  const RowScale scale = preparer.finish(sums, x.operand, x.rows, row);
  if (threadIdx.x == 0) x.scales[row] = scale;
  if (!SPLITS) return;
  const RowSums total = preparer.total(sums);
  preparer.keep_rounding_errors(total);
  preparer.write(total, x.operand, x.rows, row + 1);
  if (threadIdx.x == 0) x.scales[row + 1] = scale;
}
