// F16, BF16 and F32. A slot is a run as 16 pairs of f16, so all three share one decoder. The wider types take their one
// rounding as they are packed, which gives the results of rounding at each use and reads fewer bytes.
#pragma once
#include "formats/format.cuh"

template <class Stored>
struct Float : Format<1, 64, 0> {
  static constexpr f32 UNIT = 1;
  static constexpr bool IS_DECODED = true;

  static DEVICE f32 peak(Run run) {
    u32 peak = 0;
    for (int i = 0; i < RUN_COLUMNS; i++) peak = larger(peak, magnitude_bits(weight(run, i)));
    return bit_cast<f32>(peak);
  }

  static DEVICE void pack(Run run, int, f32 gain, Slot& slot) {
#pragma unroll
    for (int i = 0; i < 16; i++) {
      slot.own[i] = ggml_cuda_cast<f16x2>(f32x2{weight(run, 2 * i) * gain, weight(run, 2 * i + 1) * gain}).bits;
    }
  }

  static DEVICE void decode(const Slot& slot, int, int octet, f16x2 (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) pairs[i] = {slot.own[octet * 4 + i]};
  }

 private:
  static DEVICE f32 weight(Run run, int i) {
    if (i >= run.length) return 0;
    if constexpr (SAME_TYPE<Stored, f32>) {
      return bit_cast<f32>(run.read_u32(4 * i));
    } else {
      return ggml_cuda_cast<f32>(Stored{u16(run.read_u16(2 * i))});
    }
  }
};

using F16 = Float<f16>;
using BF16 = Float<bf16>;
using F32 = Float<f32>;
