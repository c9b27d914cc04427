// Hopper's asynchronous matrix instructions, in which four warps multiply 64 rows in registers by slabs in shared
// memory. A warp's share has the layout of mma.cuh. Without them the fences are empty, so kernels keep one shape.
#pragma once
#include "mma.cuh"

DEVICE void begin_products() {
#if HAS_WGMMA
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
}

DEVICE void end_product_group() {
#if HAS_WGMMA
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#endif
}

// Waits for all groups but the newest NEWER.
template <int NEWER>
DEVICE void await_products() {
#if HAS_WGMMA
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(NEWER) : "memory");
#endif
}

// Stops the compiler from moving a use of these registers across this point.
template <int COUNT>
DEVICE void pin(f32 (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(values[i])::"memory");
}

DEVICE void pin(FragmentA& a) {
#pragma unroll
  for (u32& block : a.blocks) asm volatile("" : "+r"(block)::"memory");
}

// The same fragment, as the result of arithmetic. Given words that come straight from a load, ptxas either serializes
// the products, or loads the next words into registers that they are still reading.
DEVICE void recompute(FragmentA& a) {
#pragma unroll
  for (u32& block : a.blocks) block = (f16x2{block} * constant_pair<1>()).bits;
}

// Keeps the work behind a value that is never negative ahead of the next `await_products`. The assembler sees no `pin`,
// and would wait first and work afterwards, but it moves nothing across a branch that needs the value.
DEVICE void complete(f32 never_negative) {
  if (never_negative < 0) __nanosleep(0);
}

// The warpgroup that copies keeps KEPT registers a thread, and hands the rest to the WARPS warps that multiply.
template <int KEPT = 32>
DEVICE void give_registers() {
#if HAS_WGMMA
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(KEPT));
#endif
}

template <int WARPS, int BLOCKS_PER_SM = 1, int KEPT = 32>
DEVICE void take_registers() {
#if HAS_WGMMA
  constexpr int AT_LAUNCH = 2048 / BLOCKS_PER_SM / (WARPS + 4) / 8 * 8;
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((AT_LAUNCH * (WARPS + 4) - 4 * KEPT) / WARPS / 8 * 8));
#endif
}

#if HAS_WGMMA

// Describes slabs in shared memory. Only a TRANSPOSED operand spans several, and needs the distance between them.
DEVICE u64 describe_slabs(u32 address, u64 slab_bytes = 16) {
  constexpr u64 EIGHT_ROWS = 8 * SLAB_ROW_BYTES / 16, SWIZZLE_128 = 1;
  return address / 16 % (1 << 14) | slab_bytes / 16 << 16 | EIGHT_ROWS << 32 | SWIZZLE_128 << 62;
}

// clang-format off
#define PLACES_16 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define PLACES_32 PLACES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PLACES_64 PLACES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PLACES_96 PLACES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define PLACES_128 PLACES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(AT) "+f"(sums[AT]), "+f"(sums[AT + 1]), "+f"(sums[AT + 2]), "+f"(sums[AT + 3])
#define SUMS_16(AT) SUMS_4(AT), SUMS_4(AT + 4), SUMS_4(AT + 8), SUMS_4(AT + 12)
#define SUMS_32(AT) SUMS_16(AT), SUMS_16(AT + 16)
#define SUMS_64(AT) SUMS_32(AT), SUMS_32(AT + 32)
#define SUMS_96(AT) SUMS_64(AT), SUMS_32(AT + 64)
#define SUMS_128(AT) SUMS_64(AT), SUMS_64(AT + 64)
#define WGMMA_OF(TYPE, N, COUNT, INPUTS)                                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" PLACES_##COUNT "}, " INPUTS \
               : SUMS_##COUNT(0)                                                                                \
               : "r"(a.blocks[0]), "r"(a.blocks[1]), "r"(a.blocks[2]), "r"(a.blocks[3]), "l"(b), "n"(int(ADD)), \
                 "n"(int(TRANSPOSED)) : "memory")
#define WGMMA(N, COUNT, INPUTS)                                              \
  if constexpr (COLUMNS == N) {                                              \
    if constexpr (SAME_TYPE<Pair, f16x2>) WGMMA_OF("f16", N, COUNT, INPUTS); \
    else WGMMA_OF("bf16", N, COUNT, INPUTS);                                 \
  }

// sums (+)= a * b. The rows of b's slab are the result's columns, or if TRANSPOSED the 16 terms of each sum.
template <int COLUMNS, class Pair = f16x2, bool TRANSPOSED = false, bool ADD = true>
DEVICE void wgmma(f32 (&sums)[COLUMNS / 2], const FragmentA& a, u64 b) {
  WGMMA(32, 16, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22;")
  WGMMA(64, 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;")
  WGMMA(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;")
  WGMMA(192, 96, "{%96, %97, %98, %99}, %100, %101, 1, 1, %102;")
  WGMMA(256, 128, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134;")
}

// The same for 64 columns, where `a` too describes a slab, whose rows are the result's.
template <int COLUMNS, class Pair = f16x2, bool TRANSPOSED = false, bool ADD = true>
DEVICE void wgmma(f32 (&sums)[COLUMNS / 2], u64 a, u64 b) {
  static_assert(COLUMNS == 64 && !TRANSPOSED);
#define WGMMA_OF_SLABS(TYPE)                                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE " {" PLACES_32 "}, "       \
               "%32, %33, %34, 1, 1, 0, 0;" : SUMS_32(0) : "l"(a), "l"(b), "n"(int(ADD)) : "memory")
  if constexpr (SAME_TYPE<Pair, f16x2>) WGMMA_OF_SLABS("f16");
  else WGMMA_OF_SLABS("bf16");
}
// clang-format on

#endif
