// What a weight format provides, and the parts that formats share.
//
// A *run* is 32 neighbouring weights of one row, and an *octet* a quarter of a run. Every 128 * RUNS columns of a row
// make four *slots*: the one at place p holds run p, and run 4 + p if RUNS is 2. It has OWN bytes, and sees SHARED
// bytes that are common to SHARERS neighbours. A format knows nothing of lanes: tile.cuh decides who gets which slot.
// It is a struct with
//
//   RUNS, OWN, SHARED, SHARERS   1 or 2; any size; 0, 2 or 4; 4 or 2
//   UNIT                decoded weights are the file's, times the row's gain, times UNIT
//   peak(run)           the largest magnitude that `decode` would hold in an f16 for this run, at a gain of 1
//   pack(run, index, gain, slot)         adds the run to a zeroed slot as its run `index`, scales times `gain`
//   decode(slot, index, octet, pairs)    eight weights of that run, in order
//   load_tables(thread, threads)         fills TABLE_BYTES of shared memory; a barrier must follow before any `decode`
//
// The gain is a power of two for each row, which puts its peak just under the top of f16. A slot of zero bits must
// decode to zeros. `index` and `octet` are constants once loops are unrolled, so work that octets share is done once.
#pragma once
#include "platform.cuh"

constexpr int RUN_COLUMNS = 32;

// A run as the file stores it.
struct Run {
  const u8* block;  // of any alignment
  int index;        // among the block's runs
  int length;       // below 32 only at the end of a row of floats

  DEVICE u32 read_u16(int offset) const { return block[offset] | u32(block[offset + 1]) << 8; }
  DEVICE u32 read_u32(int offset) const { return read_u16(offset) | read_u16(offset + 2) << 16; }
  DEVICE f32 read_f16(int offset) const { return ggml_cuda_cast<f32>(f16{u16(read_u16(offset))}); }

  // Field `i` of an array that starts at `offset`. Fields 0 to STRIDE - 1 take the lowest bits of as many bytes, the
  // next STRIDE fields the next bits, and so on until those bytes are full.
  template <int BITS, int STRIDE = 1>
  DEVICE u32 read_field(int offset, u32 i) const {
    const u32 bit = i / STRIDE * BITS;
    return block[offset + bit / 8 * STRIDE + i % STRIDE] >> bit % 8 & ((1 << BITS) - 1);
  }

  // The place in the block of the run's weight `i`.
  DEVICE u32 column(int i) const { return index * RUN_COLUMNS + i; }
};

template <int RUNS_, int OWN_, int SHARED_, int SHARERS_ = 4>
struct Format {
  static constexpr int RUNS = RUNS_, OWN = OWN_, SHARED = SHARED_, SHARERS = SHARERS_, TABLE_BYTES = 0;
  // Whether `decode` only hands on the slot's words.
  static constexpr bool IS_DECODED = false;
  struct Slot {
    u32 own[divide_up(OWN, 4)];
    u32 shared;
    int place;  // not stored
  };

  static DEVICE void load_tables(int, int) {}
};

// A block of 256 whose runs have WORDS / 2 words and six more bits each. To waste nothing, a slot owns eight of its
// twelve odd bits, and the others are a nibble of the shared word, above the block's f16 scale.
template <int WORDS>
struct WordsAndSixBits : Format<2, 4 * WORDS + 1, 4> {
  using Slot = typename WordsAndSixBits::Format::Slot;

  // six_bits(i) gives those of the block's run i.
  template <class SixBits>
  static DEVICE void pack_scales(Run run, f32 scale, Slot& slot, SixBits six_bits) {
    slot.place = run.index % 4;
    slot.own[WORDS] = six_bits(slot.place) | (six_bits(4 + slot.place) & 3) << 6;
    slot.shared = ggml_cuda_cast<f16>(scale).bits;
    for (int place = 0; place < 4; place++) slot.shared |= six_bits(4 + place) >> 2 << (16 + 4 * place);
  }

  // The six bits of each run, under bits of no meaning.
  static DEVICE u32 twelve_bits(const Slot& slot) {
    return slot.own[WORDS] | (slot.shared >> (8 + 4 * slot.place) & ~0xffu);
  }
};

DEVICE u32 f16_bits(f32 value) { return ggml_cuda_cast<f16>(value).bits; }

// The bits of count * 2^exponent as an f16, which must hold it exactly.
HOST_DEVICE constexpr u32 exact_f16(int count, int exponent = 0) {
  if (count == 0) return 0;
  u32 fraction = count < 0 ? -count : count;
  for (; fraction < 0x400 && exponent > -24; exponent--) fraction *= 2;
  return (count < 0 ? 0x8000 : 0) | (((exponent + 24) << 10) + fraction);
}

template <int COUNT, int EXPONENT = 0>
DEVICE f16x2 constant_pair() {
  constexpr u32 BITS = exact_f16(COUNT, EXPONENT) * 0x10001;
  return {BITS};
}

// Two integers below 1,024, one in each half of `fields`, each less BIAS.
template <int BIAS = 0>
DEVICE f16x2 integer_pair(u32 fields) {
  return f16x2{fields | constant_pair<1024>().bits} - constant_pair<1024 + BIAS>();
}

DEVICE u32 rotate_right(u32 word, int distance) { return funnel_shift(word, word, distance & 31); }

// Two fields of a word, as the halves of another.
template <int BITS>
DEVICE u32 field_pair(u32 word, int first, int second) {
  constexpr u32 MASK = (1u << BITS) - 1;
  return (word >> first & MASK) | ((second < 16 ? word << (16 - second) : word >> (second - 16)) & MASK << 16);
}

// Bytes 2 * which and 2 * which + 1 of a word, as the halves of another.
DEVICE u32 byte_pair(u32 word, int which) { return pick_bytes(word, 0, which ? 0x4342 : 0x4140); }

// The first or second value of a pair, in both halves.
DEVICE f16x2 both(f16x2 pair, int which) { return which ? both_second(pair) : both_first(pair); }

// (byte - 128) * 2^-24 * scale, for the eight bytes of two words. A lone byte, read as an f16, is that subnormal.
DEVICE void decode_centred_bytes(const u32 (&words)[2], f16x2 scale, f16x2 (&pairs)[4]) {
  const f16x2 offset = scale * constant_pair<-128, -24>();
#pragma unroll
  for (int i = 0; i < 4; i++) pairs[i] = multiply_add({byte_pair(words[i / 2], i % 2)}, scale, offset);
}
