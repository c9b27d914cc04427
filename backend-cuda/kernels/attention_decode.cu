// Attention for sequences that add one position: norms, RoPE, the cache's update and flash attention in one launch.
// Constants: SLICES, and those of split.cuh.
//
// A team's heads, up to 8, are the 8 columns of `mma`, and positions its 16 rows. Each *stream* takes every STREAMS-th
// 16 positions of the split through its own buffers, and starts before the previous launch ends: only the newest
// position depends on it. A stream is one warp for each *slice* of a head, so a wide head takes no more registers.
#include "mma.cuh"
#include "quads.cuh"
#include "split.cuh"

constexpr int STREAMS = THREADS / 32 / SLICES, BATCH_POSITIONS = 16, ROUND_POSITIONS = STREAMS * BATCH_POSITIONS;
constexpr int SLICE_DIM = PADDED_DIM / SLICES, SLICE_CHUNKS = SLICE_DIM / 8, STEPS = SLICE_DIM / 16;
constexpr int BATCH_BYTES = BATCH_POSITIONS * SLICE_DIM * 2;

// A warp's buffer holds a batch of keys and one of values. At the end a stream's buffers hold its partials.
constexpr int BUFFER_BYTES = 2 * BATCH_BYTES, STREAM_BYTES = SLICES * BUFFER_BYTES;
static_assert(8 * sizeof(Partial) <= STREAM_BYTES);

extern __shared__ __align__(128) u8 memory[];
__shared__ Staged<8> staged;

// A warp's place in the block.
struct Place {
  const u32 warp = warp_index(), stream = warp / SLICES, slice = warp % SLICES;

  DEVICE u8* buffers() const { return memory + stream * STREAM_BYTES; }
  DEVICE u8* batch(Role role) const { return buffers() + slice * BUFFER_BYTES + role * BATCH_BYTES; }
  DEVICE u32 first_chunk() const { return slice * SLICE_CHUNKS; }

  DEVICE void sync_stream() const {
    if (SLICES > 1) sync_warps(1 + stream, SLICES);
  }

  // Starts to copy its slice of 16 positions of a sheet into slabs of 16 rows.
  DEVICE void fetch(Role role, const u8* sheet, u32 position) const {
    const int lane = lane_index(), first = position % PAGE_POSITIONS;
    u8* to = batch(role);
    u8* own_to = static_cast<u8*>(__cvta_shared_to_generic(opaque(shared_address(to) + lane * 16)));
    const u8* own = sheet + ((first_chunk() / 8 * PAGE_POSITIONS + first) * SLAB_ROW_BYTES + lane * 16);
#pragma unroll
    for (int i = 0; i < BATCH_BYTES / 512; i++) {
      if constexpr (Cache::IS_SLABS) {
        copy_chunk(own_to + i * 512, own + (i / 4 * PAGE_POSITIONS * SLAB_ROW_BYTES + i % 4 * 512));
      } else {
        const int row = (i * 32 + lane) / SLICE_CHUNKS, chunk = lane % SLICE_CHUNKS;
        *reinterpret_cast<Packed<Pair, 4>*>(to + chunk_offset(BATCH_POSITIONS, row, chunk)) =
            Cache::load(sheet, first + row, first_chunk() + chunk);
      }
    }
  }

  // Waits for a batch, and puts the newest key or value in it if its `row` is there.
  DEVICE void await_batch(Role role, int row) const {
    await_chunks<1>();
    if (SHARES_CACHE || row >= BATCH_POSITIONS) return;
    if (const int chunk = lane_index(); chunk < SLICE_CHUNKS) {
      *reinterpret_cast<Packed<Pair, 4>*>(batch(role) + chunk_offset(BATCH_POSITIONS, row, chunk)) =
          staged.newest[role][first_chunk() + chunk];
    }
    __syncwarp();
  }

  // Adds up the slices' products, through the buffers of keys that they are done with.
  DEVICE void add_slices(Quad& products) const {
    const auto of_slice = [&](u32 slice) -> auto& {
      return reinterpret_cast<Quad*>(buffers() + slice * BUFFER_BYTES)[lane_index()];
    };
    __syncwarp();
    of_slice(slice) = products;
    sync_stream();
    products = of_slice(0);
#pragma unroll
    for (int other = 1; other < SLICES; other++) {
      const Quad more = of_slice(other);
      for (int i = 0; i < 4; i++) products.at[i] += more.at[i];
    }
    sync_stream();
  }
};

// The running softmax of one warp. A thread has heads 2t and 2t + 1.
struct Flash {
  const Place place;
  f32 sums[STEPS][4] = {};
  f32 peaks[2] = {NO_PEAK, NO_PEAK}, totals[2] = {};

