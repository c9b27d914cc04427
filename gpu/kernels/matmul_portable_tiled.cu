// Matmul of many rows for any GPU, on WMMA, MFMA or dot products. Constants: THREADS, ROWS, Kinds, Epilogue.
//
// A block takes ROWS rows, and a strip for each of its groups. For each slab of 64 columns the groups decode their
// weights into shared memory, beside the operand, and then each wave multiplies some lines by some rows. A thread has
// both halves of its lines, as an epilogue needs.
#include "matmul_portable.cuh"
#include "platform/matrix_unit.cuh"

using Unit = MatrixUnit;
constexpr int STRIPS = THREADS / 32, LINES = STRIPS * 8, SLAB_CHUNKS = 8;
constexpr int LINE_WAVES = ROWS >= 64 ? 2 : 4, ROW_WAVES = THREADS / WAVE / LINE_WAVES;
// A wave's share, in sixteens.
constexpr int WAVE_LINES = LINES / LINE_WAVES / 16, WAVE_ROWS = ROWS / ROW_WAVES / 16;
static_assert(2 * ROWS <= THREADS);

// Chunk 4o + t of a row is octet o of the run at place t. Chunks are swizzled by the row's index.
template <int COUNT>
struct Slab {
  Octet octets[COUNT][SLAB_CHUNKS];

  DEVICE Octet& at(int index, int chunk) { return octets[index][(chunk ^ index) % SLAB_CHUNKS]; }
};

struct Slabs {
  Slab<LINES> halves[2];
  Slab<ROWS> operand;
};

// A thread's share of the operand's next slab: one octet of the four runs of one row.
class OperandLoader {
 public:
  explicit DEVICE OperandLoader(const Patch& patch)
      : x(patch.problem.x()), row(smaller<int>(patch.first_row + threadIdx.x / 2, x.rows - 1)) {}

  DEVICE void load(int slab) {
    if (threadIdx.x >= 2 * ROWS || slab >= divide_up(x.width, SPAN_COLUMNS) * 2) return;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      pairs[i] = *reinterpret_cast<const Octet*>(
          chunk_of(x.operand, x.rows, row, slab * SLAB_CHUNKS + threadIdx.x % 2 * 4 + i));
    }
  }

  DEVICE void store(Slabs& slabs) const {
    if (threadIdx.x >= 2 * ROWS) return;
#pragma unroll
    for (int place = 0; place < 4; place++) {
      slabs.operand.at(threadIdx.x / 2, threadIdx.x % 2 * 4 + place) = {pairs[0].at[place], pairs[1].at[place],
                                                                        pairs[2].at[place], pairs[3].at[place]};
    }
  }

 private:
  const Activations x;
  const int row;
  Octet pairs[4];
};

struct Multiplier {
  const Patch& patch;
  Slabs& slabs;
  const int lane = threadIdx.x % WAVE, wave = threadIdx.x / WAVE;
  const int first_line = wave % LINE_WAVES * WAVE_LINES * 16, first_row = wave / LINE_WAVES * WAVE_ROWS * 16;
  Unit::Sums sums[WAVE_LINES][2][WAVE_ROWS] = {};

  DEVICE void multiply_slab() {
#pragma unroll 1
    for (int step = 0; step < SLAB_CHUNKS; step += Unit::DEPTH) {
      const auto from = [&](auto& slab, int first) {
        return [&slab, first, step](int index, int chunk) { return slab.at(first + index, step + chunk); };
      };
      Unit::Lines lines[WAVE_LINES * 2];
#pragma unroll
      for (int i = 0; i < WAVE_LINES * 2; i++)
        lines[i] = Unit::lines(lane, from(slabs.halves[i % 2], first_line + i / 2 * 16));
#pragma unroll
      for (int block = 0; block < WAVE_ROWS; block++) {
        const Unit::Rows rows = Unit::rows(lane, from(slabs.operand, first_row + block * 16));
#pragma unroll
        for (int i = 0; i < WAVE_LINES * 2; i++) Unit::multiply(sums[i / 2][i % 2][block], rows, lines[i]);
      }
    }
  }

  template <class Weights>
  DEVICE void multiply() {
    const Matrix matrix = patch.problem.part().matrix;
    const int width = patch.problem.x().width,
              strip = smaller<int>(patch.unit * STRIPS + threadIdx.x / 32, matrix.strips - 1);
    OperandLoader operand(patch);
    operand.load(0);
#pragma unroll 1
    for (int tile = 0; tile * TILE_COLUMNS < width; tile++) {
      const int runs = Weights::runs(width, tile);
      Weights weights;
#pragma unroll
      for (int slab = 0; slab < 4; slab++) {
        if (slab / 2 * 4 >= runs) break;
        if (slab % 2 == 0) weights.load(tile_of(matrix, strip, tile), runs, slab / 2, threadIdx.x % 32);
        __syncthreads();
        operand.store(slabs);
        operand.load(tile * 4 + slab + 1);
#pragma unroll
        for (int octet = 0; octet < 2; octet++) {
          Octet halves[2];
          weights.decode(slab / 2, slab % 2 * 2 + octet, halves[0].at, halves[1].at);
          for (int half = 0; half < 2; half++)
            slabs.halves[half].at(threadIdx.x / 4, octet * 4 + threadIdx.x % 4) = halves[half];
        }
        __syncthreads();
        multiply_slab();
      }
    }
  }

  DEVICE void finish() const {
    const Part& part = patch.problem.part();
    const int own_row = patch.first_row + first_row + Unit::row_of(0, lane);
    const RowScale* scales = patch.problem.x().scales;
#pragma unroll
    for (int i = 0; i < WAVE_LINES; i++) {
      const int line = patch.unit * LINES + first_line + i * 16 + lane % 16;
      if (line / 8 >= part.matrix.strips) break;
      const Epilogue epilogue(part, line / 8, line % 8, own_row);
#pragma unroll
      for (int cell = 0; cell < WAVE_ROWS * Unit::SUMS; cell++) {
        const int block = cell / Unit::SUMS, sum = cell % Unit::SUMS, row = block * 16 + Unit::row_of(sum, 0);
        epilogue.store(row, scales[own_row + row], epilogue.addend(row),
                       {sums[i][0][block][sum], sums[i][1][block][sum]});
      }
    }
    const int row = patch.first_row + threadIdx.x;
    if (patch.unit == 0 && threadIdx.x < ROWS) Epilogue::store_scale(part, row, scales[row]);
  }
};

KERNEL(MatmulArgs, THREADS) {
  __shared__ Slabs slabs;
  Kinds::load_tables(threadIdx.x, THREADS);
  await_previous_launch();
  with_patch(args, [&](const Patch& patch) {
    Multiplier multiplier{patch, slabs};
    Kinds::with(patch.problem.part().kind, [&](auto weights) { multiplier.multiply<decltype(weights)>(); });
    multiplier.finish();
  });
}
