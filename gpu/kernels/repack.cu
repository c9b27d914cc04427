// Moves rows from the file's layout into tiles. Constants: THREADS, Source, BLOCK_COLUMNS, BLOCK_BYTES.
//
// A block takes one half of one strip. It reads the rows twice: for the gain of each, then to pack them.
#include "matrix.cuh"
#include "operand.cuh"

using Half = HalfTile<Source>;

static_assert(THREADS == 8 * 32, "32 threads gather each of a block's rows");

// Undoes the interleaving of a row that comes from the CPU backend's own copy.
DEVICE void gather_row(const Piece& piece, int row, int lane) {
  const int row_bytes = piece.columns / BLOCK_COLUMNS * BLOCK_BYTES, member = row % piece.lanes;
  const u8* __restrict__ set = piece.sets + u64(row - member) * row_bytes;
  const u32* __restrict__ places = piece.places;
  u8* __restrict__ to = piece.source + u64(row) * row_bytes;
#pragma unroll 8
  for (int byte = lane; byte < row_bytes; byte += 32) {
    const u32 place = places[byte];
    to[byte] = set[(place & 0x3fffffff) + (member << (place >> 30))];
  }
}

KERNEL(RepackArgs, THREADS) {
  __shared__ u32 peaks[8];
  __shared__ f32 squares[8][THREADS / 8];
  const Piece piece = args.pieces[blockIdx.y];
  const Matrix& matrix = piece.matrix;
  const int lane = threadIdx.x % 32, group = threadIdx.x / 32, line = lane / 4, sharer = group * 4 + lane % 4;
  const int half = piece.gated ? piece.half : blockIdx.x % 2, own_strip = piece.gated ? blockIdx.x : blockIdx.x / 2;
  const auto row_of = [&](int line) {
    return piece.gated ? column_of(own_strip, line) : own_strip * 16 + line * 2 + half;
  };
  const int strip = piece.first_strip + own_strip, row = row_of(line);
  const int runs = row < piece.rows ? divide_up(piece.columns, RUN_COLUMNS) : 0;
  const auto run_at = [&](int run) {
    const int column = run * RUN_COLUMNS;
    return Run{piece.source + (u64(row) * (piece.columns / BLOCK_COLUMNS) + column / BLOCK_COLUMNS) * BLOCK_BYTES,
               column % BLOCK_COLUMNS / RUN_COLUMNS, smaller(piece.columns - column, RUN_COLUMNS)};
  };

  if (piece.sets && row_of(group) < piece.rows) gather_row(piece, row_of(group), lane);
  Source::load_tables(threadIdx.x, THREADS);
  if (threadIdx.x < 8) peaks[threadIdx.x] = 0;
  __syncthreads();
  u32 peak = 0;
  for (int run = sharer; run < runs; run += THREADS / 8) peak = larger(peak, magnitude_bits(Source::peak(run_at(run))));
  atomicMax(&peaks[line], peak);
  __syncthreads();
  const f32 gain = gain_to_fit_f16(peaks[line]);

  f32 square = 0;
  for (int packet = group; packet * 4 * Source::RUNS * RUN_COLUMNS < piece.columns; packet += THREADS / 32) {
    Source::Slot slot{};
#pragma unroll
    for (int index = 0; index < Source::RUNS; index++) {
      const int run = (packet * Source::RUNS + index) * 4 + lane % 4;
      if (run < runs) Source::pack(run_at(run), index, gain, slot);
#pragma unroll
      for (int octet = 0; octet < 4; octet++) {
        f16x2 pairs[4];
        Source::decode(slot, index, octet, pairs);
        for (const f16x2 pair : pairs) {
          const f32x2 weights = ggml_cuda_cast<f32x2>(pair);
          square += weights.x * weights.x + weights.y * weights.y;
        }
      }
    }
    // The lower half ends where the tile does.
    const int tile = packet / Half::PACKETS, tile_runs = runs_in_tile(piece.columns, tile);
    u8* start = tile_of(matrix, strip, tile) + (half ? bytes_of(matrix, tile) - Half::bytes(tile_runs) : 0);
    Half::store(start, tile_runs, packet % Half::PACKETS, lane, slot);
  }

  squares[line][sharer] = square;
  __syncthreads();
  if (sharer != 0) return;
  f32 factor = runs ? piece.scale * inverse_gain(gain) / Source::UNIT : 0;
  // Some decoders read a NaN as a number, which must not hide it.
  if (peaks[line] > magnitude_bits(infinity())) factor = bit_cast<f32>(peaks[line]);
  reinterpret_cast<f32*>(matrix.factors)[(strip * 8 + line) * 2 + half] = factor;
  square = 0;
  for (const f32 part : squares[line]) square += part;
  atomicMax(reinterpret_cast<u32*>(matrix.longest_rows) + half, magnitude_bits(sqrtf(square) * factor));
}
