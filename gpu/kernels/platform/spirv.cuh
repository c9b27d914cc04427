// What platform.cuh lists, for HIP compiled to SPIR-V, in the names of OpenCL's builtins.
#pragma once
#include "scalars.cuh"

// Left to itself, a runtime may choose sub-groups of 8.
#define KERNEL(Args, ...) \
  extern "C" __global__ __attribute__((intel_reqd_sub_group_size(32))) void KERNEL_NAME(const Args args)

constexpr int WAVE = 32;

__device__ unsigned long get_local_id(u32);
__device__ unsigned long get_local_size(u32);
__device__ unsigned long get_group_id(u32);
__device__ unsigned long get_num_groups(u32);
__device__ u32 get_sub_group_local_id();
__device__ u32 sub_group_shuffle(u32, u32);
__device__ void __spirv_ControlBarrier(u32 threads, u32 observers, u32 semantics);

namespace hip {

// SPIR-V's scopes, and its semantics for acquiring and releasing both shared and device memory.
constexpr u32 BLOCK = 2, GROUP = 3, ALL_MEMORY = 0x308;

struct Index {
  u32 x, y;
};

DEVICE Index thread_index() { return {u32(get_local_id(0)), 0}; }
DEVICE Index block_index() { return {u32(get_group_id(0)), u32(get_group_id(1))}; }
DEVICE Index block_size() { return {u32(get_local_size(0)), 1}; }
DEVICE Index grid_size() { return {u32(get_num_groups(0)), u32(get_num_groups(1))}; }

DEVICE void barrier() { __spirv_ControlBarrier(BLOCK, BLOCK, ALL_MEMORY); }
DEVICE f32 inverse_root(f32 x) { return 1 / __builtin_sqrtf(x); }

DEVICE int lane() { return get_sub_group_local_id(); }
DEVICE u32 read_lane(u32 word, int source) { return sub_group_shuffle(word, source); }
DEVICE u32 read_lane_xor(u32 word, int mask) { return read_lane(word, lane() ^ mask); }

}  // namespace hip

#include "platform/hip.cuh"

DEVICE u32 lanes_where(bool condition) {
  u32 lanes = u32(condition) << (threadIdx.x % 32);
#pragma unroll
  for (int mask = 1; mask < 32; mask *= 2) lanes |= word_xor(lanes, mask, 32);
  return lanes;
}

DEVICE void sync_lanes() { __spirv_ControlBarrier(hip::GROUP, hip::GROUP, hip::ALL_MEMORY); }
DEVICE void fence_device() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
DEVICE f32 fast_exp2(f32 x) { return exp2f(x); }
DEVICE f32 fast_reciprocal(f32 x) { return 1 / x; }
DEVICE f32x2 fast_cosine_and_sine(f32 radians) { return {__builtin_cosf(radians), __builtin_sinf(radians)}; }
