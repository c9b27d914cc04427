// Turns a row of f32 into a matmul's operand: the norm's gains, the range guard and the cast. Dividing by the rms is
// left to the row's scale. Sums are taken by tile, so the bits do not depend on how many threads share the row.
#pragma once
#include "operand.cuh"
#include "reduce.cuh"

struct RowSums {
  f32 squares, gained_squares;
  u32 peak;

  DEVICE void add(const RowSums& other) {
    squares += other.squares;
    gained_squares += other.gained_squares;
    peak = larger(peak, other.peak);
  }

  DEVICE RowSums over_lanes() const {
    return {reduce_lanes(squares, Sum{}), reduce_lanes(gained_squares, Sum{}), reduce_lanes(peak, Largest{})};
  }
};

// A gate writes f16 too, but none of its threads knows the row's largest result. So its guard is a bound: by Cauchy and
// Schwarz, neither of its two products exceeds the length of this row times that of its matrix's longest row.
//
// Each of GROUPS groups of 32 threads holds up to HELD tiles of the row, and each thread one chunk of a tile.
template <int GROUPS, int HELD>
class RowPreparer {
 public:
  // Loads the gains, which need not wait for the previous launch.
  DEVICE RowPreparer(const Preparation& how, int width, int thread)
      : how(how), width(width), thread(thread), gate_rows(load_if(how.gate_rows, how.gate_rows, {})) {
#pragma unroll
    for (int held = 0; held < HELD; held++) {
#pragma unroll
      for (int run = 0; run < 4; run++) pairs[held][run] = load(how.gains, held, run, {1, 1});
    }
  }

  // Leaves one entry for each tile in `sums`. The threads must meet before `finish`.
  DEVICE void measure(const f32* row, RowSums* sums) {
    f32x2 values[HELD][4];
#pragma unroll
    for (int held = 0; held < HELD; held++) {
#pragma unroll
      for (int run = 0; run < 4; run++) values[held][run] = load(row, held, run, {});
    }
#pragma unroll
    for (int held = 0; held < HELD; held++) {
      RowSums own{};
      const auto take = [&](f32 value, f32& gained) {
        gained = rounded_product(value, gained);
        own = {fmaf(value, value, own.squares), fmaf(gained, gained, own.gained_squares),
               larger(own.peak, magnitude_bits(gained))};
      };
#pragma unroll
      for (int run = 0; run < 4; run++) {
        take(values[held][run].x, pairs[held][run].x);
        take(column_of(chunk(held), 2 * run + 1) < width ? values[held][run].y : 0, pairs[held][run].y);
      }
      own = own.over_lanes();
      if (thread % 32 == 0 && chunk(held) * 8 < width) sums[chunk(held) / 32] = own;
    }
  }

  DEVICE RowScale finish(const RowSums* sums, u8* operand, int rows, int row) const {
    const RowSums whole = total(sums);
    write(whole, operand, rows, row);
    return scale(whole);
  }

  DEVICE RowSums total(const RowSums* sums) const {
    RowSums total{};
    for (int tile = thread % 32; tile * TILE_COLUMNS < width; tile += 32) total.add(sums[tile]);
    return total.over_lanes();
  }

  DEVICE void write(const RowSums& total, u8* operand, int rows, int row) const {
    const f32 gain = gain_to_fit_f16(total.peak);
#pragma unroll
    for (int held = 0; held < HELD; held++) {
      Packed<f16x2, 4> narrow;
#pragma unroll
      for (int run = 0; run < 4; run++) {
        narrow.at[run] = ggml_cuda_cast<f16x2>(f32x2{pairs[held][run].x * gain, pairs[held][run].y * gain});
      }
      if (chunk(held) / 16 * SPAN_COLUMNS < width) {
        *reinterpret_cast<decltype(narrow)*>(chunk_of(operand, rows, row, chunk(held))) = narrow;
      }
    }
  }

  // Leaves of the row only what `write` loses.
  DEVICE void keep_rounding_errors(const RowSums& total) {
    const f32 gain = gain_to_fit_f16(total.peak);
#pragma unroll
    for (int i = 0; i < HELD * 4; i++) {
      f32x2& pair = pairs[i / 4][i % 4];
      const f32x2 kept = ggml_cuda_cast<f32x2>(ggml_cuda_cast<f16x2>(f32x2{pair.x * gain, pair.y * gain}));
      pair = {pair.x - kept.x * inverse_gain(gain), pair.y - kept.y * inverse_gain(gain)};
    }
  }

  DEVICE RowScale scale(const RowSums& total) const {
    const f32 shrink = how.gains ? inverse_rms(total.squares, width, how.epsilon) : 1;
    const f32 length = shrink * total.gained_squares * rsqrtf(fmaxf(total.gained_squares, 1e-37f));
    const f32 bound = fmaf(gate_rows.x, length, how.gate_offsets[0]) * fmaf(gate_rows.y, length, how.gate_offsets[1]);
    return {shrink * inverse_gain(gain_to_fit_f16(total.peak)), gain_to_fit_f16(magnitude_bits(bound))};
  }

 private:
  const Preparation& how;
  const int width, thread;
  const f32x2 gate_rows;
  f32x2 pairs[HELD][4];

  DEVICE int chunk(int held) const { return held * GROUPS * 32 + thread; }

  DEVICE f32x2 load(const f32* row, int held, int run, f32x2 otherwise) const {
    const int column = column_of(chunk(held), 2 * run);
    return load_if(row && column < width, reinterpret_cast<const f32x2*>(row + column), otherwise);
  }
};
