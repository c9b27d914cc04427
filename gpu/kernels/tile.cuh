// How a matrix lies on the device. One copy serves every matmul skeleton and the embedding lookup.
//
// A *strip* is 16 rows, stored as *tiles* of 256 columns. A tile is an upper and a lower half of 8 rows each, whose
// formats may differ: the even and odd rows of a plain matrix, or the rows of a gate and of its up matrix. A half is
// one or two *packets* of 32 slots. Lane 4g + t takes the slot of row g that holds run t of each *span* of 128 columns,
// which makes its weights that lane's share of a matrix instruction's operand A.
//
// A packet is split into planes of 16, 8, 4, 2 and 1 bytes a slot, so that neighbouring lanes load neighbouring bytes.
// The last tile of a row may have fewer than 8 runs, and stores only those.
#pragma once
#include "formats/format.cuh"

constexpr int SPAN_COLUMNS = 128, TILE_COLUMNS = 256, TILE_RUNS = 8;

// The runs that a tile of a row of `columns` has.
DEVICE int runs_in_tile(int columns, int tile) {
  return smaller(divide_up(columns, RUN_COLUMNS) - tile * TILE_RUNS, TILE_RUNS);
}

template <class Format>
struct HalfTile {
  using Slot = typename Format::Slot;
  static constexpr int PACKETS = 2 / Format::RUNS;

  static HOST_DEVICE constexpr int bytes(int runs) {
    return packet_bytes(slots(runs, 0)) + (PACKETS == 2 ? packet_bytes(slots(runs, 1)) : 0);
  }

  // A slot that the tile lacks is zero.
  static DEVICE Slot load(const u8* half, int runs, int packet, int lane) {
    Slot slot{};
    slot.place = lane % 4;
    visit(half, runs, packet, lane, slot, [](auto& words, const u8* at, auto stored) {
      stored = *reinterpret_cast<const decltype(stored)*>(at);
      for (int i = 0; i < sizeof(stored) / sizeof(stored.at[0]); i++) words.put(i, stored.at[i]);
    });
    return slot;
  }

  static DEVICE void store(u8* half, int runs, int packet, int lane, Slot slot) {
    visit(half, runs, packet, lane, slot, [](auto& words, u8* at, auto stored) {
      for (int i = 0; i < sizeof(stored) / sizeof(stored.at[0]); i++) stored.at[i] = words.get(i);
      *reinterpret_cast<decltype(stored)*>(at) = stored;
    });
  }

 private:
  // A slot's words, from some byte on.
  struct Words {
    u32* first;
    int shift;
    DEVICE void put(int i, u32 value) { first[i] |= value << shift; }
    DEVICE u32 get(int i) const { return first[i] >> shift; }
  };

  static HOST_DEVICE constexpr int slots(int runs, int packet) {
    return PACKETS == 1 ? 4 : smaller(larger(runs - 4 * packet, 0), 4);
  }

  static HOST_DEVICE constexpr int shared_bytes(int slots) {
    return divide_up(slots, Format::SHARERS) * Format::SHARED;
  }

  static HOST_DEVICE constexpr int packet_bytes(int slots) {
    return round_up(8 * (slots * Format::OWN + shared_bytes(slots)), 16);
  }

  template <int BYTES>
  static DEVICE auto plane_type() {
    if constexpr (BYTES >= 4) {
      return Packed<u32, BYTES / 4>{};
    } else if constexpr (BYTES == 2) {
      return Packed<u16, 1>{};
    } else {
      return Packed<u8, 1>{};
    }
  }

  template <int DONE, class Byte, class Move>
  static DEVICE void visit_planes(Byte* packet, int slots, int lane, Slot& slot, Move move) {
    constexpr int LEFT = Format::OWN - DONE, BYTES = LEFT >= 16  ? 16
                                                     : LEFT >= 8 ? 8
                                                     : LEFT >= 4 ? 4
                                                     : LEFT >= 2 ? 2
                                                                 : 1;
    if constexpr (LEFT > 0) {
      Words words{slot.own + DONE / 4, DONE % 4 * 8};
      move(words, packet + 8 * slots * DONE + (slots == 4 ? lane : lane / 4 * slots + lane % 4) * BYTES,
           plane_type<BYTES>());
      visit_planes<DONE + BYTES>(packet, slots, lane, slot, move);
    } else if constexpr (Format::SHARED > 0) {
      Words words{&slot.shared, 0};
      const int offset = lane / 4 * shared_bytes(slots) + lane % 4 / Format::SHARERS * Format::SHARED;
      move(words, packet + 8 * slots * DONE + offset, plane_type<Format::SHARED>());
    }
  }

  // Calls move(words, address, type) for each plane of a lane's slot. Whole packets get constant offsets.
  template <class Byte, class Move>
  static DEVICE void visit(Byte* half, int runs, int packet, int lane, Slot& slot, Move move) {
    Byte* start = half + packet * packet_bytes(4);
    if (slots(runs, packet) == 4) {
      visit_planes<0>(start, 4, lane, slot, move);
    } else if (lane % 4 < slots(runs, packet)) {
      visit_planes<0>(start, slots(runs, packet), lane, slot, move);
    }
  }
};

// One lane's weights of a tile, in registers. If RAGGED, a row's last tile is short.
template <class Upper, class Lower, bool RAGGED>
struct Tile {
  // The last span for which `load` reads memory.
  static constexpr int LAST_SPAN_LOADED = Upper::RUNS == 2 && Lower::RUNS == 2 ? 0 : 1;
  static constexpr bool HAS_DECODED_HALF = Upper::IS_DECODED || Lower::IS_DECODED;

  typename Upper::Slot upper;
  typename Lower::Slot lower;

  static DEVICE int runs(int columns, int tile) { return RAGGED ? runs_in_tile(columns, tile) : TILE_RUNS; }

  static DEVICE void load_tables(int thread, int threads) {
    Upper::load_tables(thread, threads);
    if constexpr (!SAME_TYPE<Upper, Lower>) Lower::load_tables(thread, threads);
  }

  static DEVICE int bytes(int runs) { return HalfTile<Upper>::bytes(runs) + HalfTile<Lower>::bytes(runs); }

  // Spans are loaded in order.
  DEVICE void load(const u8* tile, int runs, int span, int lane) {
    if (span % Upper::RUNS == 0) upper = HalfTile<Upper>::load(tile, runs, span, lane);
    if (span % Lower::RUNS == 0) lower = HalfTile<Lower>::load(tile + HalfTile<Upper>::bytes(runs), runs, span, lane);
  }

  DEVICE void decode(int span, int octet, f16x2 (&upper_pairs)[4], f16x2 (&lower_pairs)[4]) const {
    Upper::decode(upper, span % Upper::RUNS, octet, upper_pairs);
    Lower::decode(lower, span % Lower::RUNS, octet, lower_pairs);
  }
};

// The kinds of tile among the matrices of one launch.
template <class First, class... Rest>
struct TileKinds {
  // Calls use(tile) with an empty tile of the kind at `index`.
  template <class Use>
  static DEVICE void with(int index, Use use) {
    if constexpr (sizeof...(Rest) > 0) {
      if (index > 0) return TileKinds<Rest...>::with(index - 1, use);
    }
    use(First{});
  }

  static DEVICE void load_tables(int thread, int threads) {
    First::load_tables(thread, threads);
    (Rest::load_tables(thread, threads), ...);
  }
};
