// The K formats: blocks of 256 weights whose runs have small integer scales under the block's f16 scale.
#pragma once
#include "formats/codes.cuh"

// weight = d * scale * code - dmin * min, where d and dmin are at byte FACTORS_AT of the file's block, and a scale or
// min has FIELD_BITS. The slots share d and -dmin.
template <int BITS, int FIELD_BITS, int FACTORS_AT, int OWN>
struct WithMinimum : Format<2, OWN, 4> {
  static constexpr f32 UNIT = Codes<BITS>::UNIT;

  static DEVICE f32 peak(Run run) {
    const f32x2 both = factors(run, 1);
    return larger(((1 << FIELD_BITS) - 1) * magnitude(both.x), magnitude(both.y));
  }

 protected:
  // A min is read as a subnormal, and -dmin makes up the rest of the codes' unit.
  static DEVICE f32x2 factors(Run run, f32 gain) {
    return {run.read_f16(FACTORS_AT) * gain, run.read_f16(FACTORS_AT + 2) * -(UNIT * 0x1p24f) * gain};
  }

  // `fields` has the scale in its low half and the min in its high half.
  static DEVICE void decode_under(u32 fields, u32 shared, const u32* codes, int octet, f16x2 (&pairs)[4]) {
    constexpr u32 MAGIC = exact_f16(1024);
    const f16x2 products = (f16x2{fields | MAGIC} - f16x2{MAGIC}) * f16x2{shared};
    Codes<BITS>::decode(codes, octet, both_first(products), both_second(products), pairs);
  }
};

// A scale and a min for every 16 weights. A slot is the codes of two runs, their four scales, then their four mins.
struct Q2_K : WithMinimum<2, 4, 80, 20> {
  static DEVICE void pack(Run run, int index, f32 gain, Slot& slot) {
    Codes<2>::pack(slot.own + index * 2, [&](int i) { return run.read_field<2, 32>(16, run.column(i)); });
    for (int i = 0; i < 2; i++) slot.own[4] |= field_pair<4>(run.block[run.index * 2 + i], 0, 4) << 4 * (index * 2 + i);
    slot.shared = ggml_cuda_cast<f16x2>(factors(run, gain)).bits;
  }

  static DEVICE void decode(const Slot& slot, int index, int octet, f16x2 (&pairs)[4]) {
    decode_under(slot.own[4] >> 4 * (index * 2 + octet / 2) & 0x000f000f, slot.shared, slot.own + index * 2, octet,
                 pairs);
  }
};

// Q4_K and Q5_K. A slot is the codes of two runs, then four 6-bit fields: the scale and min of each.
template <int BITS>
struct OffsetK : WithMinimum<BITS, 6, 0, 8 * BITS + 3> {
  using Slot = typename OffsetK::Format::Slot;

  static DEVICE void pack(Run run, int index, f32 gain, Slot& slot) {
    Codes<BITS>::pack(slot.own + index * BITS, [&](int i) {
      if (BITS == 4) return run.read_field<4, 32>(16, run.column(i));
      return run.read_field<4, 32>(48, run.column(i)) | run.read_field<1, 32>(16, run.column(i)) << 4;
    });
    slot.own[2 * BITS] |= (six_bits(run, 0) | six_bits(run, 1) << 6) << 12 * index;
    slot.shared = ggml_cuda_cast<f16x2>(OffsetK::factors(run, gain)).bits;
  }

  static DEVICE void decode(const Slot& slot, int index, int octet, f16x2 (&pairs)[4]) {
    const u32 fields = field_pair<6>(slot.own[2 * BITS], 12 * index, 12 * index + 6);
    OffsetK::decode_under(fields, slot.shared, slot.own + index * BITS, octet, pairs);
  }

 private:
  // The run's scale (0) or min (1). Runs 4 to 7 have a nibble each, and the top bits of the bytes of runs 0 to 3.
  static DEVICE u32 six_bits(Run run, int which) {
    const u8* bytes = run.block + 4 + run.index % 4;
    return run.index < 4 ? bytes[4 * which] & 63 : (bytes[8] >> 4 * which & 15) | bytes[4 * which] >> 6 << 4;
  }
};

using Q4_K = OffsetK<4>;
using Q5_K = OffsetK<5>;

// weight = d * (scale - 32) * (code - 4), with a 6-bit scale for every 16 weights. A slot is the codes of two runs,
// then their four scales. The slots share d.
struct Q3_K : Format<2, 27, 2> {
  static constexpr f32 UNIT = Codes<3>::UNIT;

  static DEVICE f32 peak(Run run) { return 32 * magnitude(run.read_f16(108)); }

  static DEVICE void pack(Run run, int index, f32 gain, Slot& slot) {
    Codes<3>::pack(slot.own + index * 3, [&](int i) {
      return run.read_field<2, 32>(32, run.column(i)) | run.read_field<1, 32>(0, run.column(i)) << 2;
    });
    for (int i = 0; i < 2; i++) {
      const int group = run.index * 2 + i;
      slot.own[6] |= (run.read_field<4, 8>(96, group) | run.read_field<2, 4>(104, group) << 4) << 6 * (index * 2 + i);
    }
    slot.shared = f16_bits(run.read_f16(108) * gain);
  }

  static DEVICE void decode(const Slot& slot, int index, int octet, f16x2 (&pairs)[4]) {
    const f16x2 scales =
        integer_pair<32>(field_pair<6>(slot.own[6], 12 * index, 12 * index + 6)) * both_first({slot.shared});
    Codes<3>::decode_centred<4>(slot.own + index * 3, octet, both(scales, octet / 2), pairs);
  }
};

// weight = d * scale * (code - 32), with a signed 8-bit scale for every 16 weights. A slot is the codes of two runs,
// then their four scales plus 128. The slots share d.
struct Q6_K : Format<2, 52, 2> {
  static constexpr f32 UNIT = Codes<6>::UNIT;

  static DEVICE f32 peak(Run run) { return 128 * magnitude(run.read_f16(208)); }

  static DEVICE void pack(Run run, int index, f32 gain, Slot& slot) {
    Codes<6>::pack(slot.own + index * 6, [&](int i) {
      return run.read_field<4, 64>(0, run.column(i)) | run.read_field<2, 32>(128, run.column(i)) << 4;
    });
    slot.own[12] |= (run.read_u16(192 + run.index * 2) ^ 0x8080) << 16 * index;
    slot.shared = f16_bits(run.read_f16(208) * gain);
  }

  static DEVICE void decode(const Slot& slot, int index, int octet, f16x2 (&pairs)[4]) {
    const f16x2 scales = integer_pair<128>(byte_pair(slot.own[12], index)) * both_first({slot.shared});
    Codes<6>::decode_centred<32>(slot.own + index * 6, octet, both(scales, octet / 2), pairs);
  }
};
