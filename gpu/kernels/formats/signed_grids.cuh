// The IQ2 and IQ3 formats: weight = d * (2 * scale + 1) / DIVISOR * sign * coordinate, with magnitudes from a grid.
#pragma once
#include "formats/grid.cuh"

// An octet is one point. Its signs join the selector, and so choose between the levels and their negatives.
template <class Book>
struct WholeOctets {
  using Table = GridTable<Book, Selector>;
  static constexpr int POINTS = 1, FACTOR = 2;

  static DEVICE int sign_nibble(int i) { return i; }

  static DEVICE void decode(const u32 (&entries)[1], u32 signs, int octet, f16x2 scale, f16x2 (&pairs)[4]) {
    const u32 negatives = rotate_right(signs, octet - 2) & 0x44444444;
    Selector::decode(entries[0] | negatives, in_register(Selector::levels<Book, FACTOR>()),
                     Selector::levels<Book, -FACTOR>(), scale, pairs);
  }
};

// An octet is two points, each an entry of four bytes. A byte of signs above each makes it a signed subnormal.
template <class Book>
struct HalfOctets {
  using Table = GridTable<Book, HalfOctets>;
  static constexpr int POINTS = 2, FACTOR = Book::level(7) < 16 ? 16 : 4;

  static DEVICE u32 from(u32 packed) {
    constexpr u32 LOW = levels(0), HIGH = levels(4);
    return pick_bytes(LOW, HIGH, packed);
  }

  static DEVICE int sign_nibble(int i) { return i % 4 * 2 + i / 4; }

  static DEVICE void decode(const u32 (&entries)[2], u32 signs, int octet, f16x2 scale, f16x2 (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32 tops = signs << (7 - octet - i / 2 * 4) & 0x80808080;
      pairs[i] = f16x2{pick_bytes(entries[i / 2], tops, i % 2 ? 0x7362 : 0x5140)} * scale;
    }
  }

 private:
  static HOST_DEVICE constexpr u32 levels(int first) {
    u32 bytes = 0;
    for (int i = 0; i < 4; i++) bytes |= u32(Book::level(first + i) * FACTOR) << 8 * i;
    return bytes;
  }
};

// A slot is a word of signs for each of two runs, then their indices, then their 4-bit scales. The slots share d.
//
// Octet o has bit o of each nibble of signs. Where the file stores seven signs of an even eight, the word has seven
// nibbles of running parities, from which one shift and one XOR give all eight. Its top nibble is then the run's first
// scale.
template <class File>
struct SignedGrid : Format<2, (File::BLOCK_BYTES - 2) / 4, 2> {
  using Slot = typename SignedGrid::Format::Slot;
  using Octets = typename File::Octets;
  using Table = typename Octets::Table;
  static constexpr f32 UNIT = 0x1p-25f * Octets::FACTOR * File::DIVISOR;
  static constexpr int TABLE_BYTES = Table::BYTES;

  static DEVICE void load_tables(int thread, int threads) { Table::load(thread, threads); }

  static DEVICE f32 peak(Run run) { return 15.5f * magnitude(run.read_f16(0)); }

  static DEVICE void pack(Run run, int index, f32 gain, Slot& slot) {
    u32 signs = 0;
    for (int octet = 0; octet < 4; octet++) {
      u32 byte = File::signs(run, octet);
      for (int i = 0; i < 7 && File::EVEN_SIGNS; i++) byte ^= (byte >> i & 1) << 7;
      for (int i = 0; i < 8; i++) signs |= (byte >> i & 1) << (4 * Octets::sign_nibble(i) + octet);
    }
    for (int distance = 4; distance < 32 && File::EVEN_SIGNS; distance *= 2) signs ^= signs << distance;
    slot.own[index] |= signs;
#pragma unroll
    for (int i = 0; i < POINTS; i++) Table::put_index(slot.own, index_at(index, i), File::index(run, i));
#pragma unroll
    for (int i = 0; i < File::SCALES; i++)
      slot.own[scale_at(index, i) / 32] |= File::scale(run, i) << scale_at(index, i) % 32;
    slot.shared = f16_bits(run.read_f16(0) * gain);
  }

