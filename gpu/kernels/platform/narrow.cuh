// Arithmetic on f16, bf16 and their pairs. Every result has its operands' type, and the types never mix unasked.
//
// What has no instruction passes through f32, whose 24 bits make a sum, product, quotient or root round as if once.
#pragma once
#include "platform/packed.cuh"

// The layout of a 16-bit float, and its limits.
template <class T, int FRACTION_BITS>
struct NarrowLimits {
  static constexpr u16 UNIT = 1 << FRACTION_BITS, EXPONENT = 0x8000 - UNIT, ONE = 0x4000 - UNIT;

  static HOST_DEVICE constexpr T largest() { return {EXPONENT - 1}; }
  static HOST_DEVICE constexpr T lowest() { return {0x8000 | (EXPONENT - 1)}; }
  static HOST_DEVICE constexpr T smallest_normal() { return {UNIT}; }
  static HOST_DEVICE constexpr T smallest() { return {1}; }
  static HOST_DEVICE constexpr T epsilon() { return {ONE - FRACTION_BITS * UNIT}; }
  static HOST_DEVICE constexpr T infinity() { return {EXPONENT}; }
  static HOST_DEVICE constexpr T nan() { return {EXPONENT | UNIT / 2}; }
};

template <class T>
struct Limits;
template <>
struct Limits<f16> : NarrowLimits<f16, 10> {};
template <>
struct Limits<bf16> : NarrowLimits<bf16, 7> {};

namespace narrow_detail {

// Keeps the templates below from other types. Only single values compare.
template <class T>
struct Kind {};
template <class T>
struct SingleKind {
  using Same = T;
  using Truth = bool;
};
template <class T>
struct PairKind {
  using Same = T;
};
template <>
struct Kind<f16> : SingleKind<f16> {};
template <>
struct Kind<bf16> : SingleKind<bf16> {};
template <>
struct Kind<f16x2> : PairKind<f16x2> {};
template <>
struct Kind<bf16x2> : PairKind<bf16x2> {};

template <class T, class Op, class... Operands>
DEVICE T through_f32(Op op, Operands... operands) {
  if constexpr (sizeof(T) == 2) {
    return ggml_cuda_cast<T>(op(ggml_cuda_cast<f32>(operands)...));
  } else {
    return ggml_cuda_cast<T>(f32x2{op(ggml_cuda_cast<f32x2>(operands).x...), op(ggml_cuda_cast<f32x2>(operands).y...)});
  }
}

#if defined(__CUDACC__) && !defined(__HIP__)
DEVICE f32 root_of(f32 x) { return sqrtf(x); }
DEVICE f32 exp_of(f32 x) { return expf(x); }
#else
DEVICE f32 root_of(f32 x) { return __builtin_sqrtf(x); }
DEVICE f32 exp_of(f32 x) { return __builtin_expf(x); }
#endif

}  // namespace narrow_detail

template <class T>
using Narrow = typename narrow_detail::Kind<T>::Same;

#define NARROW_ARITHMETIC(OP)                                                        \
  template <class T>                                                                 \
  DEVICE Narrow<T> operator OP(T a, T b) {                                           \
    return narrow_detail::through_f32<T>([](f32 x, f32 y) { return x OP y; }, a, b); \
  }
NARROW_ARITHMETIC(+)
NARROW_ARITHMETIC(-)
NARROW_ARITHMETIC(*)
NARROW_ARITHMETIC(/)
#undef NARROW_ARITHMETIC

#define NARROW_COMPARISON(OP)                                           \
  template <class T>                                                    \
  DEVICE typename narrow_detail::Kind<T>::Truth operator OP(T a, T b) { \
    return ggml_cuda_cast<f32>(a) OP ggml_cuda_cast<f32>(b);            \
  }
NARROW_COMPARISON(==)
NARROW_COMPARISON(!=)
NARROW_COMPARISON(<)
NARROW_COMPARISON(<=)
NARROW_COMPARISON(>)
NARROW_COMPARISON(>=)
#undef NARROW_COMPARISON

template <class T>
DEVICE Narrow<T> operator-(T value) {
  return {decltype(value.bits)(value.bits ^ 0x80008000)};
}

template <class T>
DEVICE Narrow<T> reciprocal(T value) {
  return narrow_detail::through_f32<T>([](f32 x) { return 1 / x; }, value);
}

template <class T>
DEVICE Narrow<T> square_root(T value) {
  return narrow_detail::through_f32<T>([](f32 x) { return narrow_detail::root_of(x); }, value);
}

template <class T>
DEVICE Narrow<T> exponential(T value) {
  return narrow_detail::through_f32<T>([](f32 x) { return narrow_detail::exp_of(x); }, value);
}
