// Rings of shared memory that one warp fills while others read. Bulk copies serve from sm_90, `cp.async` from sm_80,
// and plain loads with a counter for a barrier before that, so kernels are written once for all three.
#pragma once
#include "args.cuh"
#include "platform.cuh"

using Chunk = Packed<u32, 4>;

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the whole warp takes the same branches.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// The same place in shared memory, held in a register. The assembler would otherwise work out its address anew at each
// use, from a register that is slow to read.
template <class T>
DEVICE T* held(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(shared), 0)));
}

// A kernel's arguments start out of cache. Each warp touches a line of them, so that the misses overlap.
template <class Args>
DEVICE void fetch_arguments(const Args& args, int warp) {
  constexpr u32 LINE = 64, UNLIKELY = 0x9e3779b9;
  if (reinterpret_cast<const u32*>(&args)[smaller<u32>(warp * LINE, sizeof(args) - 4) / 4] == UNLIKELY) __nanosleep(0);
}

// One warp asks for some bytes ahead of their use.
DEVICE void prefetch_to_l2(const void* from, u32 bytes) {
#pragma unroll 1
  for (u32 offset = lane_index() * 32; offset < bytes; offset += 32 * 32) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(from) + offset));
  }
}

// Waits for the first `warps` warps of the block.
DEVICE void sync_first_warps(int warps) { asm volatile("bar.sync 1, %0;" ::"r"(warps * 32) : "memory"); }

// A word that blocks of two launches share. It is only advice, and orders nothing.
DEVICE void set_signal(u32* word, u32 value) { asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value)); }

DEVICE u32 signal(const u32* word) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word));
  return value;
}

// A copy of 16 bytes, which is complete after `await_chunks`.
DEVICE void copy_chunk(u8* to, const u8* from) {
#if TIER >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
  *reinterpret_cast<Chunk*>(to) = bit_cast<Chunk>(__ldcg(reinterpret_cast<const uint4*>(from)));
#endif
}

DEVICE void end_chunk_group() {
#if TIER >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of the warp's groups but the newest NEWER.
template <int NEWER>
DEVICE void await_chunks() {
#if TIER >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(NEWER) : "memory");
#endif
  __syncwarp();
}

// Orders plain writes to shared memory before bulk copies and wgmma.
DEVICE void fence_for_async_units() {
#if TIER >= 90
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

class alignas(8) Barrier {
 public:
  DEVICE void init(u32 arrivals) {
#if TIER >= 80
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
#else
    state[0] = 0, state[1] = arrivals;
#endif
  }

  DEVICE void arrive() {
#if TIER >= 80
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(address()) : "memory");
#else
    __threadfence_block();
    atomicAdd(state, 1);
#endif
  }

  // One arrival for the whole warp.
  DEVICE void arrive_as_warp() {
    __syncwarp();
    if (lane_index() == 0) arrive();
  }

  // Waits for the end of the phase with this parity. A new barrier counts as having ended phase 1.
  DEVICE void wait(u32 parity) const {
#if TIER >= 90
    asm volatile(
        "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN;}" ::"r"(
            address()),
        "r"(parity)
        : "memory");
#elif TIER >= 80
    asm volatile(
        "{.reg .pred done; AGAIN: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done nanosleep.u32 20;"
        "@!done bra AGAIN;}" ::"r"(address()),
        "r"(parity)
        : "memory");
#else
    while (*const_cast<const volatile u32*>(state) / state[1] % 2 == parity) __nanosleep(20);
    __threadfence_block();
    __syncwarp();
#endif
  }

  DEVICE u32 address() const { return shared_address(this); }

 private:
  u32 state[2];
};

// Whether data is worth keeping in the L2 cache.
enum class Reads { ONCE, AGAIN };

// A place in a ring.
struct Cursor {
  int slot = 0;
  u32 parity = 0;

  DEVICE void advance(int slots) {
    if (++slot == slots) slot = 0, parity ^= 1;
  }
};

// The barriers of a ring. Its memory is the kernel's to lay out.
class Ring {
 public:
  static constexpr int FILL_ARRIVALS = TIER >= 80 && TIER < 90 ? 32 : 1;

  // The block calls this, and then meets. A warp sets up barriers one at a time, and slowly, so each takes one slot.
  DEVICE void init(int warp, int reading_warps, int fill_arrivals = FILL_ARRIVALS) {
    if (warp < RING_SLOTS && lane_index() == 0) {
      full[warp].init(fill_arrivals);
      empty[warp].init(reading_warps);
    }
  }

  DEVICE void await_full(Cursor at) const { full[at.slot].wait(at.parity); }
  DEVICE void await_empty(Cursor at) const { empty[at.slot].wait(at.parity ^ 1); }
  DEVICE void release(int slot) { empty[slot].arrive_as_warp(); }

  // For a slot that warps fill with their own stores.
  DEVICE void mark_filled(int slot) {
    fence_for_async_units();
    full[slot].arrive_as_warp();
  }

  // Runs `copy` in those threads of one warp that are to make `Fill`s.
  template <class Copy>
  static DEVICE void as_filler(Copy copy) {
#if TIER >= 90
    u32 elected;
    asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
    if (elected) copy();
#else
    copy();
#endif
#if TIER >= 80 && TIER < 90
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  }

 private:
  friend class Fill;
  Barrier full[RING_SLOTS], empty[RING_SLOTS];
};

// The copies that fill one slot of a ring. It waits for the slot to be free, and its end commits them.
class Fill {
 public:
  DEVICE Fill(Ring& ring, Cursor at) : barrier(ring.full[at.slot]) { ring.await_empty(at); }

  DEVICE void copy(u8* to, const u8* from, u32 bytes, Reads reads) {
#if TIER >= 90
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(barrier.address()), "l"(cache_policy(reads)) : "memory");
    total += bytes;
#elif TIER >= 80
#pragma unroll 8
    for (u32 offset = lane_index() * 16; offset < bytes; offset += 512) copy_chunk(to + offset, from + offset);
#else
    // Loads go in batches, to keep many in flight.
    constexpr int BATCH = 12;
    for (u32 first = lane_index() * 16; first < bytes; first += BATCH * 512) {
      Chunk chunks[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) chunks[i] = *reinterpret_cast<const Chunk*>(from + smaller(first + i * 512, bytes - 16));
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (first + i * 512 < bytes) *reinterpret_cast<Chunk*>(to + first + i * 512) = chunks[i];
      }
    }
#endif
  }

  DEVICE ~Fill() {
#if TIER >= 90
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier.address()), "r"(total) : "memory");
#elif TIER >= 80
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier.address()) : "memory");
#else
    barrier.arrive_as_warp();
#endif
  }

 private:
  Barrier& barrier;
  u32 total = 0;

  static DEVICE u64 cache_policy(Reads reads) {
    u64 policy;
    if (reads == Reads::ONCE) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    }
    return policy;
  }
};

// TUNE
DEVICE void stamp(u64* trace, int which) {
#ifdef TRACE
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  if (which == 7) asm volatile("{.reg .b32 s; mov.u32 s, %%smid; cvt.u64.u32 %0, s;}" : "=l"(now));
  if (blockIdx.x < 132) trace[blockIdx.x * 8 + which] = now;
#endif
}
