// Flash attention for prompts on any GPU, over a cache that already holds their keys and values.
// Constants: THREADS, QUERIES, and those of heads.cuh.
//
// A block's queries stay in shared memory, and each page passes through it a slab at a time: first the keys, then the
// values. The next slab waits in registers. LANES threads share OWN queries, each scoring four of the page's positions
// and then summing four of a slab's columns. Both are dot products of pairs, so the values of two positions are
// interleaved as they arrive, and a *couple* is such two.
#include "query_block.cuh"

constexpr int LANES = 16, OWN = QUERIES * LANES / THREADS, SLABS = PADDED_DIM / SLAB_COLUMNS;
constexpr int COUPLES = PAGE_POSITIONS / 2;
static_assert(THREADS == COUPLES * 8 && PAGE_POSITIONS == LANES * 4);

using Chunk = Packed<Pair, 4>;

struct alignas(128) Memory {
  u8 queries[QUERIES * PADDED_DIM * 2];
  union {
    u8 keys[PAGE_POSITIONS * SLAB_ROW_BYTES];
    Chunk values[COUPLES][SLAB_COLUMNS / 4];
  };
  Chunk weights[QUERIES][COUPLES / 4];
};

DEVICE int lane() { return threadIdx.x % LANES; }
DEVICE int own_query(int index) { return threadIdx.x / LANES * OWN + index; }

// The thread that scores a couple's two positions is the one that writes its weights.
DEVICE int slot_of(int couple, int which) { return couple / 2 + (couple % 2 * 2 + which) * LANES; }

// A thread's share of the next slab: one chunk of both positions of a couple.
class Courier {
 public:
  DEVICE void fetch(const u8* sheet, int slab) {
#pragma unroll
    for (int i = 0; i < 2; i++) chunks[i] = Cache::load(sheet, slot_of(couple(), i), slab * 8 + chunk());
  }

  DEVICE void deliver(Memory& memory, Role role) const {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (role == KEY) {
        *reinterpret_cast<Chunk*>(memory.keys + chunk_offset(PAGE_POSITIONS, slot_of(couple(), i), chunk())) =
            chunks[i];
      } else {
        const auto mix = [&](int pair, u32 bytes) {
          return Pair{pick_bytes(chunks[0].at[2 * i + pair].bits, chunks[1].at[2 * i + pair].bits, bytes)};
        };
        memory.values[couple()][chunk() * 2 + i] = {mix(0, 0x5410), mix(0, 0x7632), mix(1, 0x5410), mix(1, 0x7632)};
      }
    }
    __syncthreads();
  }

 private:
  Chunk chunks[2];

  static DEVICE int couple() { return threadIdx.x / 8; }
  static DEVICE int chunk() { return threadIdx.x % 8; }
};

// One query's running softmax. The total is over this thread's positions.
struct Flash {
  f32 sums[SLABS][4] = {}, peak = NO_PEAK, total = 0;

  // Turns a page's products into the weights of this thread's two couples.
  DEVICE Packed<Pair, 2> weigh(f32 (&scores)[4], int page, int position, Scoring scoring) {
    f32 higher = peak;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const bool seen = sees(position, page * PAGE_POSITIONS + i * LANES + lane());
      scores[i] = seen ? scoring.capped(scores[i]) * scoring.factor : -infinity();
      higher = fmaxf(higher, scores[i]);
    }
    higher = reduce_lanes<1, LANES>(higher, Largest{});
    const f32 fade = fast_exp2(peak - higher);
    peak = higher, total *= fade;
#pragma unroll
    for (int i = 0; i < SLABS * 4; i++) sums[i / 4][i % 4] *= fade;
#pragma unroll
    for (f32& score : scores) total += score = fast_exp2(score - peak);
    return {ggml_cuda_cast<Pair>(f32x2{scores[0], scores[1]}), ggml_cuda_cast<Pair>(f32x2{scores[2], scores[3]})};
  }

  DEVICE void write(const AttentionArgs& args, Query query) const {
    const f32 shrink = inverse_total(reduce_lanes<1, LANES>(total, Sum{}), peak, sink_of(args, query.head));
#pragma unroll
    for (int i = 0; i < SLABS * 2; i++) {
      const int element = i / 2 * SLAB_COLUMNS + lane() * 4 + i % 2 * 2, column = query.head * HEAD_DIM + element;
      if (!query.is_real || element >= HEAD_DIM) return;
      const f32x2 mean{sums[i / 2][i % 2 * 2] * shrink, sums[i / 2][i % 2 * 2 + 1] * shrink};
      store_pairs<1>(args.output, query.row, column, {gated(mean, gate_pair(args, query.row, column))});
    }
  }
};

