// Comes before a kernel's text, so that its AMD branch compiles for the host.
#pragma once

using SimulatedF16x2 = _Float16 __attribute__((ext_vector_type(2)));
using SimulatedF16x4 = _Float16 __attribute__((ext_vector_type(4)));
using SimulatedF16x8 = _Float16 __attribute__((ext_vector_type(8)));
using SimulatedF16x16 = _Float16 __attribute__((ext_vector_type(16)));
using SimulatedF32x4 = float __attribute__((ext_vector_type(4)));
using SimulatedF32x8 = float __attribute__((ext_vector_type(8)));
using SimulatedF32x16 = float __attribute__((ext_vector_type(16)));

// What a kernel's library exports. The anchor makes sure that it has thread-local storage.
using SimulatedAnchor = char[16];
struct SimulatedEntry {
  void (*run)(const void* args);
  void* (*allocate_shared)();
};

#pragma GCC visibility push(default)

[[gnu::const]] unsigned __builtin_amdgcn_workitem_id_x();
[[gnu::const]] unsigned __builtin_amdgcn_workgroup_id_x();
[[gnu::const]] unsigned __builtin_amdgcn_workgroup_id_y();
[[gnu::const]] unsigned short __builtin_amdgcn_workgroup_size_x();
[[gnu::const]] unsigned __builtin_amdgcn_grid_size_x();
[[gnu::const]] unsigned __builtin_amdgcn_grid_size_y();
void __builtin_amdgcn_s_barrier();
void __builtin_amdgcn_wave_barrier();

int __builtin_amdgcn_ds_bpermute(int address, int word);
int __builtin_amdgcn_ds_swizzle(int word, int pattern);
int __builtin_amdgcn_update_dpp(int old, int word, int control, int rows, int banks, bool zero_if_absent);
int __builtin_amdgcn_readfirstlane(int word);
unsigned __builtin_amdgcn_permlanex16(unsigned old, unsigned word, unsigned low, unsigned high, bool, bool);
unsigned long __builtin_amdgcn_uicmp(unsigned a, unsigned b, int comparison);

[[gnu::const]] unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selector);
[[gnu::const]] float __builtin_amdgcn_fdot2(SimulatedF16x2 a, SimulatedF16x2 b, float sum, bool clamp);
[[gnu::const]] float __builtin_amdgcn_rcpf(float x);
[[gnu::const]] float __builtin_amdgcn_rsqf(float x);
[[gnu::const]] float __builtin_amdgcn_sinf(float turns);
[[gnu::const]] float __builtin_amdgcn_cosf(float turns);

SimulatedF32x4 __builtin_amdgcn_mfma_f32_16x16x16f16(SimulatedF16x4, SimulatedF16x4, SimulatedF32x4, int, int, int);
SimulatedF32x16 __builtin_amdgcn_mfma_f32_32x32x8f16(SimulatedF16x4, SimulatedF16x4, SimulatedF32x16, int, int, int);
SimulatedF32x8 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(SimulatedF16x16, SimulatedF16x16, SimulatedF32x8);
SimulatedF32x8 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(SimulatedF16x8, SimulatedF16x8, SimulatedF32x8);

#pragma GCC visibility pop

inline unsigned __builtin_amdgcn_alignbit(unsigned high, unsigned low, unsigned distance) {
  return ((unsigned long)high << 32 | low) >> (distance & 31);
}

inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __builtin_amdgcn_sched_barrier(int) {}

// The rest is for kernels alone.
#ifdef AMD_WAVE

#define __HIP__ 1
#define __AMDGCN__ 1
#define __host__
#define __device__
#define __global__ inline
#define __shared__ thread_local
#define amdgpu_flat_work_group_size(least, most) nothrow
#define __HIP_MEMORY_SCOPE_AGENT 4

template <class Args>
void simulated_call(void (*kernel)(Args), const void* bytes) {
  Args args;
  __builtin_memcpy(&args, bytes, sizeof args);
  kernel(args);
}

#define SIMULATED_ENTRY(kernel)                                                   \
  static thread_local SimulatedAnchor simulated_anchor;                           \
  extern "C" [[gnu::visibility("default")]] const SimulatedEntry simulated_entry{ \
      [](const void* args) { simulated_call(kernel, args); }, []() -> void* { return simulated_anchor; }};

#endif
