// Reductions among threads, each in a fixed order.
#pragma once
#include "platform.cuh"

constexpr f32 LOG2_E = 1.44269504089f;

struct Sum {
  DEVICE f32 operator()(f32 a, f32 b) const { return a + b; }
};

struct Largest {
  DEVICE f32 operator()(f32 a, f32 b) const { return fmaxf(a, b); }
  DEVICE u32 operator()(u32 a, u32 b) const { return larger(a, b); }
};

// Combines the threads whose indices differ only in the bits from FIRST up to END, which is at most WAVE. All of them
// get the result.
template <int FIRST = 1, int END = 32, class T, class Combine>
DEVICE T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int mask = FIRST; mask < END; mask *= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

// Combines every thread of a block whose size is a power of two. All of them get the result.
template <int THREADS, class T, class Combine>
DEVICE T reduce_block(T value, Combine combine) {
  __shared__ T values[THREADS];
  __syncthreads();
  values[threadIdx.x] = value;
  for (int half = THREADS / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
  }
  __syncthreads();
  return values[0];
}

// NaN if the sum of squares overflowed, which would otherwise turn the row into zeros unnoticed.
DEVICE f32 inverse_rms(f32 squares, int width, f32 epsilon) {
  return rsqrtf(fmaf(squares, fast_reciprocal(width), epsilon)) + (squares - squares);
}

// Whether this is the last of `blocks` to get here. If so it sees all that they wrote, and the counter is zero again.
DEVICE bool last_block_to_arrive(u32* counter, u32 blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    fence_device();
    last = last_to_count(counter, blocks);
    fence_device();
  }
  return any_in_block(last);
}
