// ggml_cuda_cast<Destination>(value): the one conversion layer among f16, bf16 and f32, and among their pairs.
//
// It rounds to nearest, ties to even, keeps subnormals and overflows to infinity. NaN stays NaN, though a GPU's
// instructions may drop its sign and payload. Between f16 and bf16 it passes through f32, which holds both exactly.
#pragma once
#include "scalars.cuh"

namespace cast_detail {

// Drops `count` low bits, rounding to nearest even. A carry into the exponent gives the right result.
HOST_DEVICE u32 round_off(u32 bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

HOST_DEVICE f32 widen(f32 value) { return value; }

HOST_DEVICE f32 widen(bf16 value) {
  return bit_cast<f32>(u32(value.bits) << 16 | ((value.bits & 0x7fff) > 0x7f80 ? 0x400000 : 0));
}

HOST_DEVICE f32 widen(f16 value) {
#ifdef __CUDA_ARCH__
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#elif defined(__AMDGCN__)
  return bit_cast<_Float16>(value);
#else
  const u32 sign = u32(value.bits & 0x8000) << 16, rest = value.bits & 0x7fff;
  if (rest < 0x400) return bit_cast<f32>(sign | bit_cast<u32>(f32(rest) * 0x1p-24f));
  if (rest < 0x7c00) return bit_cast<f32>(sign | ((rest << 13) + (112u << 23)));
  return bit_cast<f32>(sign | 0x7f800000 | rest << 13 | (rest > 0x7c00 ? 0x400000 : 0));
#endif
}

HOST_DEVICE void narrow(f32 value, f32& to) { to = value; }

HOST_DEVICE void narrow(f32 value, f16& to) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
#elif defined(__AMDGCN__)
  to = bit_cast<f16>(_Float16(value));
#else
  const u32 rest = magnitude_bits(value), exponent = rest >> 23, fraction = rest & 0x7fffff;
  u32 bits = 0;
  if (rest > 0x7f800000) {
    bits = 0x7e00 | fraction >> 13;
  } else if (exponent > 112) {
    bits = smaller(round_off(rest - (112u << 23), 13), 0x7c00u);
  } else if (exponent > 101) {
    bits = round_off(fraction | 0x800000, 126 - exponent);
  }
  to.bits = u16((bit_cast<u32>(value) >> 16 & 0x8000) | bits);
#endif
}

// Not a compiler's own `__bf16`, which some releases of ROCm truncate to.
HOST_DEVICE void narrow(f32 value, bf16& to) {
  const u32 bits = bit_cast<u32>(value);
  to.bits = u16(magnitude_bits(value) > 0x7f800000 ? bits >> 16 | 0x40 : round_off(bits, 16));
}

template <class Single>
HOST_DEVICE f32x2 widen_each(u32 bits) {
  return {widen(Single{u16(bits)}), widen(Single{u16(bits >> 16)})};
}

template <class Single>
HOST_DEVICE u32 narrow_each(f32x2 value) {
  Single low, high;
  narrow(value.x, low);
  narrow(value.y, high);
  return low.bits | u32(high.bits) << 16;
}

HOST_DEVICE f32x2 widen(f32x2 value) { return value; }
HOST_DEVICE f32x2 widen(f16x2 value) { return widen_each<f16>(value.bits); }
HOST_DEVICE f32x2 widen(bf16x2 value) { return widen_each<bf16>(value.bits); }
HOST_DEVICE void narrow(f32x2 value, f32x2& to) { to = value; }

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
HOST_DEVICE void narrow(f32x2 value, f16x2& to) {
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(to.bits) : "f"(value.x), "f"(value.y));
}
HOST_DEVICE void narrow(f32x2 value, bf16x2& to) {
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(to.bits) : "f"(value.x), "f"(value.y));
}
#else
HOST_DEVICE void narrow(f32x2 value, f16x2& to) { to.bits = narrow_each<f16>(value); }
HOST_DEVICE void narrow(f32x2 value, bf16x2& to) { to.bits = narrow_each<bf16>(value); }
#endif

}  // namespace cast_detail

template <class Destination, class Source>
HOST_DEVICE Destination ggml_cuda_cast(Source value) {
  if constexpr (SAME_TYPE<Destination, Source>) {
    return value;
  } else {
    Destination result;
    cast_detail::narrow(cast_detail::widen(value), result);
    return result;
  }
}
