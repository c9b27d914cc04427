// The groups of quantized safetensors: 32 or 128 codes under an f32 scale, which is kept as an f16. That is exact for a
// file's f16 or bf16 scale.
#pragma once
#include "formats/codes.cuh"
#include "formats/small_float.cuh"

// A slot is WORDS of codes. The FACTOR_BYTES of its group follow them, or are shared if the group is four runs.
template <int GROUP, int WORDS, int FACTOR_BYTES>
struct Grouped : Format<1, 4 * WORDS + (GROUP == 32 ? FACTOR_BYTES : 0), GROUP == 32 ? 0 : FACTOR_BYTES> {
  template <class Slot>
  static DEVICE auto& factors(Slot& slot) {
    if constexpr (GROUP == 32) {
      return slot.own[WORDS];
    } else {
      return slot.shared;
    }
  }

  static DEVICE f32 scale(Run run) { return bit_cast<f32>(run.read_u32(0)); }
};

// weight = scale * (code - zero). The factors are the scale and the offset that the zero makes, so a pair of weights
// takes a mask and one FMA. The offset is exact if the zero is a power of two, as in every symmetric format.
template <int BITS, int GROUP>
struct GroupedIntegers : Grouped<GROUP, BITS, 4> {
  using Base = Grouped<GROUP, BITS, 4>;
  using Slot = typename Base::Slot;
  static constexpr f32 UNIT = Codes<BITS>::UNIT;

  static DEVICE f32 peak(Run run) { return magnitude(Base::scale(run)); }

  static DEVICE void pack(Run run, int, f32 gain, Slot& slot) {
    Codes<BITS>::pack(slot.own, [&](int i) { return run.read_field<BITS, 16>(5, run.column(i)); });
    const f32 scale = ggml_cuda_cast<f32>(ggml_cuda_cast<f16>(Base::scale(run) * gain));
    Base::factors(slot) = ggml_cuda_cast<f16x2>(f32x2{scale, scale * -UNIT * run.block[4]}).bits;
  }

  static DEVICE void decode(const Slot& slot, int, int octet, f16x2 (&pairs)[4]) {
    const f16x2 factors{Base::factors(slot)};
    Codes<BITS>::decode(slot.own, octet, both_first(factors), both_second(factors), pairs);
  }
};

using U4_G32 = GroupedIntegers<4, 32>;
using U4_G128 = GroupedIntegers<4, 128>;
using U8_G32 = GroupedIntegers<8, 32>;
using U8_G128 = GroupedIntegers<8, 128>;

// weight = scale * code, with the codes as F8_E4M3 has them.
template <int GROUP>
struct GroupedFloats : Grouped<GROUP, 8, 2> {
  using Base = Grouped<GROUP, 8, 2>;
  using Slot = typename Base::Slot;
  static constexpr f32 UNIT = F8_E4M3::UNIT;

  // In their unit the codes are below 2. A NaN among them shows only here.
  static DEVICE f32 peak(Run run) { return magnitude(Base::scale(run)) * (F8_E4M3::peak(codes(run)) * 0x1p-13f); }

  static DEVICE void pack(Run run, int, f32 gain, Slot& slot) {
    F8_E4M3::pack_codes(codes(run), slot.own);
    Base::factors(slot) = f16_bits(Base::scale(run) * gain);
  }

  static DEVICE void decode(const Slot& slot, int, int octet, f16x2 (&pairs)[4]) {
    F8_E4M3::decode_codes(slot.own, octet, pairs);
#pragma unroll
    for (f16x2& pair : pairs) pair = pair * both_first({Base::factors(slot)});
  }

 private:
  static DEVICE Run codes(Run run) { return {run.block + 4 + run.column(0), 0, RUN_COLUMNS}; }
};

using F8_G32 = GroupedFloats<32>;
using F8_G128 = GroupedFloats<128>;
