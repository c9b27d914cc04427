// Carries a delta net's state from chunk to chunk: see `delta_chunk.cuh`. Constants: SLOTS, SLOT_BYTES.
//
// A block takes one share of the columns of one head of one span. Each of four warps holds 16 columns of the state,
// transposed, as f32 sums. Everything is computed transposed, so that one product's sums are the next one's left
// operand and never leave the registers. Four more warps fill a ring, with two slots for each chunk.
//
// Before each chunk a warp takes a new power of two, under which f16 holds both its state and the chunk's writes.
// Values down to about 1e-7 of the largest of those keep their full precision.
#include "delta_chunk.cuh"

constexpr int WARPS = SHARE_COLUMNS / 16;
using Team = Fillers<WARPS, 4>;

struct FirstSlot {
  KeyRecord unit;
  Summary summary;
};

struct SecondSlot {
  Products products;
  ValueShare values;
};
static_assert(larger(sizeof(FirstSlot), sizeof(SecondSlot)) <= SLOT_BYTES && SLOT_BYTES % 1024 == 0);

extern __shared__ __align__(1024) u8 memory[];

template <class Slot>
DEVICE Slot& slot_at(Cursor at) {
  return *reinterpret_cast<Slot*>(memory + at.slot * SLOT_BYTES);
}

template <class T>
DEVICE void copy(Fill<Team>& fill, T& to, const T& from) {
  fill.copy(reinterpret_cast<u8*>(&to), reinterpret_cast<const u8*>(&from), sizeof(T), Reads::AGAIN);
}

DEVICE void stream_chunks(Ring& ring, const ChunkRecord* records, int chunks, int head, int share) {
  Cursor at;
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; chunk++) {
    const HeadRecord& own = records[chunk].heads[head];
    {
      Fill<Team> fill(ring, at);
      copy(fill, slot_at<FirstSlot>(at).unit, records[chunk].key_heads[key_head_of(head)]);
      copy(fill, slot_at<FirstSlot>(at).summary, own.summary);
    }
    at.advance(SLOTS);
    {
      Fill<Team> fill(ring, at);
      copy(fill, slot_at<SecondSlot>(at).products, own.products);
      copy(fill, slot_at<SecondSlot>(at).values, own.values[share]);
    }
    at.advance(SLOTS);
  }
}

// One group of products: sums (+)= a * the transpose of slabs that have a row for each column of the sums.
template <bool ADD, int SUMS, int STEPS>
DEVICE void multiply(f32 (&sums)[SUMS], const FragmentA (&a)[STEPS], const u8* slabs) {
  constexpr int COLUMNS = 2 * SUMS;
#if HAS_WGMMA
  const u64 b = describe_slabs(shared_address(slabs));
  wgmma<COLUMNS, f16x2, false, ADD>(sums, a[0], b);
#pragma unroll
  for (int step = 1; step < STEPS; step++) {
    wgmma<COLUMNS>(sums, a[step], b + (step / 4 * COLUMNS * SLAB_ROW_BYTES + step % 4 * 32) / 16);
  }
  end_product_group();
#else
#pragma unroll
  for (f32& sum : sums) sum = ADD ? sum : 0;
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
#pragma unroll
    for (int tile = 0; tile < COLUMNS / 16; tile++) {
      add_product(sums + 8 * tile, a[step],
                  load_blocks(tile_address<true, COLUMNS>(shared_address(slabs), tile, step)));
    }
  }
#endif
}

template <int STEPS>
DEVICE void narrow_all(const f32 (&sums)[8 * STEPS], FragmentA (&a)[STEPS]) {
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    a[step] = narrowed(sums + 8 * step);
    pin(a[step]);
  }
}

// One warp's columns. A thread's upper and lower rows of sums stand for two neighbouring columns.
class Scanner {
 public:
  DEVICE Scanner(const Span& span, int head, int share, int warp)
      : span(span),
        head(head),
        column_in_share(warp * 16 + lane_row() * 2),
        column(share * SHARE_COLUMNS + column_in_share) {
#pragma unroll
    for (int i = 0; i < KEY_DIM / 2; i += 2) {
      const f32x2 pair = load_if(span.has_past, reinterpret_cast<const f32x2*>(span.before + place_of(i)), {});
      state[i] = pair.x, state[i + 1] = pair.y;
    }
  }

