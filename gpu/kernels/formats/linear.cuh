// Evenly spaced codes under one f16 scale a block.
#pragma once
#include "formats/codes.cuh"

// The file's code of weight `i` in a block of 4 or 5 bits whose codes start at `offset`: a word of fifth bits if there
// are any, then the nibbles.
template <int BITS>
DEVICE u32 nibble_code(Run run, int offset, int i) {
  if (BITS == 4) return run.read_field<4, 16>(offset, i);
  return run.read_field<4, 16>(offset + 4, i) | run.read_field<1>(offset, i) << 4;
}

// weight = d * (code - 2^(BITS - 1)), in blocks of 32. A slot is the codes, then d.
template <int BITS>
struct Centred : Format<1, 4 * BITS + 2, 0> {
  using Slot = typename Centred::Format::Slot;
  static constexpr f32 UNIT = Codes<BITS>::UNIT;

  static DEVICE f32 peak(Run run) { return magnitude(run.read_f16(0)); }

  static DEVICE void pack(Run run, int, f32 gain, Slot& slot) {
    Codes<BITS>::pack(slot.own,
                      [&](int i) { return BITS == 8 ? run.block[2 + i] ^ 0x80u : nibble_code<BITS>(run, 2, i); });
    slot.own[BITS] = f16_bits(run.read_f16(0) * gain);
  }

  static DEVICE void decode(const Slot& slot, int, int octet, f16x2 (&pairs)[4]) {
    Codes<BITS>::template decode_centred<1 << (BITS - 1)>(slot.own, octet, both_first({slot.own[BITS]}), pairs);
  }
};

using Q4_0 = Centred<4>;
using Q5_0 = Centred<5>;
using Q8_0 = Centred<8>;

// weight = d * code + offset, in blocks of 32. A slot is the codes, d, then the offset in the codes' unit.
template <int BITS>
struct Affine : Format<1, 4 * BITS + 4, 0> {
  using Slot = typename Affine::Format::Slot;
  static constexpr f32 UNIT = Codes<BITS>::UNIT;

  static DEVICE f32 peak(Run run) { return larger(magnitude(run.read_f16(0)), magnitude(run.read_f16(2)) * UNIT); }

  static DEVICE void pack(Run run, int, f32 gain, Slot& slot) {
    Codes<BITS>::pack(slot.own, [&](int i) { return nibble_code<BITS>(run, 4, i); });
    slot.own[BITS] = ggml_cuda_cast<f16x2>(f32x2{run.read_f16(0) * gain, run.read_f16(2) * UNIT * gain}).bits;
  }

  static DEVICE void decode(const Slot& slot, int, int octet, f16x2 (&pairs)[4]) {
    Codes<BITS>::decode(slot.own, octet, both_first({slot.own[BITS]}), both_second({slot.own[BITS]}), pairs);
  }
};

using Q4_1 = Affine<4>;
using Q5_1 = Affine<5>;

// weight = d * (code - 1), with d at byte SCALE_AT of the file's block and 2-bit codes from CODES_AT. A slot is its
// codes, and the slots of a block share d.
template <class Shape, int SCALE_AT, int CODES_AT, int STRIDE>
struct TwoBits : Shape {
  using Slot = typename Shape::Slot;
  static constexpr f32 UNIT = Codes<2>::UNIT;

  static DEVICE f32 peak(Run run) { return magnitude(run.read_f16(SCALE_AT)); }

  static DEVICE void pack(Run run, int index, f32 gain, Slot& slot) {
    Codes<2>::pack(slot.own + index * 2, [&](int i) { return run.read_field<2, STRIDE>(CODES_AT, run.column(i)); });
    slot.shared = f16_bits(run.read_f16(SCALE_AT) * gain);
  }

  static DEVICE void decode(const Slot& slot, int index, int octet, f16x2 (&pairs)[4]) {
    Codes<2>::decode_centred<1>(slot.own + index * 2, octet, both_first({slot.shared}), pairs);
  }
};

using Q2_0 = TwoBits<Format<1, 8, 2, 2>, 0, 2, 1>;
using TQ2_0 = TwoBits<Format<2, 16, 2>, 64, 0, 32>;

// weight = d or -d, in blocks of 128. A slot is a word with the signs of pair p in bits 15 - p and 31 - p. The slots
// share d.
struct Q1_0 : Format<1, 4, 2> {
  static constexpr f32 UNIT = 1;

  static DEVICE f32 peak(Run run) { return magnitude(run.read_f16(0)); }

  static DEVICE void pack(Run run, int, f32 gain, Slot& slot) {
    for (int i = 0; i < RUN_COLUMNS; i++)
      slot.own[0] |= (run.read_field<1>(2, run.column(i)) ^ 1) << (i % 2 * 16 + 15 - i / 2);
    slot.shared = f16_bits(run.read_f16(0) * gain);
  }

  static DEVICE void decode(const Slot& slot, int, int octet, f16x2 (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      pairs[i] = {both_first({slot.shared}).bits ^ (slot.own[0] << (octet * 4 + i) & 0x80008000)};
  }
};
