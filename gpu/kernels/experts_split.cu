// Makes the operand from which a matmul scores many rows as exactly as f32 would. Each row becomes two: itself as f16,
// and what that rounding lost. The router is split likewise. A block takes one row. Constants: THREADS, HELD.
#include "prepare.cuh"

KERNEL(PrepareArgs, THREADS) {
  __shared__ RowSums sums[THREADS / 32 * HELD];
  const Activations& x = args.x;
  RowPreparer<THREADS / 32, HELD> preparer(args.how, x.width, threadIdx.x);
  await_previous_launch();
  preparer.measure(row_of(x.values, x.width, blockIdx.x), sums);
  __syncthreads();
  const RowSums total = preparer.total(sums);
  preparer.write(total, x.operand, x.rows, 2 * blockIdx.x);
  preparer.keep_rounding_errors(total);
  preparer.write(total, x.operand, x.rows, 2 * blockIdx.x + 1);
  if (threadIdx.x < 2) x.scales[2 * blockIdx.x + threadIdx.x] = preparer.scale(total);
}
