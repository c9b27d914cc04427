// Matmul for up to 16 rows, at the speed of memory. Constants: WARPS, ROW_GROUPS (of 8), HELD, Kinds, Epilogue.
//
// There is one block for each SM, and it takes half of the SM, so the next launch can wait beside it. A block owns a
// range of strips. The last four warps fill the rings: the tiles with no wait for the previous launch, as weights are
// constant, and the operand after it. The first WARPS multiply, with the weights as operand A of `mma`, in a grid of
// `strip_lanes` by `tile_lanes`: a ring slot has one tile for each. A sum's order depends on `tile_lanes` alone, so a
// row has the same bits among any number of others.
//
// With HELD above zero there is one row, still in f32, and each block makes the operand for itself. With experts, a
// block owns a range of strips of each of a few groups, and cannot ask for weights before it knows which.
#include "epilogue.cuh"
#include "prepare.cuh"
#include "problem.cuh"
#include "quads.cuh"
#include "wgmma.cuh"
#if EXPERTS
#include "routing.cuh"
#endif

constexpr bool PREPARES = HELD > 0;
constexpr int OPERAND_TILE_BYTES = TILE_COLUMNS * sizeof(f16), COPYING_REGISTERS = GROUPED ? 40 : 32;

using WeightFillers = Fillers<WARPS, PREPARES ? 4 : 3>;
using OperandFillers = Fillers<WARPS + 3, 1>;

// Some strips of one problem, which take a pass over the tiles for every `strip_lanes` of them.
struct Share {
  Problem problem;
  int first_strip, strips, tiles;
};

struct Block {
  const StreamArgs& args;
  u8* memory;
  Ring &weight_ring, &operand_ring;

  // A slot holds tiles of weights, then their tiles of the operand unless the block makes that itself.
  DEVICE u8* slot(int index) const { return memory + args.ring_offset + index * args.slot_bytes; }
  DEVICE u8* own_operand() const { return memory + args.operand_offset; }

  // Calls use(share, strip, tile, cursor) with the first strip and tile of each ring slot.
  template <class Shares, class Use>
  DEVICE void for_each_slot(const Shares& shares, Use use) const {
    Cursor at;
    shares.for_each([&](const Share& share) {
#pragma unroll 1
      for (int strip = 0; strip < share.strips; strip += args.strip_lanes) {
#pragma unroll 1
        for (int tile = 0; tile < share.tiles; tile += args.tile_lanes, at.advance(args.slots))
          use(share, strip, tile, at);
      }
    });
  }
};

struct Range {
  u32 first, count;
};

// One of `sharers` equal ranges.
DEVICE Range range_of(u32 total, u32 sharers, u32 index) {
  const u32 each = total / sharers, extra = total - each * sharers;
  return {index * each + smaller(index, extra), each + (index < extra)};
}

#if EXPERTS

// The block's equal part of the passes over every group.
class Shares {
 public:
  explicit DEVICE Shares(const StreamArgs& args) : args(args), groups(args.matmul.groups) {}

  // The warps that copy weights call this before `for_each`. With one row they pick its experts.
  DEVICE void find(int warp) const {
    if (!groups.known_early) await_previous_launch();
    if (!groups.scores) return;
    const int lane = lane_index();
    const int expert = Picker(lane, [&](int i) { return groups.scores[i]; }).expert(largest_in_warp);
    if (lane < SLOTS) picked()[lane] = expert;
    __syncwarp();
    if (warp == WARPS) announce_to_warps(BARRIER, PARTY);
  }

  // The others call this, after the previous launch has ended.
  DEVICE void await() const {
    if (groups.scores) sync_warps(BARRIER, PARTY);
  }

  template <class Use>
  DEVICE void for_each(Use use) const {
    const u32 passes = args.group_passes;
    Range left = range_of((groups.scores ? SLOTS : *groups.count) * passes, gridDim.x, blockIdx.x);
#pragma unroll 1
    while (left.count > 0) {
      const int index = left.first / passes, pass = left.first - index * passes;
      const u32 taken = smaller(left.count, passes - pass);
      left = {left.first + taken, left.count - taken};
      const Problem problem{args.matmul,
                            PREPARES || groups.scores ? lone_group(picked()[index], index) : groups.list[index]};
      const int first = pass * args.strip_lanes;
      const int strips = smaller<int>(taken * args.strip_lanes, problem.part().matrix.strips - first);
      if (strips > 0) use(Share{problem, first, strips, divide_up(problem.x().width, TILE_COLUMNS)});
    }
  }

