// What AMD and SPIR-V share. Each includes this after its own `namespace hip`, which holds the indices, `barrier`,
// `inverse_root`, `lane`, `read_lane` and `read_lane_xor`.
//
// CUDA's words are defined here as macros over compiler builtins. So they mean the same under a hipRTC, which always
// brings a header of its own, and under a clang with none, and kernels need no device library.
#pragma once
#include "scalars.cuh"

namespace hip {

// Both correct for the rounding of the value near one.
DEVICE f32 log_of_one_plus(f32 x) {
  const f32 sum = 1 + x;
  return sum == 1 || sum == infinity() ? x : __builtin_logf(sum) * (x / (sum - 1));
}

DEVICE f32 exp_less_one(f32 x) {
  const f32 power = __builtin_expf(x);
  return power == 1 ? x : magnitude(x) > 1 ? power - 1 : (power - 1) * (x / __builtin_logf(power));
}

DEVICE f32 hyperbolic_tangent(f32 x) {
  const f32 less = exp_less_one(-2 * magnitude(x));
  return __builtin_copysignf(less / (less + 2), x);
}

template <class T>
struct Exactly {
  using Type = T;
};

#define HIP_ATOMIC(name, builtin)                                            \
  template <class T>                                                         \
  DEVICE T name(T* word, typename Exactly<T>::Type value) {                  \
    return builtin(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); \
  }
HIP_ATOMIC(atomic_add, __hip_atomic_fetch_add)
HIP_ATOMIC(atomic_max, __hip_atomic_fetch_max)
HIP_ATOMIC(atomic_min, __hip_atomic_fetch_min)
HIP_ATOMIC(atomic_or, __hip_atomic_fetch_or)
HIP_ATOMIC(atomic_exchange, __hip_atomic_exchange)
#undef HIP_ATOMIC

}  // namespace hip

#define threadIdx hip::thread_index()
#define blockIdx hip::block_index()
#define blockDim hip::block_size()
#define gridDim hip::grid_size()
#define __syncthreads hip::barrier
#define atomicAdd hip::atomic_add
#define atomicMax hip::atomic_max
#define atomicMin hip::atomic_min
#define atomicOr hip::atomic_or
#define atomicExch hip::atomic_exchange
#define __popc __builtin_popcount
#define __ffs(word) __builtin_ffs(word)
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define floorf __builtin_floorf
#define rintf __builtin_rintf
#define sqrtf __builtin_sqrtf
#define rsqrtf hip::inverse_root
#define expf __builtin_expf
#define exp2f __builtin_exp2f
#define expm1f hip::exp_less_one
#define logf __builtin_logf
#define log2f __builtin_log2f
#define log1pf hip::log_of_one_plus
#define tanhf hip::hyperbolic_tangent

DEVICE u32 word_from(u32 word, int source, int width) {
  return hip::read_lane(word, (hip::lane() & -width) | (source & (width - 1)));
}

DEVICE u32 word_up(u32 word, int distance, int width) {
  const int lane = hip::lane();
  return hip::read_lane(word, (lane & (width - 1)) < distance ? lane : lane - distance);
}

DEVICE u32 word_down(u32 word, int distance, int width) {
  const int lane = hip::lane();
  return hip::read_lane(word, (lane & (width - 1)) + distance < width ? lane + distance : lane);
}

DEVICE u32 word_xor(u32 word, int mask, int width) {
  const u32 other = hip::read_lane_xor(word, mask);
  return mask < width || (hip::lane() ^ mask) < hip::lane() ? other : word;
}

DEVICE bool any_in_block(bool condition) {
  __shared__ u32 any;
  __syncthreads();
  if (threadIdx.x == 0) any = 0;
  __syncthreads();
  if (condition) any = 1;
  __syncthreads();
  return any;
}

DEVICE bool last_to_count(u32* counter, u32 count) {
  const bool last = atomicAdd(counter, 1) == count - 1;
  if (last) atomicExch(counter, 0);
  return last;
}

DEVICE f32 rounded_product(f32 a, f32 b) {
#pragma clang fp contract(off)
  return a * b;
}

DEVICE f32x2 load_if(bool wanted, const f32x2* from, f32x2 value) {
  if (wanted) value = *from;
  return value;
}

DEVICE void store_if(bool wanted, f32x2* to, f32x2 value) {
  if (wanted) *to = value;
}

DEVICE void store_if(bool wanted, f16* to, f16 value) {
  if (wanted) *to = value;
}

constexpr bool STARTS_EARLY = false;
DEVICE void await_previous_launch() {}
DEVICE void start_next_launch() {}
