// Copies a step's description from host memory, which is quicker to start than a transfer by the copy engine.
// It can also only read, to measure bandwidth. Constant: THREADS.
#include "args.cuh"
#include "platform.cuh"

KERNEL(CopyArgs, THREADS) {
  using Chunk = Packed<u32, 4>;
  const Chunk* from = reinterpret_cast<const Chunk*>(args.from);
  const u64 first = u64(blockIdx.x) * THREADS + threadIdx.x, stride = u64(gridDim.x) * THREADS;
  if (!args.only_read) {
    for (u64 i = first; i < args.chunks; i += stride) reinterpret_cast<Chunk*>(args.to)[i] = from[i];
    return;
  }
  u32 seen = 0;
#pragma unroll 8
  for (u64 i = first; i < args.chunks; i += stride) {
    const Chunk chunk = from[i];
    seen |= chunk.at[0] | chunk.at[1] | chunk.at[2] | chunk.at[3];
  }
  if (seen == 1) *args.to = 0;
}
