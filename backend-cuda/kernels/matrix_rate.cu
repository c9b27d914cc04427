// Multiplies random f16 with no traffic to memory, to measure the tensor cores' ceiling. Constants: THREADS, ROUNDS,
// COLUMNS. In each round, each warp adds 16 rows by 64 terms by COLUMNS.
#include "wgmma.cuh"

// Values of either sign near 1. Zeros would draw less power, and run at a clock that real work never sees.
DEVICE u32 random_pair(u32 index) {
  const u32 hash = (index + 1) * 0x9e3779b9;
  return ((hash ^ hash >> 15) * 0x85ebca6b & 0x87ff87ff) | 0x38003800;
}

KERNEL(CopyArgs, THREADS, 1) {
  [[maybe_unused]] __shared__ __align__(1024) u32 slab[COLUMNS * SLAB_ROW_BYTES / 4];
  for (int i = threadIdx.x; i < sizeof(slab) / 4; i += THREADS) slab[i] = random_pair(i);
  fence_for_async_units();
  __syncthreads();
  FragmentA a[4];
  for (int i = 0; i < 16; i++) a[i / 4].blocks[i % 4] = random_pair(threadIdx.x * 16 + i);
  for (FragmentA& fragment : a) pin(fragment);
  f32 sums[COLUMNS / 2] = {};
  pin(sums);
#pragma unroll 1
  for (int round = 0; round < ROUNDS; round++) {
    begin_products();
#pragma unroll
    for (int step = 0; step < 4; step++) {
#if HAS_WGMMA
      wgmma<COLUMNS>(sums, a[step], describe_slabs(shared_address(slab)) + step * 2);
#else
#pragma unroll
      for (int i = 0; i < COLUMNS / 8; i++)
        mma(sums + i * 4, a[step], a[i % 4].blocks[i / 4 % 4], a[i / 4 % 4].blocks[(i + i / 16) % 4]);
#endif
    }
    end_product_group();
    await_products<1>();
  }
  await_products<0>();
  pin(sums);
  f32 total = 0;
  for (const f32 sum : sums) total += sum;
  if (total == 1e30f) *args.to = 0;
}
