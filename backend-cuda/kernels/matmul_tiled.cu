// Matmul for many rows, at the speed of the tensor cores.
// Constants: BLOCKS, WARPS, TEAMS, STRIPS, ROWS, SLOT_SPANS, SLOT_SLABS, Kinds, Epilogue.
//
// A persistent cluster of BLOCKS blocks computes *patches* of ROWS rows. The first WARPS warps of each block decode
// STRIPS strips each into registers, as operand A; with wgmma they decode the next few octets while the last are
// multiplied. The other warps fill two rings: one with SLOT_SPANS spans of each strip at a time, and one with
// SLOT_SLABS slabs of the operand, which the cluster reads once for all its blocks.
//
// With two TEAMS, the two halves of those WARPS take patches in turn, so that one multiplies while the other writes its
// results.
#include "epilogue.cuh"
#include "problem.cuh"
#include "wgmma.cuh"
#include "work_share.cuh"

constexpr int TEAM_WARPS = WARPS / TEAMS, BLOCK_STRIPS = TEAM_WARPS * STRIPS, SLAB_BYTES = ROWS * SLAB_ROW_BYTES;
constexpr int SLOT_OCTETS = SLOT_SLABS * 2;
// The octets whose products are one group. Teams lack the registers for two. In ragged tiles ptxas serializes groups
// that have no branch between them, so no slot of the operand may hold more than two.
constexpr int GROUP_OCTETS = HAS_WGMMA && TEAMS == 1 ? 2 : 1;
static_assert(!HAS_WGMMA || SLOT_OCTETS <= 2 * GROUP_OCTETS);

using WeightFillers = Fillers<WARPS, 2>;
using OperandFillers = Fillers<WARPS + 2, 2>;

// The operand's ring comes first, as its slabs need the most alignment.
struct Rings {
  u8* memory;
  Ring &weights, &operand;

  DEVICE u8* operand_slot(int slot) const { return memory + slot * (SLOT_SLABS * SLAB_BYTES); }
  DEVICE u8* weight_slot(const TiledArgs& args, int slot) const {
    return operand_slot(args.operand_slots) + slot * args.weight_slot_bytes;
  }
};

struct Range {
  int first, end;
};

struct Patch {
  Problem problem;
  // Of this block.
  int first_strip, first_row;

  static DEVICE Patch of(const TiledArgs& args, u32 index) {
    const u32 band = index / args.band_patches, within = index % args.band_patches;
    const auto strip_of = [](int unit) { return int(unit * BLOCKS + blockIdx.x % BLOCKS) * BLOCK_STRIPS; };
#if EXPERTS
    // A group is one patch of rows, and patches go through its strips before the next group's.
    return {{args.matmul, args.matmul.groups.list[band]}, strip_of(within), 0};
#else
    // Patches go through every strip for one *band* of rows, whose operand stays in the L2 cache, and then the next
    // band.
    const u32 rows = smaller<u32>(args.band_rows, args.row_patches - band * args.band_rows), unit = within / rows;
    const Part& part = part_of(args.matmul, unit);
    return {{args.matmul, part},
            strip_of(unit - part.first_unit),
            int(band * args.band_rows + within - unit * rows) * ROWS};
#endif
  }

  // The share of a row that `work` covers, in units of which a tile has PER_TILE. The shared expert's rows may differ
  // in length from the others'.
  template <int PER_TILE>
  DEVICE Range units(const Work& work) const {
    const int end = GROUPED ? divide_up(problem.x().width, TILE_COLUMNS) : work.end_tile;
    if (PER_TILE == 1) return {work.first_tile, end};
    const int spans = divide_up(problem.x().width, SPAN_COLUMNS);
    return {work.first_tile * PER_TILE, smaller(end * 2, spans) * (PER_TILE / 2)};
  }

  DEVICE Range weight_slots(const Work& work) const { return units<2 / SLOT_SPANS>(work); }
  DEVICE Range operand_slots(const Work& work) const { return units<4 / SLOT_SLABS>(work); }
};

