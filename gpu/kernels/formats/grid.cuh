// What the IQ1, IQ2 and IQ3 formats share: a grid of points in shared memory, and fields that straddle words.
#pragma once
#include "codebooks.cuh"
#include "formats/format.cuh"

// A word for each of Book's points, which Entry::from(packed) makes. Lanes ask for scattered entries, so longer ones
// would lose more to bank conflicts than they save in arithmetic.
template <class Book, class Entry>
struct GridTable {
  static constexpr int INDEX_BITS = Book::INDEX_BITS, POINTS = 1 << INDEX_BITS, BYTES = 4 * POINTS;

  static DEVICE void load(int thread, int threads) {
#pragma unroll 4
    for (int i = thread; i < POINTS; i += threads) entries()[i] = Entry::from(Book::packed(i));
  }

  // Adds an index to zeroed words, from bit `at` on.
  static DEVICE void put_index(u32* words, int at, u32 index) {
    words[at / 32] |= index << at % 32;
    if (at % 32 + INDEX_BITS > 32) words[at / 32 + 1] |= index >> (32 - at % 32);
  }

  // The entry whose index is there. One shift and one mask give its offset in bytes.
  static DEVICE u32 look_up(const u32* words, int at) {
    const u32 low = words[at / 32];
    const int start = at % 32;
    const u32 moved =
        start < 2 ? low << (2 - start) : funnel_shift(low, start + INDEX_BITS > 32 ? words[at / 32 + 1] : 0, start - 2);
    return *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(entries()) + (moved & (BYTES - 4)));
  }

 private:
  static DEVICE u32* entries() {
    BLOCK_SHARED u32 table[POINTS];
    return table;
  }
};

// A point of eight coordinates of three levels, as a selector with a nibble for each.
struct Selector {
  static DEVICE u32 from(u32 packed) {
    u32 nibbles = 0;
    for (int i = 0; i < 8; i++) nibbles |= (packed >> 2 * i & 3) << 4 * i;
    return nibbles;
  }

  // The three bytes 128 + factor * level + addend, for a selector to pick from.
  template <class Book, int FACTOR, int ADDEND = 0>
  static DEVICE u32 levels() {
    constexpr u32 BYTES =
        (128 + ADDEND) * 0x010101 + FACTOR * (Book::level(0) + Book::level(1) * 0x100 + Book::level(2) * 0x10000);
    return BYTES;
  }

  static DEVICE void decode(u32 nibbles, u32 low, u32 high, f16x2 scale, f16x2 (&pairs)[4]) {
    decode_centred_bytes({pick_bytes(low, high, nibbles), pick_bytes(low, high, nibbles >> 16)}, scale, pairs);
  }
};

// d * (field + 1/2) for two fields. Grids are scaled by odd numbers, of which this is half.
DEVICE f16x2 half_odd_scales(u32 fields, u32 d) {
  return (f16x2{fields | constant_pair<1024>().bits} - constant_pair<2047, -1>()) * both_first({d});
}
