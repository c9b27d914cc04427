// The attention cache. Constants: HEADS, KV_HEADS, HEAD_DIM, PADDED_DIM, and the macro CACHE, one of the structs below.
//
// For each page and key head there is a *sheet* of keys and one of values, each 64 positions of PADDED_DIM. Keys and
// queries keep the two elements of a rotary pair together, which leaves their products as they were. The cache starts
// as zeros and only ever holds finite values, so positions that are masked can be multiplied by zero.
#pragma once
#include "operand.cuh"
#include "reduce.cuh"

constexpr int GROUP_HEADS = HEADS / KV_HEADS, HEAD_PAIRS = PADDED_DIM / 2;

// A sheet is slabs, as in an operand, but with its elements in order.
template <class Pair_>
struct FloatCache {
  using Pair = Pair_;
  static constexpr bool IS_SLABS = true;
  static constexpr int SHEET_BYTES = PAGE_POSITIONS * PADDED_DIM * 2;

  // Gives back what was stored.
  static DEVICE Pair store(u8* sheet, int slot, int pair, f32x2 value) {
    return reinterpret_cast<Pair*>(sheet + chunk_offset(PAGE_POSITIONS, slot, pair / 4))[pair % 4] =
               ggml_cuda_cast<Pair>(value);
  }

  static DEVICE Packed<Pair, 4> load(const u8* sheet, int slot, int chunk) {
    return *reinterpret_cast<const Packed<Pair, 4>*>(sheet + chunk_offset(PAGE_POSITIONS, slot, chunk));
  }
};

// A sheet is rows of 8-bit codes plus 128, then an f16 scale for every 32 of them.
struct Q8Cache {
  using Pair = f16x2;
  static constexpr bool IS_SLABS = false;
  static constexpr int CODE_BYTES = PAGE_POSITIONS * PADDED_DIM, SHEET_BYTES = CODE_BYTES + CODE_BYTES / 16;

  // Neighbouring threads store neighbouring pairs, 32 threads at a time.
  static DEVICE Pair store(u8* sheet, int slot, int pair, f32x2 value) {
    const f32 peak = reduce_lanes<1, 16>(fmaxf(magnitude(value.x), magnitude(value.y)), Largest{});
    // 127 times the next f16 after 515.5 would overflow.
    const f16 scale = ggml_cuda_cast<f16>(fminf(peak / 127, 515.5f));
    const f32 step = fmaxf(ggml_cuda_cast<f32>(scale), 1e-30f);
    const auto code = [&](f32 x) { return u32(fminf(fmaxf(rintf(x / step), -127), 127) + 128); };
    const u32 codes = code(value.x) | code(value.y) << 8, element = slot * PADDED_DIM + pair * 2;
    *reinterpret_cast<u16*>(sheet + element) = codes;
    if (pair % 16 == 0) reinterpret_cast<f16*>(sheet + CODE_BYTES)[element / 32] = scale;
    return decode(codes, 0, scale);
  }

  // One chunk, as it is stored.
  struct Codes {
    Packed<u32, 2> words;
    f16 scale;
  };

  static DEVICE Codes fetch(const u8* sheet, int slot, int chunk) {
    const int element = slot * PADDED_DIM + chunk * 8, block = slot * (PADDED_DIM / 32) + u32(chunk) / 4;
    return {*reinterpret_cast<const Packed<u32, 2>*>(sheet + element),
            reinterpret_cast<const f16*>(sheet + CODE_BYTES)[block]};
  }

  static DEVICE Packed<Pair, 4> decode(const Codes& codes) {
    const auto pair = [&](int i) { return decode(codes.words.at[i / 2], i % 2, codes.scale); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  static DEVICE Packed<Pair, 4> load(const u8* sheet, int slot, int chunk) { return decode(fetch(sheet, slot, chunk)); }

 private:
  // Under the upper byte of 1,024, a code reads as 1,024 more than itself.
  static DEVICE Pair decode(u32 codes, int pair, f16 scale) {
    const f16x2 raised{pick_bytes(codes, constant_pair<1024>().bits, pair ? 0x5352 : 0x5150)};
    return (raised - constant_pair<1024 + 128>()) * both_first({scale.bits});
  }
};

using Cache = CACHE;
using Pair = Cache::Pair;

// A page's sheet of keys. Its values follow.
DEVICE u8* sheet_of(const AttentionArgs& attention, u32 page, int kv_head) {
  return attention.cache + (u64(page) * KV_HEADS + kv_head) * (2 * Cache::SHEET_BYTES);
}