 private:
  static constexpr int BARRIER = 3, PARTY = WARPS + (PREPARES ? 1 : 2);
  const StreamArgs& args;
  const Groups& groups;

  static DEVICE int* picked() {
    __shared__ int experts[SLOTS];
    return experts;
  }
};

#else

// The block's equal part of one matrix.
struct Shares {
  Share only;

  explicit DEVICE Shares(const StreamArgs& args) : only{{args.matmul, part_of(args.matmul, blockIdx.x)}} {
    const Part& part = only.problem.part();
    const Range strips = range_of(part.matrix.strips, part.units, blockIdx.x - part.first_unit);
    only.first_strip = strips.first, only.strips = strips.count;
    only.tiles = divide_up(args.matmul.x.width, TILE_COLUMNS);
  }

  DEVICE void find(int) const {}
  DEVICE void await() const {}

  template <class Use>
  DEVICE void for_each(Use use) const {
    use(only);
  }
};

#endif

// Memory would idle between two launches if this one's ring were already full by then. So it starts to load only when
// the same block of the previous launch has asked for its last weights.
DEVICE void stream_weights(const Block& block, const Shares& shares) {
  const StreamArgs& args = block.args;
  if (STARTS_EARLY && !GROUPED) set_signal(args.loading + blockIdx.x, 1);
  while (STARTS_EARLY && args.previous_loading && signal(args.previous_loading + blockIdx.x)) __nanosleep(100);
  int issued = 0;
  Cursor oldest;
  block.for_each_slot(shares, [&](const Share& share, int strip, int first_tile, Cursor at) {
    // A deep queue of weights would delay the small loads that everything waits for.
    if (STARTS_EARLY && issued++ >= args.slots_in_flight) {
      block.weight_ring.await_full(oldest);
      oldest.advance(args.slots);
    }
    const Matrix matrix = share.problem.part().matrix;
    const int strips = smaller(args.strip_lanes, share.strips - strip),
              end_tile = smaller(first_tile + args.tile_lanes, share.tiles);
    Fill<WeightFillers> fill(block.weight_ring, at);
    u8* to = block.slot(at.slot);
#pragma unroll 1
    for (int tile = first_tile; tile < end_tile; tile++, to += args.strip_lanes * matrix.tile_bytes) {
      fill.copy(to, tile_of(matrix, share.first_strip + strip, tile), strips * bytes_of(matrix, tile), Reads::ONCE);
    }
  });
  if (STARTS_EARLY) set_signal(args.loading + blockIdx.x, 0);
}

DEVICE void stream_operand(const Block& block, const Shares& shares) {
  block.for_each_slot(shares, [&](const Share& share, int, int tile, Cursor at) {
    const Activations& x = share.problem.x();
    const int span_bytes = x.rows * OPERAND_TILE_BYTES / 2, spans = divide_up(x.width, SPAN_COLUMNS);
    const int bytes = smaller(block.args.tile_lanes * 2, spans - tile * 2) * span_bytes;
    Fill<OperandFillers>(block.operand_ring, at)
        .copy(block.slot(at.slot) + block.args.operand_offset, x.operand + tile * 2 * span_bytes, bytes, Reads::AGAIN);
  });
}

// Waits for the previous launch, and gives the row's scale if the block makes the operand.
DEVICE RowScale await_operand(const Block& block) {
  if constexpr (!PREPARES) {
    await_previous_launch();
    return {};
  } else {
    constexpr int TILES_HELD = larger(HELD, 1);
    __shared__ RowSums sums[WARPS * TILES_HELD];
    const Activations& x = block.args.matmul.x;
    RowPreparer<WARPS, TILES_HELD> preparer(block.args.how, x.width, threadIdx.x);
    await_previous_launch();
    preparer.measure(x.values, sums);
    sync_warps(2, WARPS);
    const RowScale scale = preparer.finish(sums, block.own_operand(), 1, 0);
    sync_warps(2, WARPS);
    return scale;
  }
}

// Two chains of sums halve the wait for each instruction's result.
using Sums = f32[ROW_GROUPS][2][4];

