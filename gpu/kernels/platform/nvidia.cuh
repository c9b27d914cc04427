// What platform.cuh lists, for NVIDIA. The host defines TIER.
#pragma once
#include "scalars.cuh"

#ifndef KERNEL_ATTRIBUTES
#define KERNEL_ATTRIBUTES
#endif

#define KERNEL(Args, ...)                                                     \
  extern "C" __global__ void KERNEL_ATTRIBUTES __launch_bounds__(__VA_ARGS__) \
      KERNEL_NAME(const __grid_constant__ Args args)

constexpr int WAVE = 32;

DEVICE u32 word_from(u32 word, int source, int width) { return __shfl_sync(~0u, word, source, width); }
DEVICE u32 word_up(u32 word, int distance, int width) { return __shfl_up_sync(~0u, word, distance, width); }
DEVICE u32 word_down(u32 word, int distance, int width) { return __shfl_down_sync(~0u, word, distance, width); }
DEVICE u32 word_xor(u32 word, int mask, int width) { return __shfl_xor_sync(~0u, word, mask, width); }

DEVICE u32 lanes_where(bool condition) { return __ballot_sync(~0u, condition); }
DEVICE void sync_lanes() { __syncwarp(); }
DEVICE bool any_in_block(bool condition) { return __syncthreads_or(condition); }
DEVICE bool last_to_count(u32* counter, u32 count) { return atomicInc(counter, count - 1) == count - 1; }
DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

DEVICE f32 fast_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE f32 fast_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE f32x2 fast_cosine_and_sine(f32 radians) { return {__cosf(radians), __sinf(radians)}; }
DEVICE f32 rounded_product(f32 a, f32 b) { return __fmul_rn(a, b); }

// With no branch, the compiler keeps many accesses in one stretch of code.
DEVICE f32x2 load_if(bool wanted, const f32x2* from, f32x2 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.f32 {%0, %1}, [%2];}"
               : "+f"(value.x), "+f"(value.y)
               : "l"(from), "r"(int(wanted)));
  return value;
}

DEVICE void store_if(bool wanted, f32x2* to, f32x2 value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.L1::no_allocate.v2.f32 [%2], {%0, %1};}" ::"f"(value.x),
      "f"(value.y), "l"(to), "r"(int(wanted)));
}

DEVICE void store_if(bool wanted, f16* to, f16 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%1], %0;}" ::"h"(value.bits), "l"(to),
               "r"(int(wanted)));
}

constexpr bool STARTS_EARLY = TIER >= 90;

DEVICE void await_previous_launch() {
#if TIER >= 90
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void start_next_launch() {
#if TIER >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
