// The primitives that differ among platforms: NVIDIA, AMD, and HIP compiled to SPIR-V. The arithmetic also compiles on
// the host and under SYCL. Outside this header, its folder and a backend's own kernels, nothing tests for a platform.
//
// Kernels are written in CUDA's words (`threadIdx`, `__shared__`, `__syncthreads`, `atomicMax`, `expf`), for blocks of
// one dimension. Threads work in *groups* of 32 *lanes* everywhere. A *wave*, which the hardware runs in step, is WAVE
// threads: one group or two. Each of platform/{nvidia,amd,spirv}.cuh defines:
//
//   KERNEL(Args, THREADS[, BLOCKS])   opens a kernel that takes one struct, `args`. The host chooses its name.
//   WAVE                              32 or 64
//   word_from, word_xor, word_up, word_down    the shuffles below, for one word
//   lanes_where(condition)            a bit for each lane of this group. All of the group must ask.
//   sync_lanes()                      a barrier for one group's accesses to shared memory
//   any_in_block(condition)           a barrier, and whether any thread's condition holds
//   last_to_count(counter, count)     whether this is the last of `count` callers, which leaves the counter at zero
//   fence_device()                    orders this thread's accesses before and after it, as the whole device sees them
//   fast_exp2, fast_reciprocal        within a few units in the last place, and with no subnormals
//   fast_cosine_and_sine(radians)     for an angle within half a turn of zero
//   rounded_product(a, b)             never merged with a later sum, so that it has the same bits in every kernel
//   load_if, store_if                 accesses to device memory, with no branch where that is quicker
//   STARTS_EARLY, await_previous_launch()      A kernel may start while the one before it runs. Until this returns it
//                                     must write nothing, and read only what was final before that one began. The next
//                                     kernel may start from here on.
//   start_next_launch()               lets it start sooner still, beside the launch before this one. That one must
//                                     write nothing that any kernel but this one reads before its own wait.
#pragma once
#include "platform/narrow.cuh"

// Marks a variable of which a block's threads have one copy.
#if defined(__CUDACC__) || defined(__HIP__)
#define BLOCK_SHARED __shared__
#else
#define BLOCK_SHARED static
#endif

#if defined(__CUDACC__) || defined(__HIP__)

#if defined(__AMDGCN__)
#include "platform/amd.cuh"
#elif defined(__SPIRV__)
#include "platform/spirv.cuh"
#else
#include "platform/nvidia.cuh"
#endif

// Passes a value of any type between lanes as its bits: vendors' own shuffles of 16-bit floats are ambiguous or absent.
template <class T, class Move>
DEVICE T move_words(T value, Move move) {
  if constexpr (sizeof(T) == 2) {
    return bit_cast<T>(u16(move(bit_cast<u16>(value))));
  } else if constexpr (sizeof(T) == 4) {
    return bit_cast<T>(move(bit_cast<u32>(value)));
  } else {
    struct Words {
      u32 at[sizeof(T) / 4];
    } words = bit_cast<Words>(value);
#pragma unroll
    for (u32& word : words.at) word = move(word);
    return bit_cast<T>(words);
  }
}

// Shuffles divide a wave into segments of `width` lanes, a power of two up to WAVE. Every lane of a group must take
// part, and of the whole wave if the width is 64.

// The value of the segment's lane `source`, which is taken modulo the width.
template <class T>
DEVICE T shuffle(T value, int source, int width = 32) {
  return move_words(value, [=](u32 word) { return word_from(word, source, width); });
}

// The value of the lane `distance` below in the segment, or this lane's own if there is none.
template <class T>
DEVICE T shuffle_up(T value, int distance, int width = 32) {
  return move_words(value, [=](u32 word) { return word_up(word, distance, width); });
}

// The value of the lane `distance` above in the segment, or this lane's own if there is none.
template <class T>
DEVICE T shuffle_down(T value, int distance, int width = 32) {
  return move_words(value, [=](u32 word) { return word_down(word, distance, width); });
}

// The value of the lane whose index differs by `mask`, or this lane's own if that one is in a later segment.
template <class T>
DEVICE T shuffle_xor(T value, int mask, int width = WAVE) {
  return move_words(value, [=](u32 word) { return word_xor(word, mask, width); });
}

#endif