template <class Weights>
DEVICE void multiply_tile(const u8* tile, int runs, u32 operand, int rows, Sums& sums) {
  const int lane = lane_index();
  Weights weights;
#pragma unroll
  for (int span = 0; span < 2; span++) {
    if (span * 4 >= runs) break;
    weights.load(tile, runs, span, lane);
#pragma unroll
    for (int octet = 0; octet < 4; octet++) {
      FragmentA a[2];
      decode_fragments(weights, span, octet, a);
#pragma unroll
      for (int group = 0; group < ROW_GROUPS; group++) {
        const int row = smaller(group * 8 + lane % 8, rows - 1), slab = span * 2 + octet / 2;
        const FragmentA b =
            load_blocks(operand + slab * rows * SLAB_ROW_BYTES + chunk_offset(0, row, octet % 2 * 4 + lane / 8));
        mma(sums[group][0], a[0], b.blocks[0], b.blocks[1]);
        mma(sums[group][1], a[1], b.blocks[2], b.blocks[3]);
      }
    }
  }
}

// Leaves each strip's whole sums with its first tile lane.
DEVICE void join_tile_lanes(const Block& block, int warp, Sums& sums) {
  const int strip_lanes = block.args.strip_lanes, warps = strip_lanes * block.args.tile_lanes;
  const auto place = [&](int warp, int group) {
    return reinterpret_cast<Quad*>(block.memory) + ((warp - strip_lanes) * ROW_GROUPS + group) * 32 + lane_index();
  };
#pragma unroll
  for (int group = 0; group < ROW_GROUPS; group++) {
    f32* own = sums[group][0];
    for (int i = 0; i < 4; i++) own[i] += sums[group][1][i];
    if (warp >= strip_lanes) *place(warp, group) = {own[0], own[1], own[2], own[3]};
  }
  if (warps == strip_lanes) return;
  sync_warps(1, warps);
  if (warp >= strip_lanes) return;
#pragma unroll 1
  for (int other = warp + strip_lanes; other < warps; other += strip_lanes) {
#pragma unroll
    for (int group = 0; group < ROW_GROUPS; group++) {
      const Quad theirs = *place(other, group);
      for (int i = 0; i < 4; i++) sums[group][0][i] += theirs.at[i];
    }
  }
}

// One warp that multiplies. A thread's *cells* are rows 2t and 2t + 1 of each group.
struct Multiplier {
  static constexpr int CELLS = PREPARES ? 1 : 2 * ROW_GROUPS;

  const Block& block;
  const Share& share;
  const StreamArgs& args;
  const int warp, rows, tile_lane, strip_lane, own_row;
  const u8 *own_weights, *own_operand;

  DEVICE Multiplier(const Block& block, const Share& share, int warp)
      : block(block),
        share(share),
        args(block.args),
        warp(warp),
        rows(PREPARES ? 1 : share.problem.x().rows),
        tile_lane(__shfl_sync(~0u, u32(warp) / args.strip_lanes, 0)),
        strip_lane(warp - tile_lane * args.strip_lanes),
        own_row(lane_index() % 4 * 2),
        own_weights(held(block.slot(0) + tile_lane * args.strip_lanes * share.problem.part().matrix.tile_bytes)),
        own_operand(held(PREPARES ? block.own_operand()
                                  : block.slot(0) + args.operand_offset + tile_lane * rows * OPERAND_TILE_BYTES)) {}

  static DEVICE int row_of(int cell) { return cell / 2 * 8 + cell % 2; }

  DEVICE Epilogue epilogue_of(int strip) const {
    const bool finishes = tile_lane == 0 && strip < share.strips;
    return Epilogue(share.problem.part(), share.first_strip + (finishes ? strip : 0), lane_index() / 4,
                    finishes ? own_row : rows);
  }

  template <class Weights>
  DEVICE void sum_strip(int strip, Cursor& at, Sums& sums) const {
    const int own_end = strip < share.strips ? share.tiles : 0, end = share.tiles + tile_lane;
#pragma unroll 1
    for (int tile = tile_lane; tile < end; tile += args.tile_lanes, at.advance(args.slots)) {
      const int runs = Weights::runs(share.problem.x().width, tile), offset = at.slot * args.slot_bytes;
      const u32 operand = shared_address(own_operand) + (PREPARES ? tile * OPERAND_TILE_BYTES : offset);
      const auto multiply = [&](int runs) {
        multiply_tile<Weights>(own_weights + offset + strip_lane * Weights::bytes(runs), runs, operand, rows, sums);
      };
      block.weight_ring.await_full(at);
      if (!PREPARES) block.operand_ring.await_full(at);
      // A whole tile has code of its own, with no branch in it.
      if (tile < own_end) runs == TILE_RUNS ? multiply(TILE_RUNS) : multiply(runs);
      block.weight_ring.release(at.slot);
      if (!PREPARES) block.operand_ring.release(at.slot);
    }
  }

