// The scalar types of every kernel. No vendor header is included: their 16-bit floats differ among toolkits.
#pragma once

// clang has CUDA's keywords only where a vendor's header defines them.
#if defined(__HIP__) && !defined(__device__)
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define HOST_DEVICE __host__ __device__ inline __attribute__((always_inline))
#define DEVICE __device__ inline __attribute__((always_inline))
#else
#define HOST_DEVICE inline
#define DEVICE inline
#endif

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

// In a 16-bit pair the first value is the low half.
struct f16x2 {
  u32 bits;
};
struct bf16x2 {
  u32 bits;
};
struct alignas(8) f32x2 {
  f32 x, y;
};

// Values that move in one load or store.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT) Packed {
  T at[COUNT];
};

template <class A, class B>
constexpr bool SAME_TYPE = false;
template <class A>
constexpr bool SAME_TYPE<A, A> = true;

template <class To, class From>
HOST_DEVICE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both{value};
  return both.to;
}

template <class T>
HOST_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

HOST_DEVICE constexpr int divide_up(int value, int divisor) { return u32(value + divisor - 1) / u32(divisor); }
HOST_DEVICE constexpr int round_up(int value, int multiple) { return divide_up(value, multiple) * multiple; }

// A magnitude as an integer that orders as the value does, with NaN above infinity.
HOST_DEVICE u32 magnitude_bits(f32 value) { return bit_cast<u32>(value) & 0x7fffffff; }
HOST_DEVICE f32 magnitude(f32 value) { return bit_cast<f32>(magnitude_bits(value)); }
HOST_DEVICE f32 infinity() { return bit_cast<f32>(0x7f800000u); }

// The power of two that takes a magnitude into [2^14, 2^15), just under the top of f16. At most 2^100.
HOST_DEVICE f32 gain_to_fit_f16(u32 peak_bits) { return bit_cast<f32>((268 - larger(peak_bits >> 23, 41u)) << 23); }

// The exact reciprocal of such a power of two.
HOST_DEVICE f32 inverse_gain(f32 gain) { return bit_cast<f32>(0x7f000000u - bit_cast<u32>(gain)); }
