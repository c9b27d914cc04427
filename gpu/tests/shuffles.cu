// A block takes one distance and width, and shuffles its threads' indices in every type and direction. Each thread
// writes the index that it got in each direction, or BROKEN if the types disagree, and then what its group found.
#include "args.cuh"
#include "reduce.cuh"

constexpr u32 BROKEN = ~0u;

struct Case {
  int distance, width;
};

struct Results {
  u32 wave, indexed, up, down, exchanged, mirrored, wave_sum, ballot;
};

template <class Shuffle>
DEVICE u32 source_of(Shuffle move) {
  const f32 own = threadIdx.x;
  const f32x2 pair{own, -own}, wide = move(pair);
  const f32x2 halves = ggml_cuda_cast<f32x2>(move(ggml_cuda_cast<f16x2>(pair)));
  const f32x2 brains = ggml_cuda_cast<f32x2>(move(ggml_cuda_cast<bf16x2>(pair)));
  const f32 half = ggml_cuda_cast<f32>(move(ggml_cuda_cast<f16>(own)));
  const f32 brain = ggml_cuda_cast<f32>(move(ggml_cuda_cast<bf16>(own)));
  const f32 all[] = {wide.x, -wide.y, halves.x, -halves.y, brains.x, -brains.y, half, brain}, source = move(own);
  bool agree = true;
  for (const f32 value : all) agree &= value == source;
  return agree ? u32(source) : BROKEN;
}

KERNEL(CopyArgs, 256) {
  const Case own = reinterpret_cast<const Case*>(args.from)[blockIdx.x];
  const int width = smaller(own.width, WAVE), distance = own.distance % WAVE, thread = threadIdx.x;
  reinterpret_cast<Results*>(args.to)[blockIdx.x * 256 + thread] = {
      WAVE, source_of([=](auto value) { return shuffle(value, thread * 3 + distance, width); }),
      source_of([=](auto value) { return shuffle_up(value, distance, width); }),
      source_of([=](auto value) { return shuffle_down(value, distance, width); }),
      source_of([=](auto value) { return shuffle_xor(value, distance, width); }),
      // Written out, since a constant mask selects other instructions.
      u32(shuffle_xor(shuffle_xor(shuffle_xor(shuffle_xor(shuffle_xor(thread, 1), 2), 4), 8), 16)),
      u32(reduce_lanes<1, WAVE>(f32(thread), Sum{})), lanes_where(thread % 3 == 0)};
}
