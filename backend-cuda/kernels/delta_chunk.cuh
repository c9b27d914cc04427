// The chunked form of a delta net: what `delta_chunks.cu` leaves in scratch memory for `delta_scan.cu`.
//
// Queries and keys are brought to unit length, and the rest of their size moves into each row's factors. With S the
// state before a chunk, rows i and j of the chunk, and d(i, j) the share of row j's write that is left at row i:
//
//   R = value * V - recall * K S           what each row would write if it were the first
//   A(i, j) = strength(i) K(i)·K(j)        for j < i: how earlier writes change it
//   results = query * (kept * Q S + M R)   where M = d * (Q Kᵀ for j <= i) (1 + A)⁻¹
//   next S  = kept(last) * S + W R         where W = d(last, j) * Kᵀ (1 + A)⁻¹
//
// Here * goes element by element. The true writes can cancel, as when a key is repeated, so they are never made: M and
// W are solved for in twice the precision of f16, and only then rounded.
//
// Matrices are f16, in the slabs of `operand.cuh`. Constants: KEY_RECORD_BYTES, HEAD_RECORD_BYTES.
#pragma once
#include "delta_net.cuh"
#include "wgmma.cuh"

static_assert(CHUNK_ROWS == SLAB_COLUMNS && KEY_DIM == 128 && VALUE_DIM == 128);
constexpr int SLAB_BYTES = CHUNK_ROWS * SLAB_ROW_BYTES;
// Tiles of 16 in a chunk's rows, and in a key.
constexpr int ROW_TILES = CHUNK_ROWS / 16, KEY_TILES = KEY_DIM / 16;
// A head's values are scanned in shares of this many columns.
constexpr int SHARE_COLUMNS = 64, SHARES = VALUE_DIM / SHARE_COLUMNS;

// M, W and `kept` are at most one, and are stored times this, so that f16 holds what has nearly faded.
constexpr f32 PRODUCT_GAIN = 0x1p15f;

// For one key head. Each has a row for each of the chunk's.
struct KeyRecord {
  u8 keys[2 * SLAB_BYTES], queries[2 * SLAB_BYTES];
};

// The factors of two neighbouring rows.
struct RowFactors {
  Quad value_and_recall[CHUNK_ROWS / 2], kept_and_query[CHUNK_ROWS / 2];
};

// W, M and the factors.
struct Products {
  u8 writes[KEY_DIM * SLAB_ROW_BYTES], reads[SLAB_BYTES];
  RowFactors factors;
};

// Each row has its own power of two. A word holds one column of two neighbouring rows.
struct ValueShare {
  f16x2 words[CHUNK_ROWS / 2 * SHARE_COLUMNS];

  // Swizzled, so that a fragment's four pairs of rows lie in different banks.
  static DEVICE int index(int row_pair, int column) { return row_pair * SHARE_COLUMNS + (column ^ row_pair % 4 * 8); }
};

struct alignas(16) Summary {
  // The largest magnitude in `value * V`, and the last row's `kept`.
  u32 peak;
  f32 kept;
};

// For one value head.
struct alignas(128) HeadRecord {
  Products products;
  ValueShare values[SHARES];
  Summary summary;
};

struct ChunkRecord {
  KeyRecord key_heads[KEY_HEADS];
  HeadRecord heads[VALUE_HEADS];
};
static_assert(sizeof(KeyRecord) == KEY_RECORD_BYTES && sizeof(HeadRecord) == HEAD_RECORD_BYTES);

DEVICE ChunkRecord& record_of(const DeltaArgs& args, int chunk) {
  return reinterpret_cast<ChunkRecord*>(args.scratch)[chunk];
}

// Of a warp's sums for a tile of 16 by 16, a thread has 8. These are the row and column of its first, and how far
// from there the others lie. Kept apart, the distances end up as constants in addresses.
DEVICE int lane_row() { return lane_index() / 4; }
DEVICE int lane_column() { return lane_index() % 4 * 2; }
DEVICE constexpr int rows_down(int sum) { return sum / 2 % 2 * 8; }
DEVICE constexpr int columns_across(int sum) { return sum % 2 + sum / 4 * 8; }

// A tile's sums as the left operand of another product.
DEVICE FragmentA narrowed(const f32* sums) {
  FragmentA a;
#pragma unroll
  for (int i = 0; i < 4; i++) a.blocks[i] = ggml_cuda_cast<f16x2>(f32x2{sums[2 * i], sums[2 * i + 1]}).bits;
  return a;
}

// The address that a lane gives to load a tile of slabs with ROWS rows. The blocks come down the tile first, as a left
// operand's do, or else ACROSS it first.
template <bool ACROSS, int ROWS = CHUNK_ROWS>
DEVICE u32 tile_address(u32 slabs, int row_tile, int column_tile) {
  const int lane = lane_index(), down = ACROSS ? lane / 16 : lane / 8 % 2, across = ACROSS ? lane / 8 % 2 : lane / 16;
  return slabs + row_tile * 16 * SLAB_ROW_BYTES + chunk_offset(ROWS, down * 8 + lane % 8, column_tile * 2 + across);
}

// A tile's sums += a * b, where b's first two blocks make the first eight columns.
DEVICE void add_product(f32* sums, const FragmentA& a, const FragmentA& b) {
  mma(sums, a, b.blocks[0], b.blocks[1]);
  mma(sums + 4, a, b.blocks[2], b.blocks[3]);
}
