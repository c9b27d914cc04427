// IQ1_S and IQ1_M: weight = d * (2 * scale + 1) * (coordinate + 1/8 or - 1/8), with an octet one point of a ternary
// grid.
//
// A slot starts with the 11-bit indices of two runs, which leave the top byte of its third word free.
#pragma once
#include "formats/grid.cuh"

template <class Shape>
struct TernaryGrid : Shape {
  using Slot = typename Shape::Slot;
  using Table = GridTable<codebook::IQ1, Selector>;
  // A level is in 64ths, and a scale is halved.
  static constexpr f32 UNIT = 0x1p-19f;
  static constexpr int TABLE_BYTES = Table::BYTES;

  static DEVICE void load_tables(int thread, int threads) { Table::load(thread, threads); }

 protected:
  static DEVICE void pack_point(Slot& slot, int index, int octet, u32 low_byte, u32 high_bits) {
    Table::put_index(slot.own, (index * 4 + octet) * Table::INDEX_BITS, low_byte | (high_bits & 7) << 8);
  }

  static DEVICE void decode_point(const Slot& slot, int index, int octet, bool down, f16x2 scale, f16x2 (&pairs)[4]) {
    const u32 levels = down ? Selector::levels<codebook::IQ1, 64, -8>() : Selector::levels<codebook::IQ1, 64, 8>();
    Selector::decode(Table::look_up(slot.own, (index * 4 + octet) * Table::INDEX_BITS), levels, 0, scale, pairs);
  }
};

// The free byte has a nibble for each run: its 3-bit scale, then the sign of its eighth. The slots share d.
struct IQ1_S : TernaryGrid<Format<2, 12, 2>> {
  static DEVICE f32 peak(Run run) { return 7.5f * magnitude(run.read_f16(0)); }

  static DEVICE void pack(Run run, int index, f32 gain, Slot& slot) {
    const u32 fields = run.read_u16(34 + run.index * 2);
#pragma unroll
    for (int octet = 0; octet < 4; octet++)
      pack_point(slot, index, octet, run.block[2 + run.index * 4 + octet], fields >> 3 * octet);
    slot.own[2] |= fields >> 12 << (24 + 4 * index);
    slot.shared = f16_bits(run.read_f16(0) * gain);
  }

  static DEVICE void decode(const Slot& slot, int index, int octet, f16x2 (&pairs)[4]) {
    const f16x2 scales = half_odd_scales(field_pair<3>(slot.own[2], 24, 28), slot.shared);
    decode_point(slot, index, octet, slot.own[2] & 1u << (27 + 4 * index), both(scales, index), pairs);
  }
};

// The free byte has the sign of each octet's eighth. Then come two 3-bit scales for each run.
struct IQ1_M : TernaryGrid<WordsAndSixBits<3>> {
  static DEVICE f32 peak(Run run) { return 7.5f * magnitude(read_d(run)); }

  static DEVICE void pack(Run run, int index, f32 gain, Slot& slot) {
#pragma unroll
    for (int octet = 0; octet < 4; octet++) {
      const u32 nibble = run.read_field<4>(32, run.index * 4 + octet);
      pack_point(slot, index, octet, run.block[run.index * 4 + octet], nibble);
      slot.own[2] |= nibble >> 3 << (24 + 4 * index + octet);
    }
    pack_scales(run, read_d(run) * gain, slot, [&](int i) { return run.read_u16(48 + i / 2 * 2) >> i % 2 * 6 & 63; });
  }

  static DEVICE void decode(const Slot& slot, int index, int octet, f16x2 (&pairs)[4]) {
    const f16x2 scales = half_odd_scales(field_pair<3>(twelve_bits(slot), 6 * index, 6 * index + 3), slot.shared);
    decode_point(slot, index, octet, slot.own[2] & 1u << (24 + 4 * index + octet), both(scales, octet / 2), pairs);
  }

 private:
  // The file keeps d in the top nibbles of its last four u16.
  static DEVICE f32 read_d(Run run) {
    u32 bits = 0;
    for (int i = 0; i < 4; i++) bits |= run.read_u16(48 + 2 * i) >> 12 << 4 * i;
    return ggml_cuda_cast<f32>(f16{u16(bits)});
  }
};
