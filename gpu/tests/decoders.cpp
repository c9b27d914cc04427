// decoders TYPE COLUMNS BLOCK_COLUMNS BLOCK_BYTES TILE_BYTES STRIP_BYTES
//
// Packs up to 16 rows from standard input into a strip, as repack.cu does, and decodes it as a matmul does. For each of
// the 16 rows it writes f32: the peak, the gain, the unit, and the weights of whole tiles.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "tile.cuh"
#include "types.cuh"

struct alignas(16) Chunk {
  u8 bytes[16];
};

struct Strip {
  static constexpr int ROWS = 16, HEADER = 3, GUARD = 4096;
  static constexpr u8 POISON = 0xff;

  int columns, block_columns, block_bytes, tile_bytes, strip_bytes;
  int tiles = divide_up(columns, TILE_COLUMNS);
  std::vector<Chunk> memory = std::vector<Chunk>((strip_bytes + GUARD) / sizeof(Chunk));
  std::vector<f32> output = std::vector<f32>(ROWS * (HEADER + tiles * TILE_COLUMNS));

  u8* tile_at(int tile) { return reinterpret_cast<u8*>(memory.data()) + tile * tile_bytes; }
  f32* output_of(int row) { return &output[row * output.size() / ROWS]; }

  // A row past the end of the input is left as zero slots.
  template <class Source>
  void pack(int row) {
    using Half = HalfTile<Source>;
    std::vector<u8> blocks(columns / block_columns * block_bytes);
    const int runs = std::fread(blocks.data(), blocks.size(), 1, stdin) ? divide_up(columns, RUN_COLUMNS) : 0;
    const auto run_at = [&](int run) {
      const int column = run * RUN_COLUMNS;
      return Run{&blocks.at(column / block_columns * block_bytes), column % block_columns / RUN_COLUMNS,
                 smaller(columns - column, RUN_COLUMNS)};
    };
    u32 peak = 0;
    for (int run = 0; run < runs; run++) peak = larger(peak, magnitude_bits(Source::peak(run_at(run))));
    f32* header = output_of(row);
    header[0] = bit_cast<f32>(peak), header[1] = gain_to_fit_f16(peak), header[2] = Source::UNIT;

    for (int packet = 0; packet * 4 * Source::RUNS * RUN_COLUMNS < columns; packet++) {
      const int tile = packet / Half::PACKETS, tile_runs = runs_in_tile(columns, tile);
      for (int place = 0; place < 4; place++) {
        typename Source::Slot slot{};
        for (int index = 0; index < Source::RUNS; index++) {
          const int run = (packet * Source::RUNS + index) * 4 + place;
          if (run < runs) Source::pack(run_at(run), index, header[1], slot);
        }
        Half::store(tile_at(tile) + row % 2 * Half::bytes(tile_runs), tile_runs, packet % Half::PACKETS,
                    row / 2 * 4 + place, slot);
      }
    }
  }

  template <class Weights>
  void decode(Weights weights, int tile, int lane) {
    for (int span = 0; span < 2; span++) {
      weights.load(tile_at(tile), weights.runs(columns, tile), span, lane);
      for (int octet = 0; octet < 4; octet++) {
        f16x2 pairs[2][4];
        weights.decode(span, octet, pairs[0], pairs[1]);
        const int column = tile * TILE_COLUMNS + span * SPAN_COLUMNS + lane % 4 * RUN_COLUMNS + octet * 8;
        for (int i = 0; i < 8; i++) {
          const f32x2 pair = ggml_cuda_cast<f32x2>(pairs[i / 4][i % 4]);
          f32* to = output_of(lane / 4 * 2 + i / 4) + HEADER + column + i % 4 * 2;
          to[0] = pair.x, to[1] = pair.y;
        }
      }
    }
  }

  template <class Source, class Decoder>
  int round_trip() {
    using Weights = Tile<Decoder, Decoder, Decoder::RUNS == 1>;
    for (int i = 0; i < strip_bytes + GUARD; i++) tile_at(0)[i] = POISON;
    for (int row = 0; row < ROWS; row++) pack<Source>(row);
    for (int i = 0; i < GUARD; i++) {
      if (tile_at(0)[strip_bytes + i] != POISON) return std::fputs("wrote past the strip", stderr), 1;
    }
    const int last_runs = runs_in_tile(columns, tiles - 1);
    if ((tiles - 1) * tile_bytes + 2 * HalfTile<Decoder>::bytes(last_runs) != strip_bytes) {
      return std::fputs("the host has another size for the strip", stderr), 1;
    }
    constexpr int THREADS = 96;
    for (int thread = 0; thread < THREADS; thread++) TileKinds<Weights>::load_tables(thread, THREADS);
    for (int i = 0; i < tiles * 32; i++) decode(Weights{}, i / 32, i % 32);
    return std::fwrite(output.data(), sizeof(f32), output.size(), stdout) != output.size();
  }
};

int main(int, char** arguments) {
  const auto number = [&](int i) { return std::atoi(arguments[i]); };
  Strip strip{number(2), number(3), number(4), number(5), number(6)};
#define TYPE(Source, Decoder) \
  if (std::string(arguments[1]) == #Source) return strip.round_trip<Source, Decoder>();
  EVERY_TYPE
  return 1;
}
