// Matmul of a few rows for any GPU, at the speed of memory. Constants: THREADS, ROWS, Kinds, Epilogue.
//
// A block takes one strip. Each of its groups takes every few tiles straight from memory into registers, a tile ahead
// of the one that it multiplies. It passes the tile's operand through shared memory of its own, to bring each run's
// pairs together. A sum's order depends on THREADS alone, so a row has the same bits among any number of others.
#include "matmul_portable.cuh"

constexpr int GROUPS = THREADS / 32, TILE_CHUNKS = 32;

// A pair in the form that is quickest to use many times.
DEVICE auto as_factor(f16x2 pair) {
  if constexpr (HAS_PACKED_DOT) {
    return pair;
  } else {
    return ggml_cuda_cast<f32x2>(pair);
  }
}

using Factor = decltype(as_factor({}));
using Factors = Packed<Factor, 16 / sizeof(Factor)>;
constexpr int WIDE = sizeof(Factors) / sizeof(Factor);

// For each row and each place in a span, the pairs of the tile's two runs. The padding spreads places over the banks.
using Staged = Factors[ROWS][4][TILE_CHUNKS / WIDE + 1];

// One lane's share of a tile and of its operand.
template <class Weights>
struct Fetched {
  Weights spans[2];
  Packed<f16x2, 4> chunks[ROWS];

  DEVICE Fetched(const Patch& patch, int tile, int lane) {
    const Activations& x = patch.problem.x();
    const int runs = Weights::runs(x.width, tile), chunk = tile * TILE_CHUNKS + (runs > 4 ? lane : lane % 16);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      const u8* from = chunk_of(x.operand, x.rows, smaller(patch.first_row + row, x.rows - 1), chunk);
      chunks[row] = *reinterpret_cast<const Packed<f16x2, 4>*>(from);
    }
    const u8* bytes = tile_of(patch.problem.part().matrix, patch.unit, tile);
    spans[0].load(bytes, runs, 0, lane);
    spans[1] = spans[0];
    spans[1].load(bytes, runs, 1, lane);
  }

  DEVICE void multiply(Staged& staged, int runs, int lane, f32x2 (&sums)[ROWS]) const {
    sync_lanes();
#pragma unroll
    for (int i = 0; i < ROWS * 4; i++)
      staged[i / 4][i % 4][lane / WIDE].at[lane % WIDE] = as_factor(chunks[i / 4].at[i % 4]);
    sync_lanes();
#pragma unroll
    for (int octet = 0; octet < 8; octet++) {
      if (octet / 4 * 4 >= runs) break;
      f16x2 upper[4], lower[4];
      spans[octet / 4].decode(octet / 4, octet % 4, upper, lower);
#pragma unroll
      for (int first = 0; first < 4; first += WIDE) {
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
          const Factors inputs = staged[row][lane % 4][(octet * 4 + first) / WIDE];
#pragma unroll
          for (int i = 0; i < WIDE; i++) {
            sums[row] = {dot_add(as_factor(upper[first + i]), inputs.at[i], sums[row].x),
                         dot_add(as_factor(lower[first + i]), inputs.at[i], sums[row].y)};
          }
        }
      }
    }
  }
};

template <class Weights>
DEVICE void sum_tiles(const Patch& patch, Staged& staged, f32x2 (&sums)[ROWS]) {
  // Two tiles of a wide format, or with more rows, would crowd out other waves.
  constexpr bool AHEAD = ROWS == 1 && sizeof(Weights) <= 160;
  const int width = patch.problem.x().width, tiles = divide_up(width, TILE_COLUMNS), lane = threadIdx.x % 32;
  int tile = threadIdx.x / 32;
  if (tile >= tiles) return;
  Fetched<Weights> next(patch, tile, lane);
#pragma unroll 1
  for (; tile < tiles; tile += GROUPS) {
    const Fetched<Weights> own = next;
    if (AHEAD && tile + GROUPS < tiles) next = {patch, tile + GROUPS, lane};
    own.multiply(staged, Weights::runs(width, tile), lane, sums);
    if (!AHEAD && tile + GROUPS < tiles) next = {patch, tile + GROUPS, lane};
  }
}

KERNEL(MatmulArgs, THREADS) {
  __shared__ Staged staged[GROUPS];
  __shared__ f32x2 partial[GROUPS][ROWS][8];
  Kinds::load_tables(threadIdx.x, THREADS);
  __syncthreads();
  await_previous_launch();
  with_patch(args, [&](const Patch& patch) {
    const Activations& x = patch.problem.x();
    const Part& part = patch.problem.part();
    // The first threads finish a row and a line each, and ask for what they need of memory now.
    const int group = threadIdx.x / 32, own_row = threadIdx.x / 8 % ROWS, line = threadIdx.x % 8;
    const Epilogue epilogue(part, patch.unit, line, patch.first_row + own_row);
    const RowScale scale = x.scales[patch.first_row + own_row];
    const f32x2 addend = epilogue.addend(0);

    f32x2 sums[ROWS] = {};
    Kinds::with(part.kind, [&](auto weights) { sum_tiles<decltype(weights)>(patch, staged[group], sums); });
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      const f32x2 sum{reduce_lanes<1, 4>(sums[row].x, Sum{}), reduce_lanes<1, 4>(sums[row].y, Sum{})};
      if (threadIdx.x % 4 == 0) partial[group][row][threadIdx.x % 32 / 4] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= ROWS * 8) return;
    f32x2 sum{};
    for (const auto& of_group : partial) sum = {sum.x + of_group[own_row][line].x, sum.y + of_group[own_row][line].y};
    epilogue.store(0, scale, addend, sum);
    if (patch.unit == 0 && line == 0) Epilogue::store_scale(part, patch.first_row + own_row, scale);
  });
}