// Copies a span of some strips, and lays it out as their tiles would be if the row were no longer. Only f16 is cut so,
// as its packets have no padding.
DEVICE void copy_span(Fill<WeightFillers>& fill, u8* to, const u8* tiles, int strips, int runs, int span, Reads reads) {
  constexpr int RUN_BYTES = 8 * RUN_COLUMNS * sizeof(f16);
  const int bytes = smaller(runs - span * 4, 4) * RUN_BYTES;
  const u8* from = tiles + span * 4 * RUN_BYTES;
#pragma unroll 1
  for (int half = 0; half < 2 * strips; half++, to += bytes, from += runs * RUN_BYTES)
    fill.copy(to, from, bytes, reads);
}

DEVICE void stream_weights(const TiledArgs& args, const Rings& rings) {
  if (GROUPED) await_previous_launch();
  WorkShare share(args);
  Cursor at;
  for (Work work; share.next(work);) {
    const Patch patch = Patch::of(args, work.patch);
    const Matrix matrix = patch.problem.part().matrix;
    const int strips = smaller(BLOCK_STRIPS, matrix.strips - patch.first_strip);
    const Range slots = patch.weight_slots(work);
#pragma unroll 1
    for (int slot = slots.first; slot < slots.end; slot++, at.advance(args.weight_slots)) {
      Fill<WeightFillers> fill(rings.weights, at);
      if (strips <= 0) continue;
      const int tile = SLOT_SPANS == 2 ? slot : slot / 2;
      const Reads reads = args.row_patches == 1 ? Reads::ONCE : Reads::AGAIN;
      u8 *to = rings.weight_slot(args, at.slot), *from = tile_of(matrix, patch.first_strip, tile);
      if constexpr (SLOT_SPANS == 2) {
        fill.copy(to, from, strips * bytes_of(matrix, tile), reads);
      } else {
        copy_span(fill, to, from, strips, runs_in_tile(patch.problem.x().width, tile), slot % 2, reads);
      }
    }
  }
}

DEVICE void stream_operand(const TiledArgs& args, const Rings& rings) {
  WorkShare share(args);
  await_previous_launch();
  Cursor at;
  for (Work work; share.next(work);) {
    const Patch patch = Patch::of(args, work.patch);
    const Activations& x = patch.problem.x();
    const Range slots = patch.operand_slots(work);
    const u32 slab_stride = x.rows * SLAB_ROW_BYTES;
    const int first_row = patch.first_row, bytes = smaller(ROWS, x.rows - first_row) * SLAB_ROW_BYTES;
    const u8* first = x.operand + first_row * SLAB_ROW_BYTES;
#pragma unroll 1
    for (int slot = slots.first; slot < slots.end; slot++, at.advance(args.operand_slots)) {
      const u8* from = first + u64(slab_stride) * u32(slot * SLOT_SLABS);
      Fill<OperandFillers> fill(rings.operand, at);
#pragma unroll
      for (int i = 0; i < SLOT_SLABS; i++)
        fill.copy_together<BLOCKS>(rings.operand_slot(at.slot) + i * SLAB_BYTES, from + i * slab_stride, bytes);
    }
  }
}

// A warp's sums, and its places in the rings.
struct Multiplier {
  const TiledArgs& args;
  const Rings rings;
  // Within its team.
  const int warp;
  Turns turns;
  Cursor weights_at, operand_at;
  f32 sums[STRIPS * ROWS / 2];

  DEVICE auto& sums_of(int strip) { return reinterpret_cast<f32(&)[ROWS / 2]>(sums[strip * ROWS / 2]); }

