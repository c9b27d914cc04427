// Converts `chunks` values with ggml_cuda_cast. Types: Source, Destination.
#include "args.cuh"
#include "platform.cuh"

KERNEL(CopyArgs, 256) {
  const Source* from = reinterpret_cast<const Source*>(args.from);
  const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < args.chunks) reinterpret_cast<Destination*>(args.to)[i] = ggml_cuda_cast<Destination>(from[i]);
}
