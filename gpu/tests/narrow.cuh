// Every operation on both 16-bit types, for the host and for a kernel. primitives.rs knows the order of the results.
#pragma once
#include "platform.cuh"

constexpr int NARROW_RESULTS = 2 * 24;

// Each result must have the operands' type to compile.
template <class T>
DEVICE u32* put_arithmetic(u32* to, T a, T b) {
  const T results[] = {a + b, a - b, a * b, a / b, -a, reciprocal(a), square_root(a), exponential(a)};
  for (const T result : results) *to++ = result.bits;
  return to;
}

template <class Single, class Pair>
DEVICE u32* put_all(u32* to, u32 bits) {
  const Single a{u16(bits)}, b{u16(bits >> 16)};
  to = put_arithmetic(to, a, b);
  to = put_arithmetic(to, Pair{bits}, Pair{bits << 16 | bits >> 16});
  *to++ = (a == b) | (a != b) << 1 | (a < b) << 2 | (a <= b) << 3 | (a > b) << 4 | (a >= b) << 5;
  using Of = Limits<Single>;
  const Single limits[] = {Of::largest(),  Of::lowest(), Of::smallest_normal(), Of::smallest(), Of::epsilon(),
                           Of::infinity(), Of::nan()};
  for (const Single limit : limits) *to++ = limit.bits;
  return to;
}

DEVICE void put_narrow_results(u32* to, u32 bits) { put_all<bf16, bf16x2>(put_all<f16, f16x2>(to, bits), bits); }