  // `first` counts octets from the start of the operand's slot.
  DEVICE void multiply_octets(FragmentA (&a)[GROUP_OCTETS][STRIPS][2], int first) {
    const u32 slot = shared_address(rings.operand_slot(operand_at.slot));
#if HAS_WGMMA
#pragma unroll
    for (int i = 0; i < GROUP_OCTETS * STRIPS * 2; i++) pin((&a[0][0][0])[i]);
    begin_products();
#pragma unroll
    for (int i = 0; i < GROUP_OCTETS * 2; i++) {
      const int step = first * 2 + i;
      const u64 b = describe_slabs(slot) + (step / 4 * SLAB_BYTES + step % 4 * 32) / 16;
#pragma unroll
      for (int strip = 0; strip < STRIPS; strip++) wgmma<ROWS>(sums_of(strip), a[i / 2][strip][i % 2], b);
    }
    end_product_group();
#else
    const u32 own = slot + first / 2 * SLAB_BYTES + chunk_offset(0, lane_index() % 8, first % 2 * 4 + lane_index() / 8);
#pragma unroll
    for (int group = 0; group < ROWS / 8; group++) {
      const FragmentA b = load_blocks(own + group * 8 * SLAB_ROW_BYTES);
#pragma unroll
      for (int i = 0; i < 2 * STRIPS; i++) {
        const int strip = i % STRIPS, step = i / STRIPS;
        mma(sums_of(strip) + group * 4, a[0][strip][step], b.blocks[2 * step], b.blocks[2 * step + 1]);
      }
    }
#endif
  }

  // The usual lengths have code of their own, with no branch in it.
  template <class Weights>
  DEVICE void load(Weights (&weights)[STRIPS], int runs, int span) const {
    const auto load_strips = [&](int runs) {
      const u8* tiles = rings.weight_slot(args, weights_at.slot) + warp * STRIPS * Weights::bytes(runs);
#pragma unroll
      for (int strip = 0; strip < STRIPS; strip++)
        weights[strip].load(tiles + strip * Weights::bytes(runs), runs, span, lane_index());
    };
    runs == TILE_RUNS ? load_strips(TILE_RUNS) : runs == 4 && span == 0 ? load_strips(4) : load_strips(runs);
  }

