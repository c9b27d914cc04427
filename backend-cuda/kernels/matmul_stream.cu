// Matmul for up to 16 rows, at the speed of memory. Constants: WARPS, ROW_GROUPS (of 8), HELD, Kinds, Epilogue.
//
// There is one block for each SM, and it takes half of the SM, so the next launch can wait beside it. A block owns a
// range of strips. The last four warps fill the rings: the tiles with no wait for the previous launch, as weights are
// constant, and the operand after it. The first WARPS multiply, with the weights as operand A of `mma`, in a grid of
// `strip_lanes` by `tile_lanes`: a ring slot has one tile for each. A sum's order depends on `tile_lanes` alone, so a
// row has the same bits among any number of others.
//
// With HELD above zero there is one row, still in f32, and each block makes the operand for itself.
#include "epilogue.cuh"
#include "matrix.cuh"
#include "prepare.cuh"
#include "wgmma.cuh"

constexpr bool PREPARES = HELD > 0;
constexpr int OPERAND_TILE_BYTES = TILE_COLUMNS * sizeof(f16);

using WeightFillers = Fillers<WARPS, PREPARES ? 4 : 3>;
using OperandFillers = Fillers<WARPS + 3, 1>;

// A block's work: a pass over the tiles for every `strip_lanes` of its strips.
struct Share {
  const StreamArgs& args;
  const Activations& x;
  const Part& part;
  u8* memory;
  Ring &weight_ring, &operand_ring;
  int first_strip, strips, tiles;

  DEVICE Share(const StreamArgs& args, u8* memory, Ring* rings)
      : args(args),
        x(args.matmul.x),
        part(part_of(args.matmul, blockIdx.x)),
        memory(memory),
        weight_ring(rings[0]),
        operand_ring(rings[1]) {
    const u32 block = blockIdx.x - part.first_unit, each = u32(part.matrix.strips) / part.units;
    const u32 extra = part.matrix.strips - each * part.units;
    first_strip = block * each + smaller(block, extra);
    strips = each + (block < extra);
    tiles = divide_up(x.width, TILE_COLUMNS);
  }

  // A slot holds tiles of weights, then their tiles of the operand unless the block makes that itself.
  DEVICE u8* slot(int index) const { return memory + args.ring_offset + index * args.slot_bytes; }
  DEVICE u8* own_operand() const { return memory + args.operand_offset; }

  // Calls use(strip, tile, cursor) with the first strip and tile of each ring slot.
  template <class Use>
  DEVICE void for_each_slot(Use use) const {
    Cursor at;
#pragma unroll 1
    for (int strip = 0; strip < strips; strip += args.strip_lanes) {
#pragma unroll 1
      for (int tile = 0; tile < tiles; tile += args.tile_lanes, at.advance(args.slots)) use(strip, tile, at);
    }
  }
};

// Memory would idle between two launches if this one's ring were already full by then. So it starts to load only when
// the same block of the previous launch has asked for its last weights.
DEVICE void stream_weights(const Share& share) {
  const StreamArgs& args = share.args;
  const Matrix matrix = share.part.matrix;
  if (STARTS_EARLY) set_signal(args.loading + blockIdx.x, 1);
  while (STARTS_EARLY && signal(args.previous_loading + blockIdx.x)) __nanosleep(100);
  int issued = 0, left = divide_up(share.strips, args.strip_lanes) * divide_up(share.tiles, args.tile_lanes);
  Cursor oldest;
  share.for_each_slot([&](int strip, int first_tile, Cursor at) {
    // A deep queue of weights would delay the small loads that everything waits for.
    if (STARTS_EARLY && issued++ >= args.slots_in_flight) {
      share.weight_ring.await_full(oldest);
      oldest.advance(args.slots);
    }
    const int strips = smaller(args.strip_lanes, share.strips - strip),
              end_tile = smaller(first_tile + args.tile_lanes, share.tiles);
    Fill<WeightFillers> fill(share.weight_ring, at);
    u8* to = share.slot(at.slot);
#pragma unroll 1
    for (int tile = first_tile; tile < end_tile; tile++, to += args.strip_lanes * matrix.tile_bytes) {
      fill.copy(to, tile_of(matrix, share.first_strip + strip, tile), strips * bytes_of(matrix, tile), Reads::ONCE);
    }
    if (STARTS_EARLY && --left == 0) set_signal(args.loading + blockIdx.x, 0);
  });
}