  DEVICE void advance(Ring& ring, Cursor& at, int first_row) {
    const FirstSlot& first = slot_at<FirstSlot>(at);
    const int first_index = at.slot;
    ring.await_full(at);
    at.advance(SLOTS);
    const Summary summary = first.summary;
    rescale(summary.peak);
    FragmentA narrow_state[KEY_TILES], narrow_writes[ROW_TILES];
    narrow_all(state, narrow_state);
    Rows writes, results;
    begin_products();
    multiply<false>(writes, narrow_state, first.unit.keys);
    multiply<false>(results, narrow_state, first.unit.queries);
#pragma unroll
    for (f32& held : state) held *= summary.kept;
    pin(state);

    const SecondSlot& second = slot_at<SecondSlot>(at);
    const RowFactors& factors = second.products.factors;
    ring.await_full(at);
    Rows values;
    load_values(second, values);
    await_products<1>();
    pin(writes);
#pragma unroll
    for (int i = 0; i < CHUNK_ROWS / 2; i++) {
      values[i] = fmaf(-factors.value_and_recall[pair_of(i)].at[2 + i % 2], writes[i], values[i]);
    }
    narrow_all(values, narrow_writes);
    await_products<0>();
    pin(results);
    ring.release(first_index);
    unit /= PRODUCT_GAIN;

    f32 shrinks[CHUNK_ROWS / 8][2];
#pragma unroll
    for (int i = 0; i < CHUNK_ROWS / 2; i++) {
      const Quad kept_and_query = factors.kept_and_query[pair_of(i / 4 * 4)];
      results[i] *= kept_and_query.at[i % 2];
      shrinks[i / 4][i % 2] = kept_and_query.at[2 + i % 2] * unit;
    }
    pin(results);
    begin_products();
    multiply<true>(results, narrow_writes, second.products.reads);
    multiply<true>(state, narrow_writes, second.products.writes);
    await_products<1>();
    pin(results);
    const int own_row = first_row + lane_column();
    f32* output = span.output(own_row, head) + column;
#pragma unroll
    for (int i = 0; i < CHUNK_ROWS / 4; i++) {
      const int row = i / 2 * 8 + i % 2, sum = i / 2 * 4 + i % 2;
      const f32 shrink = shrinks[i / 2][i % 2];
      store_if(row < span.rows - own_row, reinterpret_cast<f32x2*>(row_of(output, VALUE_WIDTH, row)),
               {results[sum] * shrink, results[sum + 2] * shrink});
    }
    await_products<0>();
    pin(state);
    ring.release(at.slot);
    at.advance(SLOTS);
  }

  DEVICE void store() const {
#pragma unroll
    for (int i = 0; i < KEY_DIM / 2; i += 2) {
      *reinterpret_cast<f32x2*>(span.after + place_of(i)) = {state[i] * unit, state[i + 1] * unit};
    }
  }

 private:
  using Rows = f32[CHUNK_ROWS / 2];

  const Span& span;
  const int head, column_in_share, column;
  // The true state is this times `unit`.
  f32 state[KEY_DIM / 2], unit = 1;

  // Where one of the state's sums lies in a slot.
  DEVICE u64 place_of(int sum) const { return memory_of(head, column) + sum / 2 % 2 * KEY_DIM + 2 * pair_of(sum); }

  // The pair of the chunk's rows, or of a key's elements, that a sum belongs to.
  static DEVICE int pair_of(int sum) { return sum / 4 * 4 + lane_index() % 4; }

  // A unit key recalls at most sqrt(KEY_DIM) times the state's peak, so the peak stays below a sixteenth of f16's
  // range.
  DEVICE void rescale(u32 value_peak) {
    // With this floor the factor below is finite, even if the state has faded to nothing.
    f32 peaks[4] = {0x1p-60f};
#pragma unroll
    for (int i = 0; i < KEY_DIM / 2; i++) peaks[i % 4] = fmaxf(peaks[i % 4], fabsf(state[i]));
    const f32 own = fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])) * unit;
    const f32 gain = gain_to_fit_f16(larger(__reduce_max_sync(~0u, bit_cast<u32>(own)), value_peak)) / 8;
    const f32 factor = gain * unit;
    unit = inverse_gain(gain);
#pragma unroll
    for (f32& held : state) held *= factor;
  }

  DEVICE void load_values(const SecondSlot& slot, Rows& values) const {
#pragma unroll
    for (int i = 0; i < CHUNK_ROWS / 2; i += 4) {
      const auto words = *reinterpret_cast<const Packed<f16x2, 2>*>(
          slot.values.words + ValueShare::index(pair_of(0), column_in_share) + i * SHARE_COLUMNS);
      const Quad factors = slot.products.factors.value_and_recall[pair_of(i)];
#pragma unroll
      for (int side = 0; side < 2; side++) {
        const f32x2 pair = ggml_cuda_cast<f32x2>(words.at[side]);
        values[i + 2 * side] = pair.x * (factors.at[0] * inverse_gain(unit));
        values[i + 2 * side + 1] = pair.y * (factors.at[1] * inverse_gain(unit));
      }
    }
    pin(values);
  }
};

KERNEL(DeltaPromptArgs, WARPS * 32 + Team::THREADS, 1) {
  __shared__ Ring ring;
  const int warp = warp_index(), head = blockIdx.x / SHARES, share = blockIdx.x % SHARES;
  const DeltaSpan place = args.spans[blockIdx.y];
  const Span span(args.net, place.row);
  const int chunks = divide_up(span.rows, CHUNK_ROWS);
  ring.init(warp, WARPS, Team::ARRIVALS);
  fence_for_async_units();
  __syncthreads();
  if (warp < WARPS) {
    Scanner scanner(span, head, share, warp);
    await_previous_launch();
    Cursor at;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk++) scanner.advance(ring, at, chunk * CHUNK_ROWS);
    scanner.store();
  } else {
    await_previous_launch();
    Team::run(warp, [&] { stream_chunks(ring, &record_of(args.net, place.first_chunk), chunks, head, share); });
  }
}
