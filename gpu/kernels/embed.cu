// Looks up each row's token in a tiled matrix. A block takes one row, and a thread one slot at a time.
// Constants: THREADS, Source.
#include "matrix.cuh"
#include "operand.cuh"

using Half = HalfTile<Source>;

KERNEL(EmbedArgs, THREADS) {
  Source::load_tables(threadIdx.x, THREADS);
  __syncthreads();
  await_previous_launch();
  const Activations& output = args.output;
  const RowInfo& info = args.step->rows[blockIdx.x];
  const u32 token = info.chosen ? args.chosen[info.token] : info.token;
  const f32 factor = reinterpret_cast<const f32*>(args.table.factors)[token];
  const int runs = divide_up(output.width, RUN_COLUMNS), slot_index = threadIdx.x % 4;

  for (int packet = threadIdx.x / 4; packet * 4 * Source::RUNS + slot_index < runs; packet += THREADS / 4) {
    const int tile = packet / Half::PACKETS, tile_runs = runs_in_tile(output.width, tile);
    const u8* half = tile_of(args.table, token / 16, tile) + token % 2 * Half::bytes(tile_runs);
    const Source::Slot slot = Half::load(half, tile_runs, packet % Half::PACKETS, token % 16 / 2 * 4 + slot_index);
#pragma unroll
    for (int index = 0; index < Source::RUNS; index++) {
      const int run = (packet * Source::RUNS + index) * 4 + slot_index;
      f32x2* to = reinterpret_cast<f32x2*>(row_of(output.values, output.width, blockIdx.x) + run * RUN_COLUMNS);
#pragma unroll
      for (int octet = 0; octet < 4; octet++) {
        f16x2 pairs[4];
        Source::decode(slot, index, octet, pairs);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const f32x2 weights = ggml_cuda_cast<f32x2>(pairs[i]);
          to[octet * 4 + i] = {weights.x * factor, weights.y * factor};
        }
      }
    }
  }
}