DEVICE void stream_operand(const Share& share) {
  const int span_bytes = share.x.rows * OPERAND_TILE_BYTES / 2, spans = divide_up(share.x.width, SPAN_COLUMNS);
  share.for_each_slot([&](int, int tile, Cursor at) {
    const int bytes = smaller(share.args.tile_lanes * 2, spans - tile * 2) * span_bytes;
    Fill<OperandFillers>(share.operand_ring, at)
        .copy(share.slot(at.slot) + share.args.operand_offset, share.x.operand + tile * 2 * span_bytes, bytes,
              Reads::AGAIN);
  });
}

DEVICE RowScale prepare_operand(const Share& share) {
  constexpr int TILES_HELD = larger(HELD, 1);
  __shared__ RowSums sums[WARPS * TILES_HELD];
  RowPreparer<WARPS, TILES_HELD> preparer(share.args.how, share.x.width, threadIdx.x);
  await_previous_launch();
  preparer.measure(share.x.values, sums);
  sync_warps(2, WARPS);
  const RowScale scale = preparer.finish(sums, share.own_operand(), 1, 0);
  sync_warps(2, WARPS);
  return scale;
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
DEVICE void join_tile_lanes(const Share& share, int warp, Sums& sums) {
  using Four = Packed<f32, 4>;
  const int strip_lanes = share.args.strip_lanes, warps = strip_lanes * share.args.tile_lanes;
  const auto place = [&](int warp, int group) {
    return reinterpret_cast<Four*>(share.memory) + ((warp - strip_lanes) * ROW_GROUPS + group) * 32 + lane_index();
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
      const Four theirs = *place(other, group);
      for (int i = 0; i < 4; i++) sums[group][0][i] += theirs.at[i];
    }
  }
}

// One warp that multiplies. A thread's *cells* are rows 2t and 2t + 1 of each group.
struct Multiplier {
  static constexpr int CELLS = PREPARES ? 1 : 2 * ROW_GROUPS;

  const Share& share;
  const StreamArgs& args;
  const int warp, rows, tile_lane, strip_lane, own_row;
  const u8 *own_weights, *own_operand;

  DEVICE Multiplier(const Share& share, int warp)
      : share(share),
        args(share.args),
        warp(warp),
        rows(PREPARES ? 1 : share.x.rows),
        tile_lane(__shfl_sync(~0u, u32(warp) / args.strip_lanes, 0)),
        strip_lane(warp - tile_lane * args.strip_lanes),
        own_row(lane_index() % 4 * 2),
        own_weights(held(share.slot(0) + tile_lane * args.strip_lanes * share.part.matrix.tile_bytes)),
        own_operand(held(PREPARES ? share.own_operand()
                                  : share.slot(0) + args.operand_offset + tile_lane * rows * OPERAND_TILE_BYTES)) {}

  static DEVICE int row_of(int cell) { return cell / 2 * 8 + cell % 2; }

  DEVICE Epilogue epilogue_of(int strip) const {
    const bool finishes = tile_lane == 0 && strip < share.strips;
    return Epilogue(share.part, share.first_strip + (finishes ? strip : 0), lane_index() / 4,
                    finishes ? own_row : rows);
  }

