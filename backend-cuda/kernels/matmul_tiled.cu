// Matmul for many rows, at the speed of the tensor cores.
// Constants: BLOCKS, WARPS, STRIPS, ROWS, SLOT_SLABS, Kinds, Epilogue.
//
// A persistent cluster of BLOCKS blocks computes *patches* of ROWS rows. The first WARPS warps of each block decode
// STRIPS strips each into registers, as operand A; with wgmma they decode the next few octets while the last are
// multiplied. The other warps fill two rings: one with a tile of each strip, and one with SLOT_SLABS slabs of the
// operand at a time, which the cluster reads once for all its blocks.
#include "epilogue.cuh"
#include "problem.cuh"
#include "wgmma.cuh"
#include "work_share.cuh"

constexpr int BLOCK_STRIPS = WARPS * STRIPS, SLAB_BYTES = ROWS * SLAB_ROW_BYTES;
constexpr int SLOT_OCTETS = SLOT_SLABS * 2, GROUP_OCTETS = HAS_WGMMA && STRIPS == 1 ? 2 : 1;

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

  // The shared expert's rows may differ in length from the others'.
  DEVICE int end_tile(const Work& work) const {
    return GROUPED ? divide_up(problem.x().width, TILE_COLUMNS) : work.end_tile;
  }
};

DEVICE void stream_weights(const TiledArgs& args, const Rings& rings) {
  if (GROUPED) await_previous_launch();
  WorkShare share(args);
  Cursor at;
  for (Work work; share.next(work);) {
    const Patch patch = Patch::of(args, work.patch);
    const Matrix matrix = patch.problem.part().matrix;
    const int strips = smaller(BLOCK_STRIPS, matrix.strips - patch.first_strip);
#pragma unroll 1
    for (int tile = work.first_tile; tile < patch.end_tile(work); tile++, at.advance(args.weight_slots)) {
      Fill<WeightFillers> fill(rings.weights, at);
      if (strips <= 0) continue;
      fill.copy(rings.weight_slot(args, at.slot), tile_of(matrix, patch.first_strip, tile),
                strips * bytes_of(matrix, tile), args.row_patches == 1 ? Reads::ONCE : Reads::AGAIN);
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
    const int slabs = divide_up(x.width, SPAN_COLUMNS) * 2;
    const u32 slab_stride = x.rows * SLAB_ROW_BYTES;
    const int first_row = patch.first_row, bytes = smaller(ROWS, x.rows - first_row) * SLAB_ROW_BYTES;
    const u8* first = x.operand + first_row * SLAB_ROW_BYTES;
#pragma unroll 1
    for (int slab = work.first_tile * 4; slab < smaller(work.end_tile * 4, slabs);
         slab += SLOT_SLABS, at.advance(args.operand_slots)) {
      const u8* from = first + u64(slab_stride) * u32(slab);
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
  const int warp;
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

  template <class Weights>
  DEVICE void multiply(const Patch& patch, const Work& work) {
    // The operand's last slot, which products may still be reading.
    int in_use = -1;
#pragma unroll 1
    for (int tile = work.first_tile; tile < patch.end_tile(work); tile++, weights_at.advance(args.weight_slots)) {
      const int runs = Weights::runs(patch.problem.x().width, tile);
      const u8* tiles = rings.weight_slot(args, weights_at.slot) + warp * STRIPS * Weights::bytes(runs);
      Weights weights[STRIPS];
      rings.weights.await_full(weights_at);
#pragma unroll
      for (int octet = 0; octet < 8; octet += GROUP_OCTETS) {
        const int span = octet / 4;
        if (span * 4 >= runs) break;
        FragmentA a[GROUP_OCTETS][STRIPS][2];
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
          if (octet % 4 == 0) weights[strip].load(tiles + strip * Weights::bytes(runs), runs, span, lane_index());
#pragma unroll
          for (int i = 0; i < GROUP_OCTETS; i++) decode_fragments(weights[strip], span, octet % 4 + i, a[i][strip]);
        }
        if (octet % SLOT_OCTETS == 0) rings.operand.await_full(operand_at);
        multiply_octets(a, octet % SLOT_OCTETS);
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
    for (Work work; share.next(work);) {
      const Patch patch = Patch::of(args, work.patch);
      const int first_strip = patch.first_strip + warp * STRIPS;
      if (first_strip + STRIPS <= patch.problem.part().matrix.strips)
        prefetch_to_l2(patch.problem.part().matrix.factors + first_strip * 8, STRIPS * 8 * sizeof(f32x2));
      Kinds::with(patch.problem.part().kind, [&](auto weights) {
#pragma unroll
        for (f32& sum : sums) sum = 0;
        pin(sums);
        multiply<decltype(weights)>(patch, work);
      });
      if (!GROUPED && !share.join<BLOCKS * WARPS>(work, blockIdx.x % BLOCKS * WARPS + warp, sums)) continue;
#pragma unroll
      for (int strip = 0; strip < STRIPS; strip++) finish(patch, strip);
    }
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
  rings.weights.init(warp, WARPS, WeightFillers::ARRIVALS);
  rings.operand.init(warp, BLOCKS * WARPS, OperandFillers::ARRIVALS);
  fence_for_async_units();
  sync_cluster<BLOCKS>();
  if (warp < WARPS) {
    take_registers<WARPS>();
    Multiplier{args, rings, warp}.run();
    // A block must outlast the other's arrivals at its barriers.
    if (BLOCKS > 1) sync_cluster<BLOCKS>();
  } else {
    give_registers();
    WeightFillers::run(warp, [&] { stream_weights(args, rings); });
    OperandFillers::run(warp, [&] { stream_operand(args, rings); });
  }
}
