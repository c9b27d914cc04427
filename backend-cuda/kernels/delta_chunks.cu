// All of a delta net's chunked form that does not need the state: see `delta_chunk.cuh`. A block of eight warps takes
// one key head of one chunk, with its value heads, and two blocks share an SM so that one loads while the other solves.
//
// First each warp convolves eight rows, a lane taking four columns. Then four warps hold 16 rows each of Q Kᵀ, and the
// others of K Kᵀ. For each value head these make A, and every warp solves for 16 rows of W, and the first four for M.
#include "delta_chunk.cuh"

constexpr int WARPS = 8, OWN_ROWS = CHUNK_ROWS / WARPS, TILE_BYTES = 16 * SLAB_ROW_BYTES;
// A row that keeps less of the state than 2 to this power counts as keeping that, so that sums stay precise.
constexpr f32 STRONGEST_DECAY = -128;
// A smaller sum of squares is taken for this, which only leaves its row short of unit length.
constexpr f32 TINY = 1e-36f;

// One value head's numbers for each row.
struct alignas(16) HeadRows {
  // The base 2 logarithm of `kept`.
  f32 decay[CHUNK_ROWS];
  // d(last, row) times PRODUCT_GAIN.
  f32 lasting[CHUNK_ROWS];
  f32 strength[CHUNK_ROWS];
  u32 value_peak[CHUNK_ROWS];
};

struct Shared {
  // The queries make way for each warp's solved rows, on their way out.
  KeyRecord unit;
  // -A, as each lane's words of the blocks of `WideTile`s. The tiles on its diagonal are those of (1 + A)⁻¹.
  u32 system[ROW_TILES][ROW_TILES][8][32];
  alignas(16) f32 diagonal_tiles[ROW_TILES][16][16];
  // What the unit keys and queries are to be multiplied by, and their products within a row.
  f32 key_length[CHUNK_ROWS], query_length[CHUNK_ROWS], own_score[CHUNK_ROWS];
  HeadRows heads[GROUP_HEADS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

using Tiles = f32[ROW_TILES][8];

// A tile in twice the precision of f16.
struct WideTile {
  FragmentA high, low;

  static DEVICE WideTile of(const f32* sums) {
    const FragmentA high = narrowed(sums);
    f32 rest[8];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const f32x2 wide = ggml_cuda_cast<f32x2>(f16x2{high.blocks[i]});
      rest[2 * i] = sums[2 * i] - wide.x, rest[2 * i + 1] = sums[2 * i + 1] - wide.y;
    }
    return {high, narrowed(rest)};
  }
};

DEVICE void store_tile(u8* slab_rows, int column_tile, const FragmentA& tile) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    u8* pair = slab_rows + (chunk_offset(0, lane_row(), column_tile * 2 + i / 2) + lane_column() * sizeof(f16));
    *reinterpret_cast<u32*>(pair + rows_down(2 * i) * SLAB_ROW_BYTES) = tile.blocks[i];
  }
}

// Asks for 128 bytes.
DEVICE void prefetch_line(const f32* line) {
#pragma unroll
  for (int i = 0; i < 32; i += 8) asm volatile("prefetch.global.L2 [%0];" ::"l"(line + i));
}

struct Block {
  const Span& span;
  Shared& shared;
  ChunkRecord& record;
  // The chunk's first row is counted within its span.
  const int key_head, first_row, warp, lane;

  DEVICE int own_row(int index) const { return warp * OWN_ROWS + index; }

  // The registers hold the rows of one head at a time, but memory can work on them all.
  DEVICE void prefetch() const {
    const int row = span.first_row + smaller(first_row + own_row(lane / 4), span.rows - 1);
    const f32* quarter = row_of(span.args.mixed, MIXED_WIDTH, row) + lane % 4 * 32;
    prefetch_line(quarter + query_column(key_head));
    prefetch_line(quarter + key_column(key_head));
    for (int member = 0; member < GROUP_HEADS; member++)
      prefetch_line(quarter + value_column(value_head_of(key_head, member)));
  }

