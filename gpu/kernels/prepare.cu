// Makes a matmul's operand. A block takes one row, and holds it in registers. Constants: THREADS, HELD.
#include "prepare.cuh"

KERNEL(PrepareArgs, THREADS) {
  __shared__ RowSums sums[THREADS / 32 * HELD];
  const Activations& x = args.x;
  RowPreparer<THREADS / 32, HELD> preparer(args.how, x.width, threadIdx.x);
  await_previous_launch();
  preparer.measure(row_of(x.values, x.width, blockIdx.x), sums);
  __syncthreads();
  const RowScale scale = preparer.finish(sums, x.operand, x.rows, blockIdx.x);
  if (threadIdx.x == 0) x.scales[blockIdx.x] = scale;
}
