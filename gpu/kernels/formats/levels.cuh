// IQ4_NL and IQ4_XS: each weight is a scale times one of 16 uneven levels.
#pragma once
#include "codebooks.cuh"
#include "formats/format.cuh"

// A run as a word for each octet and a nibble for each weight, in order.
//
// A byte permute looks up only eight entries, so the levels go in twos. Bits 0 to 2 of a nibble choose an even level,
// and the step to the next is added unless bit 3 is set. The steps are small enough for `pick_bytes_or_zero`, which
// makes that choice for nothing.
struct Levels {
  static constexpr f32 UNIT = 0x1p-24f;

  // `offset` is that of the run's 16 bytes in the file's block.
  static DEVICE void pack(Run run, int offset, u32* words) {
#pragma unroll
    for (int i = 0; i < RUN_COLUMNS; i++) {
      const u32 level = run.read_field<4, 16>(offset, i);
      words[i / 8] |= (level / 2 | (level % 2 ? 0 : 8)) << i % 8 * 4;
    }
  }

  static DEVICE void decode(u32 word, f16x2 scale, f16x2 (&pairs)[4]) {
    const u32 evens = word & 0x77777777;
    decode_centred_bytes({look_up(evens, word), look_up(evens >> 16, word >> 16)}, scale, pairs);
  }

 private:
  // Four of every second level from `first`, each plus 128.
  static HOST_DEVICE constexpr u32 table(int first) {
    u32 bytes = 0;
    for (int i = 0; i < 4; i++) bytes |= u32(codebook::IQ4::level(first + 2 * i) + 128) << 8 * i;
    return bytes;
  }

  static DEVICE u32 look_up(u32 evens, u32 nibbles) {
    constexpr u32 LOW = table(0), HIGH = table(8), LOW_STEPS = table(1) - LOW, HIGH_STEPS = table(9) - HIGH;
    static_assert(((LOW_STEPS | HIGH_STEPS) & 0x80808080) == 0);
    return pick_bytes(in_register(LOW), HIGH, evens) + pick_bytes_or_zero(in_register(LOW_STEPS), HIGH_STEPS, nibbles);
  }
};

// weight = d * level, in blocks of 32. A slot is the levels, then d.
struct IQ4_NL : Format<1, 18, 0> {
  static constexpr f32 UNIT = Levels::UNIT;

  static DEVICE f32 peak(Run run) { return magnitude(run.read_f16(0)); }

  static DEVICE void pack(Run run, int, f32 gain, Slot& slot) {
    Levels::pack(run, 2, slot.own);
    slot.own[4] = f16_bits(run.read_f16(0) * gain);
  }

  static DEVICE void decode(const Slot& slot, int, int octet, f16x2 (&pairs)[4]) {
    Levels::decode(slot.own[octet], both_first({slot.own[4]}), pairs);
  }
};

// weight = d * (scale - 32) * level. A slot is the levels of two runs, then their 6-bit scales.
struct IQ4_XS : WordsAndSixBits<8> {
  static constexpr f32 UNIT = Levels::UNIT;

  static DEVICE f32 peak(Run run) { return 32 * magnitude(run.read_f16(0)); }

  static DEVICE void pack(Run run, int index, f32 gain, Slot& slot) {
    Levels::pack(run, 8 + run.index * 16, slot.own + index * 4);
    pack_scales(run, run.read_f16(0) * gain, slot,
                [&](int i) { return run.read_field<4>(4, i) | run.read_field<2>(2, i) << 4; });
  }

  static DEVICE void decode(const Slot& slot, int index, int octet, f16x2 (&pairs)[4]) {
    const f16x2 scales = integer_pair<32>(field_pair<6>(twelve_bits(slot), 0, 6)) * both_first({slot.shared});
    Levels::decode(slot.own[index * 4 + octet], both(scales, index), pairs);
  }
};
