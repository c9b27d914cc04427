// TQ1_0: weight = d * (digit - 1), with five digits of base 3 to a byte.
//
// A byte is a fraction of 256. Tripling it carries its first digit into bits 8 and 9, where it is a subnormal f16, and
// leaves the others behind. A slot has six bytes for each of two runs, whose byte pair b holds pairs 5b to 5b + 4 of
// weights, then a nibble for the last pair of each run: a fraction of 16. The slots share d.
#pragma once
#include "formats/format.cuh"

struct TQ1_0 : Format<2, 13, 2> {
  static constexpr f32 UNIT = 0x1p-16f;

  static DEVICE f32 peak(Run run) { return magnitude(run.read_f16(52)); }

  static DEVICE void pack(Run run, int index, f32 gain, Slot& slot) {
#pragma unroll
    for (int byte = 0; byte < 6; byte++) {
      const int at = index * 6 + byte;
      slot.own[at / 4] |= fraction<5, 256>(run, byte / 2 * 10 + byte % 2, 2) << at % 4 * 8;
    }
    slot.own[3] |= fraction<2, 16>(run, 30, 1) << 4 * index;
    slot.shared = f16_bits(run.read_f16(52) * gain);
  }

  static DEVICE void decode(const Slot& slot, int index, int octet, f16x2 (&pairs)[4]) {
    const f16x2 scale = both_first({slot.shared}), offset = scale * constant_pair<-1, -16>();
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int pair = octet * 4 + i, at = index * 3 + pair / 5;
      // The second weight of the last pair is the first digit of three times its nibble.
      const u32 fractions =
          pair < 15 ? byte_pair(slot.own[at / 2], at % 2) : (slot.own[3] >> 4 * index & 15) * 0x300010 & BYTES;
      pairs[i] = multiply_add({digits(fractions, pair % 5)}, scale, offset);
    }
  }

 private:
  static constexpr u32 BYTES = 0x00ff00ff;

  // A digit of the fraction in each half, times 256.
  static DEVICE u32 digits(u32 fractions, int place) {
#pragma unroll
    for (int i = 0; i < 4; i++) fractions = i < place ? fractions * 3 & BYTES : fractions;
    return fractions * 3 & ~BYTES;
  }

  // The file has 32 bytes of five digits, 16 more, then 4 of four. Neighbouring weights are in neighbouring bytes.
  static DEVICE u32 read_digit(Run run, int i) {
    const int column = run.column(i);
    const int first = column < 160 ? 0 : column < 240 ? 32 : 48, bytes = column < 160 ? 32 : column < 240 ? 16 : 4;
    const int within = column - 5 * first;
    return digits(run.block[first + within % bytes], within / bytes) >> 8;
  }

  // The smallest fraction of WHOLE that starts with the digits of COUNT weights.
  template <int COUNT, int WHOLE>
  static DEVICE u32 fraction(Run run, int first, int step) {
    int number = 0, limit = 1;
    for (int i = 0; i < COUNT; i++, limit *= 3) number = number * 3 + read_digit(run, first + i * step);
    return divide_up(number * WHOLE, limit);
  }
};
