// How persistent *workers*, each a cluster of BLOCKS blocks, divide the patches of a matmul's result.
//
// Whole patches go round the workers. The patches that would leave SMs idle in the last round are cut along the sum
// instead, into equal shares. Whoever has a patch's first tiles adds the others' sums in order, so no atomic is needed.
// Groups of experts, whose number only the device knows, are never cut.
#pragma once
#include "pipeline.cuh"
#include "problem.cuh"
#include "quads.cuh"

struct Work {
  int patch, first_tile, end_tile;
};

class WorkShare {
 public:
  // A worker only waits for blocks with a lower index, which were started first.
  explicit DEVICE WorkShare(const TiledArgs& args)
      : args(args),
        depth(divide_up(args.matmul.x.width, TILE_COLUMNS)),
        worker((gridDim.x - 1 - blockIdx.x) / BLOCKS),
        patch(worker),
        at(start(worker)),
        stop(start(worker + 1)) {}

  DEVICE bool next(Work& work) {
    if (patch < (GROUPED ? *args.matmul.groups.count * args.band_patches : args.whole_patches)) {
      work = {patch, 0, depth};
      patch += gridDim.x / BLOCKS;
      return true;
    }
    if (GROUPED) return false;
    const int first = at % depth;
    work = {args.whole_patches + at / depth, first, smaller(depth, first + stop - at)};
    at += work.end_tile - first;
    return work.end_tile > first;
  }

  // Whether this warp now has the whole sums of its part of the patch.
  template <int WARPS, int COUNT>
  DEVICE bool join(const Work& work, int warp, f32 (&sums)[COUNT]) const {
    const int lane = lane_index();
    const auto place = [&](int of) {
      return reinterpret_cast<Quad*>(args.partial_sums) + (of * WARPS + warp) * (COUNT / 4 * 32) + lane;
    };
    const auto flag = [&](int of) { return args.flags + of * WARPS + warp; };
    if (work.first_tile > 0) {
#pragma unroll
      for (int i = 0; i < COUNT; i += 4) place(worker)[i * 8] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      __syncwarp();
      if (lane == 0) asm volatile("st.release.gpu.u32 [%0], 1;" ::"l"(flag(worker)) : "memory");
      return false;
    }
    if (work.end_tile == depth) return true;

    const bool shares_patch = start(worker + 1 + lane) < at + depth - work.end_tile;
    if (shares_patch) {
      for (u32 ready = 0; !ready;)
        asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(ready) : "l"(flag(worker + 1 + lane)) : "memory");
      *flag(worker + 1 + lane) = 0;
    }
    const int others = __popc(__ballot_sync(~0u, shares_patch));
    __syncwarp();
#pragma unroll COUNT <= 32 ? 3 : 1
    for (int other = 1; other <= others; other++) {
#pragma unroll
      for (int i = 0; i < COUNT; i += 4) {
        const Quad theirs = place(worker + other)[i * 8];
        for (int j = 0; j < 4; j++) sums[i + j] += theirs.at[j];
      }
    }
    return true;
  }

 private:
  const TiledArgs& args;
  const int depth, worker;
  int patch, at;
  const int stop;

  // Where a worker's share begins among the tiles of the patches that are cut.
  DEVICE int start(int of) const { return args.cut_patches * depth * smaller(of, args.sharers) / args.sharers; }
};

// Which of a block's TEAMS, of WARPS warps in all, has each piece of work. Every turn that is passed must be awaited.
class Turns {
 public:
  explicit DEVICE Turns(int team) : team(team) {}

  DEVICE bool is_own() const { return TEAMS == 1 || count % TEAMS == team; }
  DEVICE void advance() { count++; }

  DEVICE void await() const {
    if (TEAMS > 1 && count > 0) sync_warps(1 + team, WARPS);
  }

  DEVICE void pass() const {
    if (TEAMS > 1) announce_to_warps(2 - team, WARPS);
  }

 private:
  static_assert(TEAMS <= 2);
  const int team;
  u32 count = 0;
};
