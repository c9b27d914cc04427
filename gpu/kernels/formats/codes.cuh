// Evenly spaced codes of 2 to 8 bits, which most formats have.
#pragma once
#include "formats/format.cuh"

// The 32 unsigned codes of a run in BITS words: even weights in the low halves, odd weights in the high halves.
// Each half holds as many whole codes as fit, and the bits left over join to make the last few.
//
// A masked code, read as an f16, is the code times a tiny power of two. So a mask and one FMA finish two weights.
template <int BITS>
struct Codes {
  static constexpr int WHOLE = 16 / BITS, SPARE = 16 % BITS;
  // Codes that one shift serves: an f16 is proportional to its low 11 bits.
  static constexpr int WINDOW = smaller(11 / BITS, divide_up(WHOLE, 2));
  // Words are stored rotated, to put codes at the top of those bits and so keep small weights clear of underflow.
  static constexpr int RAISE = 11 - WINDOW * BITS;
  static constexpr f32 UNIT = 0x1p-24f * (1 << RAISE);

  // Packs code(0) to code(31).
  template <class Code>
  static DEVICE void pack(u32* words, Code code) {
#pragma unroll
    for (int pair = 0; pair < 16; pair++) {
      const u32 both = u32(code(2 * pair)) | u32(code(2 * pair + 1)) << 16;
      if (pair < WHOLE * BITS) {
        words[pair / WHOLE] |= rotate_right(both, -(pair % WHOLE * BITS + RAISE));
      } else {
#pragma unroll
        for (int word = 0; word < BITS; word++)
          words[word] |= rotate_right(both & piece(pair, word), -(distance(pair, word) + RAISE));
      }
    }
  }

  // code * UNIT * scale + offset, for an octet.
  static DEVICE void decode(const u32* words, int octet, f16x2 scale, f16x2 offset, f16x2 (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int pair = octet * 4 + i;
      u32 codes = 0;
      int lift = 0;
      if (pair < WHOLE * BITS) {
        lift = pair % WHOLE % WINDOW * BITS;
        codes = rotate_right(words[pair / WHOLE], pair % WHOLE * BITS - lift) & MASK << (RAISE + lift);
      } else {
#pragma unroll
        for (int word = 0; word < BITS; word++)
          codes |= rotate_right(words[word], distance(pair, word)) & piece(pair, word) << RAISE;
      }
      pairs[i] = multiply_add({codes}, lift ? scale * f16x2{(15u - lift) * 0x04000400} : scale, offset);
    }
  }

  // (code - ZERO) * UNIT * scale, for an octet.
  template <int ZERO>
  static DEVICE void decode_centred(const u32* words, int octet, f16x2 scale, f16x2 (&pairs)[4]) {
    decode(words, octet, scale, scale * constant_pair<-ZERO, RAISE - 24>(), pairs);
  }

 private:
  static constexpr u32 MASK = ((1u << BITS) - 1) * 0x10001;

  // Which bit of a left-over code lies in the lowest spare bit of a word. It may be outside the code.
  static DEVICE int lowest(int pair, int word) { return word * SPARE - (pair - WHOLE * BITS) * BITS; }

  // The bits of that code which the word holds.
  static DEVICE u32 piece(int pair, int word) {
    const int from = larger(lowest(pair, word), 0), to = smaller(lowest(pair, word) + SPARE, BITS);
    return from < to ? ((1u << to) - (1u << from)) * 0x10001 : 0;
  }

  static DEVICE int distance(int pair, int word) { return piece(pair, word) ? 16 - SPARE - lowest(pair, word) : 0; }
};
