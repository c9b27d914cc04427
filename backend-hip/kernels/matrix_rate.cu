// Multiplies random f16 with no traffic to memory, to measure the ceiling of the matrix unit. Constants: THREADS,
// ROUNDS, CHAINS, TERMS. In each round, each wave adds TERMS products to each of CHAINS separate blocks of 16 by 16.
#include "args.cuh"
#include "platform/matrix_unit.cuh"

// Values of either sign near 1. Zeros would draw less power, and run at a clock that real work never sees.
DEVICE Octet random_chunk(u32 index) {
  Octet chunk;
#pragma unroll
  for (int i = 0; i < 4; i++) chunk.at[i] = {((index * 4 + i + 1) * 0x9e3779b9 & 0x87ff87ff) | 0x38003800};
  return chunk;
}

KERNEL(CopyArgs, THREADS) {
  const auto chunk = [](int index, int number) { return random_chunk((blockIdx.x * 16 + index) * 4 + number); };
  const auto rows = MatrixUnit::rows(threadIdx.x % WAVE, chunk);
  const auto lines = MatrixUnit::lines(threadIdx.x % WAVE, chunk);
  constexpr int SUMS = MatrixUnit::SUMS, STEPS = TERMS / 8 / MatrixUnit::DEPTH;
  MatrixUnit::Sums sums[CHAINS];
#pragma unroll
  for (int i = 0; i < CHAINS * SUMS; i++) sums[i / SUMS][i % SUMS] = i;
#pragma unroll 1
  for (int step = 0; step < ROUNDS * STEPS; step++) {
#pragma unroll
    for (int chain = 0; chain < CHAINS; chain++) MatrixUnit::multiply(sums[chain], rows, lines);
  }
  f32 total = 0;
#pragma unroll
  for (int i = 0; i < CHAINS * SUMS; i++) total += sums[i / SUMS][i % SUMS];
  if (total == 1e30f) *args.to = 0;
}