DEVICE void add_scores(const Memory& memory, int slab, f32 (&scores)[OWN][4]) {
#pragma unroll 1
  for (int chunk = 0; chunk < 8; chunk++) {
    Chunk keys[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      keys[i] = *reinterpret_cast<const Chunk*>(memory.keys + chunk_offset(PAGE_POSITIONS, i * LANES + lane(), chunk));
#pragma unroll
    for (int own = 0; own < OWN; own++) {
      const u32 offset = chunk_offset(QUERIES, own_query(own), slab * 8 + chunk);
      const Chunk query = *reinterpret_cast<const Chunk*>(memory.queries + offset);
#pragma unroll
      for (int i = 0; i < 16; i++)
        scores[own][i % 4] = dot_add(query.at[i / 4], keys[i % 4].at[i / 4], scores[own][i % 4]);
    }
  }
}

DEVICE void add_values(const Memory& memory, int slab, Flash (&flashes)[OWN]) {
#pragma unroll 1
  for (int chunk = 0; chunk < COUPLES / 4; chunk++) {
    Chunk values[4];
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = memory.values[chunk * 4 + i][lane()];
#pragma unroll
    for (int own = 0; own < OWN; own++) {
      const Chunk weights = memory.weights[own_query(own)][chunk];
      f32(&sums)[4] = flashes[own].sums[slab];
#pragma unroll
      for (int i = 0; i < 16; i++) sums[i % 4] = dot_add(weights.at[i / 4], values[i / 4].at[i % 4], sums[i % 4]);
    }
  }
}

KERNEL(AttentionArgs, THREADS) {
  __shared__ Memory memory;
  const Queries queries(args);
  const int first_page = first_seen(queries.first_position()) / PAGE_POSITIONS;
  const int last_page = queries.last_position() / PAGE_POSITIONS;
  const auto keys_of = [&](int page) {
    return sheet_of(args, queries.pages(args)[smaller(page, last_page)], queries.kv_head);
  };
  const u8* keys = keys_of(first_page);
  await_previous_launch();
  Courier courier;
  courier.fetch(keys, 0);
  queries.stage<QUERIES, THREADS / 32>(args, memory.queries, threadIdx.x / 32);

  Flash flashes[OWN];
  for (int page = first_page; page <= last_page; page++) {
    const u8 *values = keys + Cache::SHEET_BYTES, *next_keys = keys_of(page + 1);
    f32 scores[OWN][4] = {};
#pragma unroll 1
    for (int slab = 0; slab < SLABS; slab++) {
      courier.deliver(memory, KEY);
      courier.fetch(slab + 1 < SLABS ? keys : values, (slab + 1) % SLABS);
      add_scores(memory, slab, scores);
    }
#pragma unroll
    for (int own = 0; own < OWN; own++) {
      const int position = queries[own_query(own)].position;
      reinterpret_cast<Packed<Pair, 2>*>(memory.weights[own_query(own)])[lane()] =
          flashes[own].weigh(scores[own], page, position, Scoring::at(args, position));
    }
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
      courier.deliver(memory, VALUE);
      courier.fetch(slab + 1 < SLABS ? values : next_keys, (slab + 1) % SLABS);
      add_values(memory, slab, flashes);
    }
    keys = next_keys;
  }
#pragma unroll
  for (int own = 0; own < OWN; own++) flashes[own].write(args, queries[own_query(own)]);
}