  template <class Weights>
  DEVICE void multiply(const Patch& patch, const Work& work) {
    const Range slots = patch.weight_slots(work);
    // The operand's last slot, which products may still be reading.
    int in_use = -1;
#pragma unroll 1
    for (int slot = slots.first; slot < slots.end; slot++, weights_at.advance(args.weight_slots)) {
      const int width = patch.problem.x().width;
      const int runs =
          SLOT_SPANS == 2 ? Weights::runs(width, slot) : smaller(Weights::runs(width, slot / 2) - slot % 2 * 4, 4);
      Weights weights[STRIPS];
      rings.weights.await_full(weights_at);
#pragma unroll
      for (int octet = 0; octet < SLOT_SPANS * 4; octet += GROUP_OCTETS) {
        const int span = octet / 4;
        if (span == 1 && runs <= 4) break;
        if (octet % 4 == 0) load(weights, runs, span);
        FragmentA a[GROUP_OCTETS][STRIPS][2];
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
#pragma unroll
          for (int i = 0; i < GROUP_OCTETS; i++) decode_fragments(weights[strip], span, octet % 4 + i, a[i][strip]);
        }
        if constexpr (HAS_WGMMA && Weights::HAS_DECODED_HALF) {
#pragma unroll
          for (int i = 0; i < GROUP_OCTETS * STRIPS * 2; i++) recompute((&a[0][0][0])[i]);
        }
        if (octet % SLOT_OCTETS == 0) rings.operand.await_full(operand_at);
        multiply_octets(a, octet % SLOT_OCTETS);
        // With this team's last slots in hand, the other cannot take an earlier filling of a slot for its own.
        if (octet % 4 == 4 - SLOT_OCTETS && slot + 1 == slots.end && (span == 1 || runs <= 4)) turns.pass();
        if (octet == Weights::LAST_SPAN_LOADED * 4 || (octet == 0 && runs <= 4)) rings.weights.release(weights_at.slot);
        await_products<1>();
        if (octet % SLOT_OCTETS == 0 && in_use >= 0) rings.operand.release<BLOCKS>(in_use);
        if ((octet + GROUP_OCTETS) % SLOT_OCTETS == 0) {
          in_use = operand_at.slot;
          operand_at.advance(args.operand_slots);
        }
      }
    }
    await_products<0>();
    pin(sums);
    rings.operand.release<BLOCKS>(in_use);
  }

  DEVICE void finish(const Patch& patch, int strip) {
    // Loads go in batches, as the compiler cannot move them above the stores. A group is 8 rows, of which a thread
    // has 2.
    constexpr int BATCH = ROWS == 32 || !HAS_WGMMA ? 4 : 8;
    const int index = patch.first_strip + warp * STRIPS + strip, own_row = patch.first_row + lane_index() % 4 * 2;
    if (index >= patch.problem.part().matrix.strips) return;
    const Epilogue epilogue(patch.problem.part(), index, lane_index() / 4, own_row);
    const RowScale* scales = patch.problem.x().scales;
#pragma unroll
    for (int first = 0; first < ROWS / 8; first += BATCH) {
      Packed<RowScale, 2> own_scales[BATCH];
      f32x2 addends[BATCH][2];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        own_scales[i] = reinterpret_cast<const Packed<RowScale, 2>*>(scales + own_row)[(first + i) * 4];
        for (int row = 0; row < 2; row++) addends[i][row] = epilogue.addend((first + i) * 8 + row);
      }
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const f32* own = sums_of(strip) + (first + i) * 4;
        for (int row = 0; row < 2; row++) {
          epilogue.store((first + i) * 8 + row, own_scales[i].at[row], addends[i][row], {own[row], own[row + 2]});
        }
      }
    }
    if (index > 0) return;
    for (int row = patch.first_row + lane_index(); row < patch.first_row + ROWS; row += 32) {
      Epilogue::store_scale(patch.problem.part(), row, scales[row]);
    }
  }

  DEVICE void run() {
    WorkShare share(args);
    await_previous_launch();
    for (Work work; share.next(work); turns.advance()) {
      const Patch patch = Patch::of(args, work.patch);
      if (!turns.is_own()) {
        const Range weights = patch.weight_slots(work), operand = patch.operand_slots(work);
        weights_at.skip(weights.end - weights.first, args.weight_slots);
        operand_at.skip(operand.end - operand.first, args.operand_slots);
        continue;
      }
      const int first_strip = patch.first_strip + warp * STRIPS;
      if (first_strip + STRIPS <= patch.problem.part().matrix.strips)
        prefetch_to_l2(patch.problem.part().matrix.factors + first_strip * 8, STRIPS * 8 * sizeof(f32x2));
      Kinds::with(patch.problem.part().kind, [&](auto weights) {
#pragma unroll
        for (f32& sum : sums) sum = 0;
        pin(sums);
        turns.await();
        multiply<decltype(weights)>(patch, work);
      });
      if (!GROUPED && !share.join<BLOCKS * TEAM_WARPS>(work, blockIdx.x % BLOCKS * TEAM_WARPS + warp, sums)) continue;
#pragma unroll
      for (int strip = 0; strip < STRIPS; strip++) finish(patch, strip);
    }
    if (turns.is_own()) turns.await();
  }
};

KERNEL(TiledArgs, (WARPS + 4) * 32, 1) {
  extern __shared__ __align__(1024) u8 memory[];
  __shared__ Ring barriers[2];
  const int warp = warp_index();
  fetch_arguments(args, warp);
  Ring* both = held(barriers);
  const Rings rings{held(memory), both[0], both[1]};
  Kinds::load_tables(threadIdx.x, blockDim.x);
  rings.weights.init(warp, TEAM_WARPS, WeightFillers::ARRIVALS);
  rings.operand.init(warp, BLOCKS * TEAM_WARPS, OperandFillers::ARRIVALS);
  fence_for_async_units();
  sync_cluster<BLOCKS>();
  if (warp < WARPS) {
    take_registers<WARPS>();
    Multiplier{args, rings, TEAMS == 1 ? warp : warp % TEAM_WARPS, Turns(warp / TEAM_WARPS)}.run();
    // A block must outlast the other's arrivals at its barriers.
    if (BLOCKS > 1) sync_cluster<BLOCKS>();
  } else {
    give_registers();
    WeightFillers::run(warp, [&] { stream_weights(args, rings); });
    OperandFillers::run(warp, [&] { stream_operand(args, rings); });
  }
}
