// One warp's matrix instructions. Lane 4g + t holds, of each 8 by 8 block of a fragment, columns 2t and 2t + 1 of row
// g.
#pragma once
#include "operand.cuh"
#include "pipeline.cuh"

// 16 by 16: the blocks are upper left, lower left, upper right, lower right.
struct FragmentA {
  u32 blocks[4];
};

// The same word, of which the compiler knows nothing. It would keep all that it can work out ahead in registers.
DEVICE u32 opaque(u32 word) {
  asm volatile("" : "+r"(word));
  return word;
}

// Four blocks from shared memory. Lane 8i + r gives the address of row r of block i.
DEVICE FragmentA load_blocks(u32 address) {
  FragmentA a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a.blocks[0]), "=r"(a.blocks[1]), "=r"(a.blocks[2]), "=r"(a.blocks[3])
               : "r"(address)
               : "memory");
  return a;
}

DEVICE FragmentA load_transposed_blocks(u32 address) {
  FragmentA a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a.blocks[0]), "=r"(a.blocks[1]), "=r"(a.blocks[2]), "=r"(a.blocks[3])
               : "r"(address)
               : "memory");
  return a;
}

DEVICE u32 transposed(u32 block) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
  return block;
}

// sums (16 by 8) += a * b, where b is two blocks whose rows are the columns of the result.
template <class Pair = f16x2>
DEVICE void mma(f32* sums, const FragmentA& a, u32 b0, u32 b1) {
#define MMA_SUMS "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
#if TIER >= 80
#define MMA(TYPE)                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"   \
      "{%0, %1, %2, %3};"                                    \
      : MMA_SUMS                                             \
      : "r"(a.blocks[0]), "r"(a.blocks[1]), "r"(a.blocks[2]), "r"(a.blocks[3]), "r"(b0), "r"(b1))
  if constexpr (SAME_TYPE<Pair, f16x2>) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
#else
  static_assert(SAME_TYPE<Pair, f16x2>);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : MMA_SUMS
        : "r"(a.blocks[2 * half]), "r"(a.blocks[2 * half + 1]), "r"(half ? b1 : b0));
  }
#endif
}

// An octet of a tile is operand A of two instructions, whose B is four neighbouring chunks of an operand.
template <class Weights>
DEVICE void decode_fragments(const Weights& weights, int span, int octet, FragmentA (&a)[2]) {
  f16x2 upper[4], lower[4];
  weights.decode(span, octet, upper, lower);
#pragma unroll
  for (int i = 0; i < 2; i++)
    a[i] = {upper[2 * i].bits, lower[2 * i].bits, upper[2 * i + 1].bits, lower[2 * i + 1].bits};
}
