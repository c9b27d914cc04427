// Matmul for any GPU: no matrix instruction, and no wave size assumed. Constants: THREADS, ROWS, Kinds, Epilogue.
//
// A block takes one strip and ROWS rows, or one group of them. Each group of 32 threads takes every few tiles straight
// from memory, and multiplies in f32.
#include "epilogue.cuh"
#include "problem.cuh"

constexpr int GROUPS = THREADS / 32;

KERNEL(MatmulArgs, THREADS) {
  __shared__ f32x2 partial[GROUPS][ROWS][8];
  Kinds::load_tables(threadIdx.x, THREADS);
  __syncthreads();
  await_previous_launch();
#if EXPERTS
  if (blockIdx.x >= *args.groups.count) return;
  const Problem problem{args, args.groups.list[blockIdx.x]};
  const int strip = blockIdx.y, first_row = 0;
  if (strip >= problem.part().matrix.strips) return;
#else
  const Problem problem{args, part_of(args, blockIdx.x)};
  const int strip = blockIdx.x - problem.part().first_unit, first_row = blockIdx.y * ROWS;
#endif
  const Activations& x = problem.x();
  const Part& part = problem.part();
  const int lane = threadIdx.x % 32, group = threadIdx.x / 32, rows = smaller(x.rows - first_row, ROWS);

  f32x2 sums[ROWS] = {};
  Kinds::with(part.kind, [&](auto weights) {
    for (int tile = group; tile * TILE_COLUMNS < x.width; tile += GROUPS) {
      const int runs = weights.runs(x.width, tile);
#pragma unroll
      for (int span = 0; span < 2 && span * 4 < runs; span++) {
        weights.load(tile_of(part.matrix, strip, tile), runs, span, lane);
#pragma unroll
        for (int octet = 0; octet < 4; octet++) {
          f16x2 upper[4], lower[4];
          weights.decode(span, octet, upper, lower);
#pragma unroll
          for (int row = 0; row < ROWS && row < rows; row++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
              const u8* chunk = chunk_of(x.operand, x.rows, first_row + row, tile * 32 + span * 16 + octet * 4 + i);
              const f32x2 input = ggml_cuda_cast<f32x2>(reinterpret_cast<const f16x2*>(chunk)[lane % 4]);
              const f32x2 a = ggml_cuda_cast<f32x2>(upper[i]), b = ggml_cuda_cast<f32x2>(lower[i]);
              sums[row] = {fmaf(a.y, input.y, fmaf(a.x, input.x, sums[row].x)),
                           fmaf(b.y, input.y, fmaf(b.x, input.x, sums[row].y))};
            }
          }
        }
      }
    }
  });

#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const f32x2 sum{reduce_lanes<1, 4>(sums[row].x, Sum{}), reduce_lanes<1, 4>(sums[row].y, Sum{})};
    if (lane % 4 == 0) partial[group][row][lane / 4] = sum;
  }
  __syncthreads();
  const int row = threadIdx.x / 8, line = threadIdx.x % 8;
  if (row >= rows) return;
  f32x2 sum{};
  for (const auto& of_group : partial) sum = {sum.x + of_group[row][line].x, sum.y + of_group[row][line].y};
  const Epilogue epilogue(part, strip, line, first_row + row);
  const RowScale scale = x.scales[first_row + row];
  epilogue.store(0, scale, epilogue.addend(0), sum);
  if (strip == 0 && line == 0) Epilogue::store_scale(part, first_row + row, scale);
}
