// The primitives that differ among platforms. The arithmetic also compiles on the host, where decoders are tested.
#pragma once
#include "cast.cuh"

// The first or second value of a pair, in both halves.
#ifdef __CUDA_ARCH__
DEVICE f16x2 both_first(f16x2 pair) {
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a};}" : "+r"(pair.bits));
  return pair;
}
DEVICE f16x2 both_second(f16x2 pair) {
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b};}" : "+r"(pair.bits));
  return pair;
}
#else
DEVICE f16x2 both_first(f16x2 pair) { return {(pair.bits & 0xffff) * 0x10001}; }
DEVICE f16x2 both_second(f16x2 pair) { return {(pair.bits >> 16) * 0x10001}; }
#endif

DEVICE f16x2 multiply_add(f16x2 a, f16x2 b, f16x2 c) {
#ifdef __CUDA_ARCH__
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c.bits) : "r"(a.bits), "r"(b.bits));
  return c;
#else
  const f32x2 x = ggml_cuda_cast<f32x2>(a), y = ggml_cuda_cast<f32x2>(b), z = ggml_cuda_cast<f32x2>(c);
  return ggml_cuda_cast<f16x2>(f32x2{x.x * y.x + z.x, x.y * y.y + z.y});
#endif
}

DEVICE f16x2 operator*(f16x2 a, f16x2 b) {
#ifdef __CUDA_ARCH__
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
  return a;
#else
  return multiply_add(a, b, {0x80008000});
#endif
}

DEVICE f16x2 operator-(f16x2 a, f16x2 b) {
#ifdef __CUDA_ARCH__
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
  return a;
#else
  return multiply_add(b, {0xbc00bc00}, a);
#endif
}

// Four of the eight bytes of `low` and `high`, each named by a nibble of `selector` that is below 8.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
#else
  u32 picked = 0;
  for (int i = 0; i < 4; i++) picked |= u32((u64(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return picked;
#endif
}

// The same for bytes that are all below 128, where a nibble of 8 or more gives zero.
DEVICE u32 pick_bytes_or_zero(u32 low, u32 high, u32 selector) {
  u32 picked = pick_bytes(low, high, selector);
#ifndef __CUDA_ARCH__  // NVIDIA's instruction gives such a byte's sign.
  for (int i = 0; i < 4; i++) picked &= selector >> 4 * i & 8 ? ~(0xffu << 8 * i) : ~0u;
#endif
  return picked;
}

// A constant for the first operand of many `pick_bytes`. NVIDIA's assembler would make a plain one anew before each.
DEVICE u32 in_register(u32 constant) {
#ifdef __CUDA_ARCH__
  u32 lower_lanes;
  asm("mov.u32 %0, %%lanemask_lt;" : "=r"(lower_lanes));
  constant += lower_lanes >> 31;
#endif
  return constant;
}

// The word that starts `distance` bits into `low` and goes on into `high`. The distance is below 32.
DEVICE u32 funnel_shift(u32 low, u32 high, int distance) {
#ifdef __CUDA_ARCH__
  if (distance != 0) asm("shf.r.wrap.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(distance));
  return low;
#else
  return u32((u64(high) << 32 | low) >> distance);
#endif
}

// Marks a variable of which a block's threads have one copy.
#if defined(__CUDACC__) || defined(__HIP__)
#define BLOCK_SHARED __shared__
#else
#define BLOCK_SHARED static
#endif

#ifdef __CUDACC__

#ifndef KERNEL_ATTRIBUTES
#define KERNEL_ATTRIBUTES
#endif

// Opens a kernel that takes one struct of arguments. The host chooses its name.
#define KERNEL(Args, ...)                                                     \
  extern "C" __global__ void KERNEL_ATTRIBUTES __launch_bounds__(__VA_ARGS__) \
      KERNEL_NAME(const __grid_constant__ Args args)

// The value of the thread whose index differs by `mask`, which is below 32.
template <class T>
DEVICE T shuffle_xor(T value, int mask) {
  return bit_cast<T>(__shfl_xor_sync(~0u, bit_cast<u32>(value), mask));
}

DEVICE f32 fast_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE f32 fast_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The cosine and sine of an angle within half a turn of zero.
DEVICE f32x2 fast_cosine_and_sine(f32 radians) { return {__cosf(radians), __sinf(radians)}; }

// A product that the compiler may not merge with a later sum, so that it has the same bits in every kernel.
DEVICE f32 rounded_product(f32 a, f32 b) { return __fmul_rn(a, b); }

// Accesses to device memory that take no branch, so that the compiler keeps many in one stretch of code.
DEVICE f32x2 load_if(bool wanted, const f32x2* from, f32x2 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.f32 {%0, %1}, [%2];}"
               : "+f"(value.x), "+f"(value.y)
               : "l"(from), "r"(int(wanted)));
  return value;
}

DEVICE void store_if(bool wanted, f32x2* to, f32x2 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.f32 [%2], {%0, %1};}" ::"f"(value.x), "f"(value.y),
               "l"(to), "r"(int(wanted)));
}

DEVICE void store_if(bool wanted, f16* to, f16 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%1], %0;}" ::"h"(value.bits), "l"(to),
               "r"(int(wanted)));
}

// Orders this thread's accesses before and after it, as the whole device sees them.
DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

constexpr bool STARTS_EARLY = TIER >= 90;

// A kernel may start while the one before it runs. Until this returns it must write nothing, and read only what was
// final before that one began. The next kernel may start from here on.
DEVICE void await_previous_launch() {
#if TIER >= 90
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

#endif
