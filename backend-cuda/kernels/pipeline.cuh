// Rings of shared memory that some warps fill while others read. Bulk copies serve from sm_90, `cp.async` from sm_80,
// and plain loads with a counter for a barrier before that, so kernels are written once for all three.
#pragma once
#include "args.cuh"
#include "reduce.cuh"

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

// Some warps of the block meet at a numbered barrier.
DEVICE void sync_warps(int barrier, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

// Counts a warp as having reached such a barrier, without waiting there.
DEVICE void announce_to_warps(int barrier, int warps) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

DEVICE u32 largest_in_warp(u32 word) {
#if TIER >= 80
  return __reduce_max_sync(~0u, word);
#else
  return reduce_lanes(word, Largest{});
#endif
}

// A word that blocks of two launches share. It is only advice, and orders nothing.
DEVICE void set_signal(u32* word, u32 value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value));
}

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

// The threads of all BLOCKS blocks of a cluster meet.
template <int BLOCKS>
DEVICE void sync_cluster() {
  if constexpr (BLOCKS == 1) {
    __syncthreads();
  } else {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                     : "memory");
  }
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

  // One arrival for the whole warp, at this barrier in each of a cluster's BLOCKS blocks.
  template <int BLOCKS = 1>
  DEVICE void arrive_as_warp() {
    __syncwarp();
    if constexpr (BLOCKS == 1) {
      if (lane_index() == 0) arrive();
    } else if (lane_index() < BLOCKS) {
      asm volatile(
          "{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at];}" ::"r"(
              address()),
          "r"(lane_index())
          : "memory");
    }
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
        "{.reg .pred done; AGAIN: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN;}" ::"r"(
            address()),
        "r"(parity)
        : "memory");
#else
    while (*const_cast<const volatile u32*>(state) / state[1] % 2 == parity) continue;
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

  DEVICE void skip(u32 count, u32 slots) {
    parity ^= (slot + count) / slots % 2;
    slot = (slot + count) % slots;
  }
};

// The warps that fill a ring. Where there are bulk copies, one thread of the first is enough.
template <int FIRST_WARP, int WARPS>
struct Fillers {
  static constexpr int THREADS = WARPS * 32, ARRIVALS = TIER >= 90 ? 1 : TIER >= 80 ? THREADS : WARPS;

  static DEVICE u32 thread() { return threadIdx.x - FIRST_WARP * 32; }

  static DEVICE bool includes(int warp) { return warp >= FIRST_WARP && warp < FIRST_WARP + (TIER >= 90 ? 1 : WARPS); }

  // Runs `fill` in the threads that are to make `Fill`s.
  template <class Work>
  static DEVICE void run(int warp, Work fill) {
#if TIER >= 90
    if (!includes(warp)) return;
    u32 elected;
    asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
    if (elected) fill();
#else
    if (includes(warp)) fill();
#endif
#if TIER >= 80 && TIER < 90
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  }
};

// The barriers of a ring. Its memory is the kernel's to lay out.
class Ring {
 public:
  // The block calls this, and then meets. A warp sets up barriers one at a time, and slowly, so each takes one slot.
  DEVICE void init(int warp, int reading_warps, int fill_arrivals) {
    if (warp < RING_SLOTS && lane_index() == 0) {
      full[warp].init(fill_arrivals);
      empty[warp].init(reading_warps);
    }
  }

  DEVICE void await_full(Cursor at) const { full[at.slot].wait(at.parity); }
  DEVICE void await_empty(Cursor at) const { empty[at.slot].wait(at.parity ^ 1); }

  template <int BLOCKS = 1>
  DEVICE void release(int slot) {
    empty[slot].arrive_as_warp<BLOCKS>();
  }

  // For a slot that warps fill with their own stores.
  DEVICE void mark_filled(int slot) {
    fence_for_async_units();
    full[slot].arrive_as_warp();
  }

 private:
  template <class>
  friend class Fill;
  Barrier full[RING_SLOTS], empty[RING_SLOTS];
};

// The copies that fill one slot of a ring. It waits for the slot to be free, and its end commits them.
template <class Team>
class Fill {
 public:
  DEVICE Fill(Ring& ring, Cursor at) : barrier(ring.full[at.slot]) { ring.await_empty(at); }

  DEVICE void copy(u8* to, const u8* from, u32 bytes, Reads reads) {
#if TIER >= 90
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(barrier.address()), "l"(cache_policy(reads))
        : "memory");
    total += bytes;
#elif TIER >= 80
#pragma unroll 4
    for (u32 offset = Team::thread() * 16; offset < bytes; offset += STRIDE) copy_chunk(to + offset, from + offset);
#else
    // Loads go in batches, to keep many in flight.
    constexpr int BATCH = 12;
    for (u32 first = Team::thread() * 16; first < bytes; first += BATCH * STRIDE) {
      Chunk chunks[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        chunks[i] = *reinterpret_cast<const Chunk*>(from + smaller(first + i * STRIDE, bytes - 16));
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (first + i * STRIDE < bytes) *reinterpret_cast<Chunk*>(to + first + i * STRIDE) = chunks[i];
      }
    }
#endif
  }

  // A copy that all BLOCKS blocks of a cluster make. Each reads a share of it, for them all.
  template <int BLOCKS>
  DEVICE void copy_together(u8* to, const u8* from, u32 bytes) {
    if constexpr (BLOCKS == 1) {
      copy(to, from, bytes, Reads::AGAIN);
    } else {
      const u32 share = bytes / BLOCKS, offset = blockIdx.x % BLOCKS * share;
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
          "%4;" ::"r"(shared_address(to + offset)),
          "l"(from + offset), "r"(share), "r"(barrier.address()), "h"(u16((1 << BLOCKS) - 1))
          : "memory");
      total += bytes;
    }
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
  static constexpr u32 STRIDE = Team::THREADS * 16;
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
