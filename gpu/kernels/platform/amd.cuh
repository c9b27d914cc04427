// What platform.cuh lists, for AMD. The host defines AMD_WAVE: RDNA runs waves of 32, and GCN and CDNA of 64.
#pragma once
#include "scalars.cuh"

#define KERNEL(Args, THREADS, ...) \
  extern "C" __global__ __attribute__((amdgpu_flat_work_group_size(1, THREADS))) void KERNEL_NAME(const Args args)

constexpr int WAVE = AMD_WAVE;

namespace hip {

struct Index {
  u32 x, y;
};

DEVICE Index thread_index() { return {__builtin_amdgcn_workitem_id_x(), 0}; }
DEVICE Index block_index() { return {__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y()}; }
DEVICE Index block_size() { return {__builtin_amdgcn_workgroup_size_x(), 1}; }

// The hardware counts a grid in threads.
DEVICE Index grid_size() { return {__builtin_amdgcn_grid_size_x() / block_size().x, __builtin_amdgcn_grid_size_y()}; }

DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE f32 inverse_root(f32 x) { return __builtin_amdgcn_rsqf(x); }

DEVICE int lane() { return thread_index().x % WAVE; }
DEVICE u32 read_lane(u32 word, int source) { return __builtin_amdgcn_ds_bpermute(source * 4, word); }

// A data-parallel primitive, which moves words within rows of 16 lanes as part of the instruction that uses them.
template <int CONTROL>
DEVICE u32 permute_row(u32 word) {
  return __builtin_amdgcn_update_dpp(0, int(word), CONTROL, 0xf, 0xf, true);
}

// The masks of a reduction need no address, and most of them no trip through the shared memory's crossbar.
DEVICE u32 read_lane_xor(u32 word, int mask) {
  constexpr int SWAP_NEIGHBOURS = 0xb1, SWAP_PAIRS = 0x4e, ROTATE_ROW = 0x120, XOR_ROW = 0x160, KEEP_LANE = 0x1f;
  if (__builtin_constant_p(mask)) {
    if (mask == 1) return permute_row<SWAP_NEIGHBOURS>(word);
    if (mask == 2) return permute_row<SWAP_PAIRS>(word);
#if AMD_WAVE == 32
    if (mask == 4) return permute_row<XOR_ROW + 4>(word);
#else
    if (mask == 4) return __builtin_amdgcn_ds_swizzle(word, 4 << 10 | KEEP_LANE);
#endif
    if (mask == 8) return permute_row<ROTATE_ROW + 8>(word);
    if (mask == 16) return __builtin_amdgcn_ds_swizzle(word, 16 << 10 | KEEP_LANE);
  }
  return read_lane(word, lane() ^ mask);
}

}  // namespace hip

#include "platform/hip.cuh"

DEVICE u32 lanes_where(bool condition) {
  constexpr int NOT_EQUAL = 33;
  return u32(__builtin_amdgcn_uicmp(condition, 0, NOT_EQUAL) >> (hip::lane() & 32));
}

DEVICE void sync_lanes() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE void fence_device() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }

// Compilers that have the builtin guard a plain exp2 against subnormals. Older ones do not.
DEVICE f32 fast_exp2(f32 x) {
#if __has_builtin(__builtin_amdgcn_exp2f)
  return __builtin_amdgcn_exp2f(x);
#else
  return exp2f(x);
#endif
}

DEVICE f32 fast_reciprocal(f32 x) { return __builtin_amdgcn_rcpf(x); }

DEVICE f32x2 fast_cosine_and_sine(f32 radians) {
  const f32 turns = radians * 0.159154943092f;
  return {__builtin_amdgcn_cosf(turns), __builtin_amdgcn_sinf(turns)};
}