  // Leaves the rows at unit length. Those past the span's end are copies, which nothing writes to the state.
  DEVICE void store_unit_rows(Quad (&rows)[OWN_ROWS], u8* to_shared, u8* to_record, f32* lengths) const {
    f32 own_squares = 0;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++) {
      const f32 squares = reduce_lanes(dot(rows[i], rows[i]), Sum{}), shrink = rsqrtf(fmaxf(squares, TINY));
      if (lane == i) own_squares = squares;
      f32(&at)[4] = rows[i].at;
#pragma unroll
      for (f32& element : at) element *= shrink;
      const Packed<f16x2, 2> narrow{ggml_cuda_cast<f16x2>(f32x2{at[0], at[1]}),
                                    ggml_cuda_cast<f16x2>(f32x2{at[2], at[3]})};
      const u32 offset =
          own_row(0) * SLAB_ROW_BYTES + chunk_offset(CHUNK_ROWS, i, lane / 2) + lane % 2 * sizeof(narrow);
      *reinterpret_cast<Packed<f16x2, 2>*>(to_shared + offset) = narrow;
      *reinterpret_cast<Packed<f16x2, 2>*>(to_record + offset) = narrow;
    }
    const f32 length = fast_reciprocal(rsqrtf(fmaxf(own_squares, TINY)));
    if (lane < OWN_ROWS) lengths[own_row(lane)] = key_factor(own_squares) * length;
  }

  DEVICE void make_queries_and_keys() const {
    KeyRecord& to = record.key_heads[key_head];
    Quad queries[OWN_ROWS], keys[OWN_ROWS];
    span.convolve(first_row + own_row(0), query_column(key_head) + 4 * lane, queries);
    store_unit_rows(queries, shared.unit.queries, to.queries, shared.query_length);
    span.convolve(first_row + own_row(0), key_column(key_head) + 4 * lane, keys);
    store_unit_rows(keys, shared.unit.keys, to.keys, shared.key_length);
    // After strong decay this one product is all of a row's result, and it may be near zero, so it is not rounded.
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++) {
      const f32 score = reduce_lanes(dot(queries[i], keys[i]), Sum{});
      if (lane == 0) shared.own_score[own_row(i)] = score;
    }
  }

  DEVICE void make_values(int member) const {
    const int head = value_head_of(key_head, member);
    Quad values[OWN_ROWS];
    span.convolve(first_row + own_row(0), value_column(head) + 4 * lane, values);
    f32 gains[OWN_ROWS];
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++) {
      u32 peak = 0;
#pragma unroll
      for (const f32 value : values[i].at) peak = larger(peak, magnitude_bits(value));
      peak = __reduce_max_sync(~0u, peak);
      gains[i] = gain_to_fit_f16(peak);
      if (lane == 0) shared.heads[member].value_peak[own_row(i)] = peak;
    }
    ValueShare& share = record.heads[head].values[4 * lane / SHARE_COLUMNS];
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i += 2) {
      Packed<f16x2, 4> words;
#pragma unroll
      for (int column = 0; column < 4; column++) {
        words.at[column] =
            ggml_cuda_cast<f16x2>(f32x2{values[i].at[column] * gains[i], values[i + 1].at[column] * gains[i + 1]});
      }
      *reinterpret_cast<Packed<f16x2, 4>*>(share.words + ValueShare::index(own_row(i) / 2, 4 * lane % SHARE_COLUMNS)) =
          words;
    }
  }

  // One warp's work, in which a lane takes two rows.
  DEVICE void make_gates(int member) const {
    const int head = value_head_of(key_head, member);
    const Gates gates(span.args, head);
    f32x2 found[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int row = first_row + 2 * lane + i;
      const f32x2 controls = Gates::load(span.args, span.first_row + smaller(row, span.rows - 1), head);
      found[i] = row < span.rows ? gates.of(controls.x, controls.y) : f32x2{};
      found[i].x = larger(found[i].x, STRONGEST_DECAY);
    }
    f32 total = found[0].x + found[1].x;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const f32 earlier = shuffle_up(total, distance);
      if (lane >= distance) total += earlier;
    }
    HeadRows& rows = shared.heads[member];
    const f32 decays[2] = {total - found[1].x, total}, last = shuffle(total, 31);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      rows.decay[2 * lane + i] = decays[i];
      rows.lasting[2 * lane + i] = fast_exp2(last - decays[i]) * PRODUCT_GAIN;
      rows.strength[2 * lane + i] = found[i].y;
    }
  }

  // Likewise.
  DEVICE void store_factors(int member) const {
    const HeadRows& rows = shared.heads[member];
    HeadRecord& to = record.heads[value_head_of(key_head, member)];
    Quad value_and_recall, kept_and_query;
    u32 peak = 0;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int row = 2 * lane + i;
      const f32 strength = rows.strength[row] * shared.key_length[row], kept = fast_exp2(rows.decay[row]);
      value_and_recall.at[i] = strength * inverse_gain(gain_to_fit_f16(rows.value_peak[row]));
      value_and_recall.at[2 + i] = strength * shared.key_length[row] * kept;
      kept_and_query.at[i] = kept * PRODUCT_GAIN;
      kept_and_query.at[2 + i] = shared.query_length[row] * rsqrtf(KEY_DIM);
      peak = larger(peak, magnitude_bits(strength * bit_cast<f32>(rows.value_peak[row])));
    }
    to.products.factors.value_and_recall[lane] = value_and_recall;
    to.products.factors.kept_and_query[lane] = kept_and_query;
    peak = __reduce_max_sync(~0u, peak);
    if (lane == 31) to.summary = {peak, kept_and_query.at[1]};
  }

  // The first four warps have the queries' scores.
  DEVICE bool has_queries() const { return warp < ROW_TILES; }
  DEVICE int row_tile() const { return u32(warp) % ROW_TILES; }

  // The entries of a table for the row and for the column of one of the thread's scores.
  DEVICE f32 of_row(const f32* table, int sum) const { return (table + row_tile() * 16 + lane_row())[rows_down(sum)]; }
  static DEVICE f32 of_column(const f32* table, int tile, int sum) {
    return (table + lane_column())[tile * 16 + columns_across(sum)];
  }

  // Its row less its column.
  DEVICE int depth(int tile, int sum) const {
    return row_tile() * 16 + lane_row() - lane_column() + (rows_down(sum) - tile * 16 - columns_across(sum));
  }

  DEVICE void score(Tiles& scores) const {
    const u32 keys = shared_address(shared.unit.keys),
              left = has_queries() ? shared_address(shared.unit.queries) : keys;
#pragma unroll
    for (int step = 0; step < KEY_TILES; step++) {
      const FragmentA a = load_blocks(tile_address<false>(left, row_tile(), step));
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; tile++) {
        add_product(scores[tile], a, load_blocks(tile_address<true>(keys, tile, step)));
      }
    }
  }

  // The warp's rows of the lower triangle of Q Kᵀ, or of K Kᵀ without its diagonal.
  DEVICE void mask(Tiles& scores) const {
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) {
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const f32 diagonal = has_queries() && depth(tile, i) == 0 ? of_row(shared.own_score, i) : 0;
        if (depth(tile, i) <= 0) scores[tile][i] = diagonal;
      }
    }
  }

  DEVICE void store_system_tile(int tile, const f32 (&sums)[8]) const {
    const WideTile wide = WideTile::of(sums);
#pragma unroll
    for (int i = 0; i < 8; i++) shared.system[row_tile()][tile][i][lane] = (i < 4 ? wide.high : wide.low).blocks[i % 4];
  }

  // The warp's rows of -A, and the inverse of its tile on the diagonal, of which a lane finds a column.
  DEVICE void make_system(const HeadRows& rows, const Tiles& scores) const {
    f32(&diagonal)[16][16] = shared.diagonal_tiles[row_tile()];
    const auto cell = [&](int sum) -> f32& {
      return (&diagonal[lane_row()][lane_column()])[rows_down(sum) * 16 + columns_across(sum)];
    };
    f32 sums[8], strengths[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const f32 length = of_row(shared.key_length, 2 * i);
      strengths[i] = -of_row(rows.strength, 2 * i) * length * length;
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) {
      if (tile > row_tile()) break;
#pragma unroll
      for (int i = 0; i < 8; i++) sums[i] = scores[tile][i] * strengths[i / 2 % 2];
      if (tile < row_tile()) store_system_tile(tile, sums);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) cell(i) = sums[i];
    __syncwarp();
    // Without its diagonal of ones.
    f32 inverse[16];
#pragma unroll
    for (int row = 0; row < 16; row++) {
      inverse[row] = diagonal[row][lane % 16];
#pragma unroll
      for (int earlier = 0; earlier < row; earlier++)
        inverse[row] = fmaf(diagonal[row][earlier], inverse[earlier], inverse[row]);
    }
    __syncwarp();
#pragma unroll
    for (int row = 0; row < 16; row++) {
      if (lane < 16) diagonal[row][lane] = inverse[row];
    }
    if (lane < 16) diagonal[lane][lane] = 1;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i] = cell(i);
    store_system_tile(row_tile(), sums);
  }

  // sums += left * a tile of the system.
  DEVICE void add_system_product(f32* sums, const WideTile& left, int row_tile, int column_tile) const {
    const u32 address = shared_address(shared.system) + lane * CHUNK_BYTES;
    const u32 tile = address + (row_tile * ROW_TILES + column_tile) * sizeof(WideTile) * 32;
    const FragmentA high = load_transposed_blocks(tile), low = load_transposed_blocks(tile + sizeof(FragmentA) * 32);
    add_product(sums, left.low, high);
    add_product(sums, left.high, low);
    add_product(sums, left.high, high);
  }

  // Finds the 16 rows X for which X (1 + A) = `rows`, which are zero after `last_tile`, and stores them with each sum
  // multiplied by factor(tile, sum).
  template <class Factor>
  DEVICE void solve(Tiles& rows, int last_tile, u8* to, Factor factor) const {
    u8* staged = shared.unit.queries + warp * TILE_BYTES;
#pragma unroll
    for (int tile = ROW_TILES - 1; tile >= 0; tile--) {
      f32 sums[8] = {};
      if (tile <= last_tile) {
        add_system_product(sums, WideTile::of(rows[tile]), tile, tile);
        const WideTile solved = WideTile::of(sums);
#pragma unroll
        for (int earlier = tile - 1; earlier >= 0; earlier--) add_system_product(rows[earlier], solved, tile, earlier);
#pragma unroll
        for (int i = 0; i < 8; i++) sums[i] *= factor(tile, i);
      }
      store_tile(staged, tile, narrowed(sums));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < TILE_BYTES / CHUNK_BYTES; i += 32) {
      reinterpret_cast<Chunk*>(to + warp * TILE_BYTES)[i + lane] = reinterpret_cast<const Chunk*>(staged)[i + lane];
    }
    __syncwarp();
  }

  DEVICE void make_reads(const HeadRows& rows, const Tiles& scores, u8* to) const {
    Tiles reads;
#pragma unroll
    for (int i = 0; i < ROW_TILES * 8; i++) reads[i / 8][i % 8] = scores[i / 8][i % 8];
    solve(reads, warp, to, [&](int tile, int sum) {
      // Above the diagonal it only has to be finite.
      return fast_exp2(fminf(of_row(rows.decay, sum) - of_column(rows.decay, tile, sum), 0)) * PRODUCT_GAIN;
    });
  }

  DEVICE void make_writes(const HeadRows& rows, u8* to) const {
    Tiles writes;
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) {
      const FragmentA keys = load_transposed_blocks(tile_address<true>(shared_address(shared.unit.keys), tile, warp));
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const f32x2 pair = ggml_cuda_cast<f32x2>(f16x2{keys.blocks[i]});
        writes[tile][2 * i] = pair.x, writes[tile][2 * i + 1] = pair.y;
      }
    }
    solve(writes, ROW_TILES - 1, to, [&](int tile, int sum) { return of_column(rows.lasting, tile, sum); });
  }

  DEVICE void make_products(int member, const Tiles& scores) const {
    const HeadRows& rows = shared.heads[member];
    Products& to = record.heads[value_head_of(key_head, member)].products;
    if (!has_queries()) make_system(rows, scores);
    __syncthreads();
    if (has_queries()) make_reads(rows, scores, to.reads);
    make_writes(rows, to.writes);
    __syncthreads();
  }
};

KERNEL(DeltaPromptArgs, WARPS * 32, 2) {
  extern __shared__ __align__(128) u8 memory[];
  const DeltaSpan place = span_of_chunk(args, blockIdx.y);
  const Span span(args.net, place.row);
  const Block block{span,
                    *reinterpret_cast<Shared*>(memory),
                    record_of(args.net, blockIdx.y),
                    int(blockIdx.x),
                    int(blockIdx.y - place.first_chunk) * CHUNK_ROWS,
                    warp_index(),
                    lane_index()};
  await_previous_launch();
  block.prefetch();
  for (int member = block.warp; member < GROUP_HEADS; member += WARPS) block.make_gates(member);
  block.make_queries_and_keys();
#pragma unroll 1
  for (int member = 0; member < GROUP_HEADS; member++) block.make_values(member);
  __syncthreads();

  for (int member = block.warp; member < GROUP_HEADS; member += WARPS) block.store_factors(member);
  Tiles scores = {};
  block.score(scores);
  block.mask(scores);
#pragma unroll 1
  for (int member = 0; member < GROUP_HEADS; member++) block.make_products(member, scores);
}
