// A wave's product of 16 rows by 16 lines, on AMD's matrix instructions or else on dot products.
//
// Both sides are f16 in *chunks* of eight terms, which `chunk(index, number)` loads for row or line `index` of the 16.
// One `multiply` takes DEPTH chunks of each. The order of the terms is the same on both sides, which is all that a sum
// needs. Lane l has the sums of line l % 16, and `row_of(i, l)` says which row its sum i is for.
#pragma once
#include "platform.cuh"

using Octet = Packed<f16x2, 4>;

#if defined(__AMDGCN__) && AMD_MATRIX

template <class T, int COUNT>
using Native = T __attribute__((ext_vector_type(COUNT)));

struct MatrixUnit {
  static constexpr int SUMS = 256 / WAVE, DEPTH = AMD_MATRIX == 9 ? 4 : 2;
  using Sums = Native<f32, SUMS>;

  // RDNA3 wants all 16 terms in both halves of the wave. The others share the terms among the lanes.
  static constexpr int OWN_CHUNKS = AMD_MATRIX == 11 ? 2 : 1;
  struct Lines {
    Octet at[OWN_CHUNKS];
  };
  using Rows = Lines;

  template <class Load>
  static DEVICE Lines lines(int lane, Load chunk) {
    Lines own;
    for (int i = 0; i < OWN_CHUNKS; i++) own.at[i] = chunk(lane % 16, AMD_MATRIX == 11 ? i : lane / 16);
    return own;
  }

  template <class Load>
  static DEVICE Rows rows(int lane, Load chunk) {
    return lines(lane, chunk);
  }

  static DEVICE int row_of(int sum, int lane) {
    return AMD_MATRIX == 11 ? 2 * sum + lane / 16 : lane / 16 * SUMS + sum;
  }

  static DEVICE void multiply(Sums& sums, const Rows& rows, const Lines& lines) {
    using Terms = Native<_Float16, 8 * OWN_CHUNKS>;
    const Terms a = __builtin_bit_cast(Terms, rows), b = __builtin_bit_cast(Terms, lines);
#if AMD_MATRIX == 9
    sums = __builtin_amdgcn_mfma_f32_16x16x16f16(a.lo, b.lo, sums, 0, 0, 0);
    sums = __builtin_amdgcn_mfma_f32_16x16x16f16(a.hi, b.hi, sums, 0, 0, 0);
#elif AMD_MATRIX == 11
    sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, sums);
#else
    sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, sums);
#endif
  }
};

#else

struct MatrixUnit {
  static constexpr int SUMS = 256 / WAVE, DEPTH = 1;
  using Sums = f32[SUMS];
  using Lines = Octet;
  struct Rows {
    Octet at[SUMS];
  };

  template <class Load>
  static DEVICE Lines lines(int lane, Load chunk) {
    return chunk(lane % 16, 0);
  }

  template <class Load>
  static DEVICE Rows rows(int lane, Load chunk) {
    Rows own;
#pragma unroll
    for (int sum = 0; sum < SUMS; sum++) own.at[sum] = chunk(row_of(sum, lane), 0);
    return own;
  }

  static DEVICE int row_of(int sum, int lane) { return sum * (WAVE / 16) + lane / 16; }

  static DEVICE void multiply(Sums& sums, const Rows& rows, const Lines& lines) {
#pragma unroll
    for (int i = 0; i < SUMS * 4; i++) sums[i / 4] = dot_add(rows.at[i / 4].at[i % 4], lines.at[i % 4], sums[i / 4]);
  }
};

#endif
