// Floats of 8 and 4 bits. With its sign, exponent and fraction moved to their places in an f16, such a float is its own
// value times a power of two, subnormals included.
#pragma once
#include "formats/format.cuh"

// Moves the low byte of each half to where an f16 has its exponent and the top three bits of its fraction.
DEVICE u32 below_sign(u32 bytes) { return bytes << 7; }

// A slot is a run. Each half of a word has a weight of one pair in its f16 places, and a weight of the next pair in the
// rest: its sign in bit 14 and its magnitude in bits 0 to 6.
struct F8_E4M3 : Format<1, 32, 0> {
  static constexpr f32 UNIT = 0x1p-8f;

  // Every value is exact as it is, so this asks for a gain of 1. A NaN is decoded as a number, and shows only here.
  static DEVICE f32 peak(Run run) {
    bool finite = true;
    for (int i = 0; i < run.length; i++) finite &= (run.block[i] & 0x7f) != 0x7f;
    return finite ? 0x1p14f : bit_cast<f32>(0x7fc00000u);
  }

  static DEVICE void pack(Run run, int, f32, Slot& slot) { pack_codes(run, slot.own); }

  static DEVICE void decode(const Slot& slot, int, int octet, f16x2 (&pairs)[4]) {
    decode_codes(slot.own, octet, pairs);
  }

  static DEVICE void pack_codes(Run run, u32* words) {
#pragma unroll
    for (int i = 0; i < RUN_COLUMNS; i++) {
      const u32 byte = i < run.length ? run.block[i] : 0, sign = byte >> 7, rest = byte & 0x7f;
      words[i / 4] |= (i % 4 < 2 ? sign << 15 | below_sign(rest) : sign << 14 | rest) << i % 2 * 16;
    }
  }

  static DEVICE void decode_codes(const u32* words, int octet, f16x2 (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const u32 word = words[octet * 2 + i];
      pairs[2 * i] = {word & 0xbf80bf80};
      pairs[2 * i + 1] = {(below_sign(word) & 0x3f803f80) | (word << 1 & 0x80008000)};
    }
  }
};

// weight = scale * code, with E2M1 codes and SCALES scales a run. A slot is a word for each octet, then the scales as
// unsigned E5M3. That holds either file's scale exactly, unless all its weights would round to zero.
//
// Bytes 1 and 3 of a word hold pairs 0 and 2, and bytes 0 and 2 pairs 1 and 3. The first of a byte's codes is where the
// top byte of an f16 wants it: sign in bit 7, magnitude in bits 1 to 3. The second has bit 0 and bits 4 to 6.
template <class File>
struct Float4 : Format<1, 16 + File::SCALES, 0> {
  using Slot = typename Float4::Format::Slot;
  static constexpr f32 UNIT = 0x1p-15f;

  static DEVICE f32 peak(Run run) { return larger(File::half_scale(run, 0), File::half_scale(run, File::SCALES - 1)); }

  static DEVICE void pack(Run run, int, f32 gain, Slot& slot) {
#pragma unroll
    for (int i = 0; i < RUN_COLUMNS; i++) {
      const u32 code = File::code(run, i), sign = code >> 3, rest = code & 7;
      slot.own[i / 8] |= (i % 8 < 4 ? sign << 7 | rest << 1 : sign | rest << 4) << (i % 2 * 16 + (i % 4 < 2 ? 8 : 0));
    }
    for (int i = 0; i < File::SCALES; i++) slot.own[4] |= f16_bits(File::half_scale(run, i) * gain) >> 7 << 8 * i;
  }

  static DEVICE void decode(const Slot& slot, int, int octet, f16x2 (&pairs)[4]) {
    const f16x2 scales{below_sign(File::SCALES == 1 ? slot.own[4] : byte_pair(slot.own[4], 0))};
    const u32 word = slot.own[octet], codes[2] = {word, (word << 7 & 0x80808080) | (word >> 3 & ~0x80808080)};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      pairs[i] = f16x2{codes[i / 2] << i % 2 * 8 & 0x8e008e00} * both(scales, octet * File::SCALES / 4);
    }
  }
};

// Scales are halved because the largest of MXFP4, 2^128, is beyond f32.
struct Mxfp4File {
  static constexpr int SCALES = 1;

  static DEVICE u32 code(Run run, int i) { return run.read_field<4, 16>(1, i); }

  static DEVICE f32 half_scale(Run run, int) {
    const u32 exponent = run.block[0];
    return bit_cast<f32>(exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23);
  }
};

struct Nvfp4File {
  static constexpr int SCALES = 2;

  static DEVICE u32 code(Run run, int i) { return run.read_field<4, 8>(4, run.column(i)); }

  // The format ignores a scale's sign, and takes 0x7f for zero.
  static DEVICE f32 half_scale(Run run, int which) {
    const u32 byte = run.block[run.index * 2 + which];
    return byte == 0x7f ? 0 : ggml_cuda_cast<f32>(f16{u16(below_sign(byte & 0x7f))}) * 128;
  }
};

using MXFP4 = Float4<Mxfp4File>;
using NVFP4 = Float4<Nvfp4File>;