  // `begin` does what `await_operand` does. `joined` says whether an earlier pass has joined its tile lanes.
  template <class Begin>
  DEVICE void run(Begin begin, Cursor& at, bool& joined) const {
    const int warps = args.strip_lanes * args.tile_lanes;
    Epilogue epilogue = epilogue_of(strip_lane);
    RowScale scales[CELLS] = {begin()};
#pragma unroll
    for (int cell = 0; cell < CELLS && !PREPARES; cell++)
      scales[cell] = share.problem.x().scales[own_row + row_of(cell)];
    if (warp >= warps) return;

#pragma unroll 1
    for (int first = 0; first < share.strips; first += args.strip_lanes) {
      if (first > 0) epilogue = epilogue_of(first + strip_lane);
      f32x2 addends[CELLS];
#pragma unroll
      for (int cell = 0; cell < CELLS; cell++) addends[cell] = epilogue.addend(row_of(cell));
      Sums sums = {};
      Kinds::with(share.problem.part().kind,
                  [&](auto weights) { sum_strip<decltype(weights)>(first + strip_lane, at, sums); });

      if (joined && args.tile_lanes > 1) sync_warps(1, warps);
      joined = true;
      join_tile_lanes(block, warp, sums);
#pragma unroll
      for (int cell = 0; cell < CELLS; cell++) {
        const f32* own = sums[cell / 2][0] + cell % 2;
        epilogue.store(row_of(cell), scales[cell], addends[cell], {own[0], own[2]});
      }
    }
    if (share.first_strip > 0 || threadIdx.x >= 4) return;
#pragma unroll
    for (int cell = 0; cell < CELLS; cell++)
      Epilogue::store_scale(share.problem.part(), own_row + row_of(cell), scales[cell]);
  }
};

DEVICE void multiply(const Block& block, const Shares& shares, int warp) {
  RowScale scale;
  if (GROUPED) {
    scale = await_operand(block);
    shares.await();
  }
  Cursor at;
  bool joined = false;
  shares.for_each([&](const Share& share) {
    Multiplier(block, share, warp).run([&] { return GROUPED ? scale : await_operand(block); }, at, joined);
  });
}

// Each of an SM's four schedulers has its own registers, and a block may take only half of any of them.
KERNEL(StreamArgs, (WARPS + 4) * 32, TIER >= 90 ? 2 : 1) {
  extern __shared__ __align__(128) u8 memory[];
  __shared__ Ring rings[2];
  const int warp = warp_index();
  fetch_arguments(args, warp);
  Ring* both = held(rings);
  const Block block{args, held(memory), both[0], both[1]};
  const Shares shares(args);
  // Finding the experts takes a while, during which the next launch must not start to load.
  if (STARTS_EARLY && GROUPED && threadIdx.x == WARPS * 32) set_signal(args.loading + blockIdx.x, 1);
  Kinds::load_tables(threadIdx.x, blockDim.x);
  block.weight_ring.init(warp, args.strip_lanes * args.tile_lanes, WeightFillers::ARRIVALS);
  if (!PREPARES) block.operand_ring.init(warp, args.strip_lanes * args.tile_lanes, OperandFillers::ARRIVALS);
  fence_for_async_units();
  __syncthreads();
  if (warp < WARPS) {
    take_registers<WARPS, 2, COPYING_REGISTERS>();
    multiply(block, shares, warp);
  } else {
    give_registers<COPYING_REGISTERS>();
    if (WeightFillers::includes(warp)) shares.find(warp);
    WeightFillers::run(warp, [&] { stream_weights(block, shares); });
    if (warp != WARPS + 3) return;
    if (STARTS_EARLY && !GROUPED) {
      shares.for_each([](const Share& share) {
        prefetch_to_l2(share.problem.part().matrix.factors + share.first_strip * 8, share.strips * 8 * sizeof(f32x2));
      });
    }
    await_previous_launch();
    if (PREPARES) return;
    shares.await();
    OperandFillers::run(warp, [&] { stream_operand(block, shares); });
  }
}