  // The weights of a batch as operand B. The newest position is `newest_row` rows after its first.
  DEVICE Packed<u32, 2> weigh(int newest_row, Scoring scoring) {
    const int lane = lane_index();
    const u8 *keys = place.batch(KEY), *queries = staged.queries + chunk_offset(8, 0, place.first_chunk());
    f32 chains[2][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step += 2) {
      const FragmentA b = load_blocks(shared_address(queries) + chunk_offset(8, lane % 8, step * 2 + lane / 8));
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const u32 offset = chunk_offset(BATCH_POSITIONS, lane % 16, (step + i) * 2 + lane / 16);
        mma<Pair>(chains[i], load_blocks(shared_address(keys) + offset), b.blocks[2 * i], b.blocks[2 * i + 1]);
      }
    }
    Quad products;
    for (int i = 0; i < 4; i++) products.at[i] = chains[0][i] + chains[1][i];
    if (SLICES > 1) place.add_slices(products);
    f32 scores[4], fades[2];
    for (int i = 0; i < 4; i++)
      scores[i] =
          sees(newest_row, lane / 4 + i / 2 * 8) ? scoring.capped(products.at[i]) * scoring.factor : -infinity();
    for (int head = 0; head < 2; head++) {
      const f32 peak = fmaxf(peaks[head], reduce_lanes<4>(fmaxf(scores[head], scores[head + 2]), Largest{}));
      fades[head] = fast_exp2(peaks[head] - peak);
      peaks[head] = peak;
      totals[head] *= fades[head];
    }
#pragma unroll
    for (auto& of_step : sums) {
      for (int i = 0; i < 4; i++) of_step[i] *= fades[i % 2];
    }
    Packed<u32, 2> weights;
    for (int half = 0; half < 2; half++) {
      const f32x2 exact{fast_exp2(scores[2 * half] - peaks[0]), fast_exp2(scores[2 * half + 1] - peaks[1])};
      const Pair narrow = ggml_cuda_cast<Pair>(exact);
      totals[0] += ggml_cuda_cast<f32x2>(narrow).x;
      totals[1] += ggml_cuda_cast<f32x2>(narrow).y;
      weights.at[half] = transposed(narrow.bits);
    }
    return weights;
  }

  DEVICE void add(Packed<u32, 2> weights) {
    const int lane = lane_index();
    const u8* values = place.batch(VALUE);
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const u32 offset = chunk_offset(BATCH_POSITIONS, lane / 16 * 8 + lane % 8, step * 2 + lane / 8 % 2);
      mma<Pair>(sums[step], load_transposed_blocks(shared_address(values) + offset), weights.at[0], weights.at[1]);
    }
  }

  DEVICE void write() const {
    const int lane = lane_index();
    Partial* of_heads = reinterpret_cast<Partial*>(place.buffers());
    place.sync_stream();
#pragma unroll
    for (int head = 0; head < 2; head++) {
      Partial& partial = of_heads[lane % 4 * 2 + head];
      const f32 total = reduce_lanes<4>(totals[head], Sum{});
      if (lane < 4 && place.slice == 0) partial.peak = peaks[head], partial.total = total;
#pragma unroll
      for (int i = 0; i < STEPS * 2; i++)
        partial.sums[place.slice * SLICE_DIM + i * 8 + lane / 4] = sums[i / 2][i % 2 * 2 + head];
    }
  }
};

// Leaves each stream's partials in its buffers.
DEVICE void attend(const Task& task) {
  const Place place{};
  const Split& split = task.split;
  const auto start_fetch = [&](Role role, u32 page, int position) {
    if (position < split.end)
      place.fetch(role, sheet_of(task.args, page, task.kv_head) + role * Cache::SHEET_BYTES, position);
    end_chunk_group();
  };
  int position = split.start + place.stream * BATCH_POSITIONS;
  // Pages are looked up a round ahead.
  const u32 first = task.page(position);
  u32 next = task.page(position + ROUND_POSITIONS);
  const Scoring scoring = Scoring::at(task.args, split.position);
  task.stage(staged, [&] {
    start_fetch(KEY, first, position);
    start_fetch(VALUE, first, position);
  });

  Flash flash{place};
  while (position < split.end) {
    const int newest_row = split.position - position;
    position += ROUND_POSITIONS;
    const u32 after = position + ROUND_POSITIONS < split.end ? task.page(position + ROUND_POSITIONS) : 0;
    place.await_batch(KEY, newest_row);
    const auto weights = flash.weigh(newest_row, scoring);
    start_fetch(KEY, next, position);
    place.await_batch(VALUE, newest_row);
    flash.add(weights);
    __syncwarp();
    start_fetch(VALUE, next, position);
    next = after;
  }
  flash.write();
  __syncthreads();
}

KERNEL(AttentionArgs, THREADS, TIER >= 80 ? 2 : 1) {
  int index = first_task(args);
  if (index < 0) {
    // An idle block keeps its place while the next launch lands, which would otherwise put two blocks on this SM.
    await_previous_launch();
    for (const u32 start = clock(); STARTS_EARLY && u32(clock()) - start < 3000;) __nanosleep(100);
  }
#pragma unroll 1
  while (index >= 0) {
    attend(Task(args, index));
    index = finish_task<STREAMS, STREAM_BYTES, BATCH_POSITIONS>(args, staged, reinterpret_cast<Partial*>(memory));
  }
}
