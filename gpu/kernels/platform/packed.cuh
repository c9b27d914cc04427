// Arithmetic on pairs of f16 and on the bytes of words, for which GPUs have instructions.
#pragma once
#include "cast.cuh"

#ifdef __AMDGCN__
using NativePair = _Float16 __attribute__((ext_vector_type(2)));
DEVICE NativePair native(f16x2 pair) { return __builtin_bit_cast(NativePair, pair.bits); }
DEVICE f16x2 from_native(NativePair pair) { return {__builtin_bit_cast(u32, pair)}; }

// AMD's instruction names each byte to pick with a byte, not a nibble.
DEVICE u32 nibbles_as_bytes(u32 nibbles) {
  const u32 halves = (nibbles & 0xff) | (nibbles & 0xff00) << 8;
  return (halves | halves << 4) & 0x0f0f0f0f;
}
#endif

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
#elif defined(__AMDGCN__)
DEVICE f16x2 both_first(f16x2 pair) { return from_native(native(pair).xx); }
DEVICE f16x2 both_second(f16x2 pair) { return from_native(native(pair).yy); }
#else
DEVICE f16x2 both_first(f16x2 pair) { return {(pair.bits & 0xffff) * 0x10001}; }
DEVICE f16x2 both_second(f16x2 pair) { return {(pair.bits >> 16) * 0x10001}; }
#endif

// The product is not rounded before the sum.
DEVICE f16x2 multiply_add(f16x2 a, f16x2 b, f16x2 c) {
#ifdef __CUDA_ARCH__
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c.bits) : "r"(a.bits), "r"(b.bits));
  return c;
#elif defined(__AMDGCN__)
  // One expression, which the compiler contracts. A builtin for this is newer than ROCm 5.
  return from_native(native(a) * native(b) + native(c));
#else
  const f32x2 x = ggml_cuda_cast<f32x2>(a), y = ggml_cuda_cast<f32x2>(b), z = ggml_cuda_cast<f32x2>(c);
  return ggml_cuda_cast<f16x2>(f32x2{x.x * y.x + z.x, x.y * y.y + z.y});
#endif
}

DEVICE f16x2 operator*(f16x2 a, f16x2 b) {
#ifdef __CUDA_ARCH__
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
  return a;
#elif defined(__AMDGCN__)
  return from_native(native(a) * native(b));
#else
  return multiply_add(a, b, {0x80008000});
#endif
}

DEVICE f16x2 operator+(f16x2 a, f16x2 b) {
#ifdef __CUDA_ARCH__
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
  return a;
#elif defined(__AMDGCN__)
  return from_native(native(a) + native(b));
#else
  return multiply_add(b, {0x3c003c00}, a);
#endif
}

DEVICE f16x2 operator-(f16x2 a, f16x2 b) {
#ifdef __CUDA_ARCH__
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
  return a;
#elif defined(__AMDGCN__)
  return from_native(native(a) - native(b));
#else
  return multiply_add(b, {0xbc00bc00}, a);
#endif
}

// Whether `dot_add` of f16 is one instruction. Where it is not, convert a pair once and use it many times as f32.
#if defined(__AMDGCN__) && AMD_HAS_DOT
constexpr bool HAS_PACKED_DOT = true;
#else
constexpr bool HAS_PACKED_DOT = false;
#endif

// sum + a.x * b.x + a.y * b.y, in f32.
DEVICE f32 dot_add(f32x2 a, f32x2 b, f32 sum) { return a.y * b.y + (a.x * b.x + sum); }
DEVICE f32 dot_add(bf16x2 a, bf16x2 b, f32 sum) {
  return dot_add(ggml_cuda_cast<f32x2>(a), ggml_cuda_cast<f32x2>(b), sum);
}

// gfx90a reads subnormals as zero here, and in its matrix instructions.
DEVICE f32 dot_add(f16x2 a, f16x2 b, f32 sum) {
#if defined(__AMDGCN__) && AMD_HAS_DOT
  return __builtin_amdgcn_fdot2(native(a), native(b), sum, false);
#else
  return dot_add(ggml_cuda_cast<f32x2>(a), ggml_cuda_cast<f32x2>(b), sum);
#endif
}

// Four of the eight bytes of `low` and `high`, each named by a nibble of `selector` that is below 8.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
#elif defined(__AMDGCN__)
  return __builtin_amdgcn_perm(high, low, nibbles_as_bytes(selector) & 0x07070707);
#else
  u32 picked = 0;
  for (int i = 0; i < 4; i++) picked |= u32((u64(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return picked;
#endif
}

// The same for bytes that are all below 128, where a nibble of 8 or more gives zero.
DEVICE u32 pick_bytes_or_zero(u32 low, u32 high, u32 selector) {
#ifdef __CUDA_ARCH__
  // The instruction gives such a byte's sign.
  return pick_bytes(low, high, selector);
#elif defined(__AMDGCN__)
  // From 8 to 11 the instruction gives the sign of some byte.
  const u32 bytes = nibbles_as_bytes(selector);
  return __builtin_amdgcn_perm(high, low, bytes & ~(bytes >> 1 & 0x04040404));
#else
  u32 picked = pick_bytes(low, high, selector);
  for (int i = 0; i < 4; i++) picked &= selector >> 4 * i & 8 ? ~(0xffu << 8 * i) : ~0u;
  return picked;
#endif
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
#elif defined(__AMDGCN__)
  return __builtin_amdgcn_alignbit(high, low, distance);
#else
  return u32((u64(high) << 32 | low) >> distance);
#endif
}