  template <class Weights>
  DEVICE void sum_strip(int strip, Cursor& at, Sums& sums) const {
    const int own_end = strip < share.strips ? share.tiles : 0, end = share.tiles + tile_lane;
#pragma unroll 1
    for (int tile = tile_lane; tile < end; tile += args.tile_lanes, at.advance(args.slots)) {
      const int runs = Weights::runs(share.x.width, tile), offset = at.slot * args.slot_bytes;
      const u32 operand = shared_address(own_operand) + (PREPARES ? tile * OPERAND_TILE_BYTES : offset);
      const auto multiply = [&](int runs) {
        multiply_tile<Weights>(own_weights + offset + strip_lane * Weights::bytes(runs), runs, operand, rows, sums);
      };
      share.weight_ring.await_full(at);
      if (!PREPARES) share.operand_ring.await_full(at);
      // A whole tile has code of its own, with no branch in it.
      if (tile < own_end) runs == TILE_RUNS ? multiply(TILE_RUNS) : multiply(runs);
      share.weight_ring.release(at.slot);
      if (!PREPARES) share.operand_ring.release(at.slot);
    }
  }

  DEVICE void run() const {
    const int warps = args.strip_lanes * args.tile_lanes;
    Epilogue epilogue = epilogue_of(strip_lane);
    RowScale scales[CELLS];
    if constexpr (PREPARES) {
      scales[0] = prepare_operand(share);
    } else {
      await_previous_launch();
#pragma unroll
      for (int cell = 0; cell < CELLS; cell++) scales[cell] = share.x.scales[own_row + row_of(cell)];
    }
    if (warp >= warps) return;

    Cursor at;
#pragma unroll 1
    for (int first = 0; first < share.strips; first += args.strip_lanes) {
      if (first > 0) epilogue = epilogue_of(first + strip_lane);
      f32x2 addends[CELLS];
#pragma unroll
      for (int cell = 0; cell < CELLS; cell++) addends[cell] = epilogue.addend(row_of(cell));
      Sums sums = {};
      Kinds::with(share.part.kind, [&](auto weights) { sum_strip<decltype(weights)>(first + strip_lane, at, sums); });

      if (first > 0 && args.tile_lanes > 1) sync_warps(1, warps);
      join_tile_lanes(share, warp, sums);
#pragma unroll
      for (int cell = 0; cell < CELLS; cell++) {
        const f32* own = sums[cell / 2][0] + cell % 2;
        epilogue.store(row_of(cell), scales[cell], addends[cell], {own[0], own[2]});
      }
    }
    if (blockIdx.x > 0 || threadIdx.x >= 4) return;
#pragma unroll
    for (int cell = 0; cell < CELLS; cell++) Epilogue::store_scale(share.part, own_row + row_of(cell), scales[cell]);
  }
};

// Each of an SM's four schedulers has its own registers, and a block may take only half of any of them.
KERNEL(StreamArgs, (WARPS + 4) * 32, TIER >= 90 ? 2 : 1) {
  extern __shared__ __align__(128) u8 memory[];
  __shared__ Ring rings[2];
  const int warp = warp_index();
  fetch_arguments(args, warp);
  const Share share(args, held(memory), held(rings));
  Kinds::load_tables(threadIdx.x, blockDim.x);
  share.weight_ring.init(warp, args.strip_lanes * args.tile_lanes, WeightFillers::ARRIVALS);
  if (!PREPARES) share.operand_ring.init(warp, args.strip_lanes * args.tile_lanes, OperandFillers::ARRIVALS);
  fence_for_async_units();
  __syncthreads();
  if (warp < WARPS) {
    take_registers<WARPS, 2>();
    Multiplier(share, warp).run();
  } else {
    give_registers();
    WeightFillers::run(warp, [&] { stream_weights(share); });
    if (warp != WARPS + 3) return;
    if (STARTS_EARLY)
      prefetch_to_l2(share.part.matrix.factors + share.first_strip * 8, share.strips * 8 * sizeof(f32x2));
    await_previous_launch();
    if (!PREPARES) OperandFillers::run(warp, [&] { stream_operand(share); });
  }
}
