// Multiplies f16 with no traffic to memory, to measure the ceiling of the matrix unit, or else of packed dot products.
// Constants: THREADS, ROUNDS, CHAINS. In each round a wave issues one instruction for each of CHAINS separate sums.
#include "args.cuh"
#include "platform.cuh"

template <class T, int COUNT>
using Vector = T __attribute__((ext_vector_type(COUNT)));

using Operand = Vector<_Float16, AMD_MATRIX == 11 ? 16 : AMD_MATRIX == 12 ? 8 : AMD_MATRIX == 9 ? 4 : 2>;
using Sums = Vector<f32, AMD_MATRIX == 0 ? 1 : 256 / WAVE>;

DEVICE Sums add_product(Operand a, Operand b, Sums sums) {
#if AMD_MATRIX == 9
  return __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, sums, 0, 0, 0);
#elif AMD_MATRIX == 11
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, sums);
#elif AMD_MATRIX == 12
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, sums);
#else
  return dot_add(from_native(a), from_native(b), sums[0]);
#endif
}

KERNEL(CopyArgs, THREADS) {
  // Values of either sign near 1. Zeros would draw less power, and run at a clock that real work never sees.
  Operand operand;
  for (int i = 0; i < sizeof(Operand) / 2; i++) {
    operand[i] = bit_cast<_Float16>(u16((threadIdx.x % 16 * 16 + i + 1) * 0x9e3779b9 >> 16 & 0x87ff | 0x3800));
  }
  Sums sums[CHAINS];
  for (int chain = 0; chain < CHAINS; chain++) sums[chain] = chain;
#pragma unroll 1
  for (int round = 0; round < ROUNDS; round++) {
#pragma unroll
    for (Sums& sum : sums) sum = add_product(operand, operand, sum);
  }
  f32 total = 0;
  for (const Sums& sum : sums) total += sum[0];
  if (total == 1e30f) *args.to = 0;
}
