// Writes the results of narrow.cuh, which comes before this, for each word.
#include "args.cuh"

KERNEL(CopyArgs, 256) {
  const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
  put_narrow_results(reinterpret_cast<u32*>(args.to) + i * NARROW_RESULTS, reinterpret_cast<const u32*>(args.from)[i]);
}