  static DEVICE void decode(const Slot& slot, int index, int octet, f16x2 (&pairs)[4]) {
    const u32 stored = slot.own[index], signs = File::EVEN_SIGNS ? (stored & 0x0fffffff) ^ stored << 4 : stored;
    u32 entries[Octets::POINTS];
#pragma unroll
    for (int i = 0; i < Octets::POINTS; i++)
      entries[i] = Table::look_up(slot.own, index_at(index, octet * Octets::POINTS + i));
    // The two runs' scales are made together.
    const auto field = [&](int index) {
      const int at = scale_at(index, octet * File::SCALES / 4);
      return slot.own[at / 32] >> at % 32 & 15;
    };
    Octets::decode(entries, signs, octet, both(half_odd_scales(field(0) | field(1) << 16, slot.shared), index), pairs);
  }

 private:
  static constexpr int POINTS = 4 * Octets::POINTS;

  static DEVICE int index_at(int index, int point) { return 64 + (index * POINTS + point) * Table::INDEX_BITS; }

  static DEVICE int scale_at(int index, int which) {
    const int after_indices = which - File::EVEN_SIGNS;
    return after_indices < 0 ? index * 32 + 28 : index_at(2, 0) + (after_indices * 2 + index) * 4;
  }
};

// A File has SCALES scales a run, and reads a run's indices, an octet's signs and a scale.

// Where a run has a word of four sets of seven signs and then its scale, every STRIDE bytes from FIRST.
template <int FIRST, int STRIDE>
struct SignsAndScale {
  static constexpr int SCALES = 1;
  static constexpr bool EVEN_SIGNS = true;
  static DEVICE u32 signs(Run run, int octet) { return run.read_u32(FIRST + run.index * STRIDE) >> 7 * octet & 127; }
  static DEVICE u32 scale(Run run, int) { return run.read_u32(FIRST + run.index * STRIDE) >> 28; }
};

struct Iq2XxsFile : SignsAndScale<6, 8> {
  using Octets = WholeOctets<codebook::IQ2_XXS>;
  static constexpr int BLOCK_BYTES = 66, DIVISOR = 8;
  static DEVICE u32 index(Run run, int i) { return run.block[2 + run.index * 8 + i]; }
};

struct Iq2XsFile {
  using Octets = WholeOctets<codebook::IQ2_XS>;
  static constexpr int BLOCK_BYTES = 74, DIVISOR = 8, SCALES = 2;
  static constexpr bool EVEN_SIGNS = true;
  static DEVICE u32 index(Run run, int i) { return run.read_u16(2 + run.index * 8 + i * 2) & 511; }
  static DEVICE u32 signs(Run run, int octet) { return run.read_u16(2 + run.index * 8 + octet * 2) >> 9; }
  static DEVICE u32 scale(Run run, int which) { return run.read_field<4>(66, run.index * 2 + which); }
};

struct Iq2SFile {
  using Octets = WholeOctets<codebook::IQ2_S>;
  static constexpr int BLOCK_BYTES = 82, DIVISOR = 8, SCALES = 2;
  static constexpr bool EVEN_SIGNS = false;
  static DEVICE u32 index(Run run, int i) {
    return run.block[2 + run.index * 4 + i] | run.read_field<2>(66 + run.index, i) << 8;
  }
  static DEVICE u32 signs(Run run, int octet) { return run.block[34 + run.index * 4 + octet]; }
  static DEVICE u32 scale(Run run, int which) { return run.read_field<4>(74 + run.index, which); }
};

struct Iq3XxsFile : SignsAndScale<66, 4> {
  using Octets = HalfOctets<codebook::IQ3_XXS>;
  static constexpr int BLOCK_BYTES = 98, DIVISOR = 4;
  static DEVICE u32 index(Run run, int i) { return run.block[2 + run.index * 8 + i]; }
};

struct Iq3SFile {
  using Octets = HalfOctets<codebook::IQ3_S>;
  static constexpr int BLOCK_BYTES = 110, DIVISOR = 1, SCALES = 1;
  static constexpr bool EVEN_SIGNS = false;
  static DEVICE u32 index(Run run, int i) {
    return run.block[2 + run.index * 8 + i] | run.read_field<1>(66 + run.index, i) << 8;
  }
  static DEVICE u32 signs(Run run, int octet) { return run.block[74 + run.index * 4 + octet]; }
  static DEVICE u32 scale(Run run, int) { return run.read_field<4>(106, run.index); }
};

using IQ2_XXS = SignedGrid<Iq2XxsFile>;
using IQ2_XS = SignedGrid<Iq2XsFile>;
using IQ2_S = SignedGrid<Iq2SFile>;
using IQ3_XXS = SignedGrid<Iq3XxsFile>;
using IQ3_S = SignedGrid<Iq3SFile>;
