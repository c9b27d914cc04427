// The instructions of builtins.h, after AMD's ISA guides. The layouts of matrices are those that AMD's Matrix
// Instruction Calculator prints.
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>

#include "builtins.h"
#include "device.h"
#include "fibers.h"

namespace {

const std::string DEVICE = setting("DEVICE");
const bool IS_CDNA = DEVICE.starts_with("gfx9"), IS_RDNA3 = DEVICE.starts_with("gfx11"),
           IS_RDNA4 = DEVICE.starts_with("gfx12"), FLUSHES_F16 = DEVICE == "gfx90a";
const int WAVE = wave_size();

void require(bool condition, const char* problem) {
  if (!condition) fault(problem);
}

// A lane that takes no part gives zero in hardware. Here it gives NaN, since no kernel should use it.
[[gnu::always_inline]] int read_lane(int word, int source) {
  own_offer().word = word;
  const Wait wait = source / 32 == lane_index() / 32 ? Wait::SHUFFLE : Wait::OTHER_GROUP;
  const Meeting& meeting = meet(wait, __builtin_return_address(0));
  return meeting.present >> source & 1 ? meeting.offers[source].word : ~0;
}

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x; }
float factor(_Float16 x) { return FLUSHES_F16 && std::fabs(float(x)) < 0x1p-14f ? 0 : float(x); }

template <class Operand>
const Meeting& offer_operands(Operand a, Operand b) {
  Offer& offer = own_offer();
  for (size_t i = 0; i < sizeof a / 2; i++) offer.a[i] = factor(a[i]), offer.b[i] = factor(b[i]);
  return meet(Wait::WHOLE_WAVE);
}

// The sums of a SIZE by SIZE matrix, whose column is the lane modulo SIZE and whose row is row_of(lane / SIZE, index).
// Row i of A, like column i of B, is spread over the lanes i, i + SIZE and so on up to `lanes`, in the same way.
template <int SIZE, int TERMS_PER_LANE, class Sums, class RowOf>
Sums add_products(const Meeting& meeting, int lanes, Sums sums, RowOf row_of) {
  const int column = lane_index() % SIZE, part = lane_index() / SIZE;
  for (size_t index = 0; index < sizeof sums / 4; index++) {
    const int row = row_of(part, index);
    for (int first = 0; first < lanes; first += SIZE) {
      const float *a = meeting.offers[first + row].a, *b = meeting.offers[first + column].b;
      for (int term = 0; term < TERMS_PER_LANE; term++) sums[index] += a[term] * b[term];
    }
  }
  return sums;
}

}  // namespace

void __builtin_amdgcn_wave_barrier() { meet(Wait::SHUFFLE); }

int __builtin_amdgcn_ds_bpermute(int address, int word) { return read_lane(word, address / 4 & (WAVE - 1)); }

int __builtin_amdgcn_ds_swizzle(int word, int pattern) {
  require(pattern < 0x8000, "ds_swizzle is simulated only with masks");
  const int lane = lane_index();
  return read_lane(word, (lane & 32) | (((lane & pattern & 31) | (pattern >> 5 & 31)) ^ (pattern >> 10 & 31)));
}

int __builtin_amdgcn_update_dpp(int, int word, int control, int rows, int banks, bool) {
  require(rows == 15 && banks == 15, "DPP is simulated only for all rows and banks");
  const int lane = lane_index(), row = lane & ~15, amount = control & 15;
  if (control < 0x100) return read_lane(word, (lane & ~3) | (control >> lane % 4 * 2 & 3));
  if (control - amount == 0x120) return read_lane(word, row | ((lane - amount) & 15));
  require(control - amount == 0x160 && !IS_CDNA, "this DPP control is not simulated, or needs RDNA");
  return read_lane(word, lane ^ amount);
}

unsigned __builtin_amdgcn_permlanex16(unsigned, unsigned word, unsigned low, unsigned high, bool, bool) {
  require(!IS_CDNA, "permlanex16 needs RDNA");
  const int lane = lane_index();
  return read_lane(word, ((lane & ~15) ^ 16) | ((lane & 8 ? high : low) >> lane % 8 * 4 & 15));
}

int __builtin_amdgcn_readfirstlane(int word) {
  own_offer().word = word;
  const Meeting& meeting = meet(Wait::ACTIVE_LANES);
  return meeting.offers[std::countr_zero(meeting.present)].word;
}

unsigned long __builtin_amdgcn_uicmp(unsigned a, unsigned b, int comparison) {
  require(comparison == 33, "uicmp is simulated only for inequality");
  own_offer().word = a != b;
  const Meeting& meeting = meet(Wait::ACTIVE_LANES);
  unsigned long lanes = 0;
  for (int lane = 0; lane < WAVE; lane++) lanes |= (meeting.offers[lane].word & 1ul) << lane;
  return lanes & meeting.present;
}

unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned picked = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const unsigned which = selector >> shift & 0xff;
    const bool ones = which > 12 || (which >= 8 && which < 12 && bytes >> ((which - 8) * 16 + 15) & 1);
    picked |= (which < 8 ? bytes >> which * 8 & 0xff : ones * 0xff) << shift;
  }
  return picked;
}

float __builtin_amdgcn_fdot2(SimulatedF16x2 a, SimulatedF16x2 b, float sum, bool) {
  return factor(a.x) * factor(b.x) + factor(a.y) * factor(b.y) + sum;
}

float __builtin_amdgcn_rcpf(float x) { return flushed(1 / flushed(x)); }
float __builtin_amdgcn_rsqf(float x) { return 1 / std::sqrt(flushed(x)); }
float __builtin_amdgcn_sinf(float turns) { return std::sin(2 * std::numbers::pi * turns); }
float __builtin_amdgcn_cosf(float turns) { return std::cos(2 * std::numbers::pi * turns); }

SimulatedF32x4 __builtin_amdgcn_mfma_f32_16x16x16f16(SimulatedF16x4 a, SimulatedF16x4 b, SimulatedF32x4 sums, int cbsz,
                                                     int abid, int blgp) {
  require(IS_CDNA && !(cbsz | abid | blgp), "MFMA needs CDNA, and is simulated only without broadcasts");
  return add_products<16, 4>(offer_operands(a, b), 64, sums, [](int part, int index) { return part * 4 + index; });
}

SimulatedF32x16 __builtin_amdgcn_mfma_f32_32x32x8f16(SimulatedF16x4 a, SimulatedF16x4 b, SimulatedF32x16 sums, int cbsz,
                                                     int abid, int blgp) {
  require(IS_CDNA && !(cbsz | abid | blgp), "MFMA needs CDNA, and is simulated only without broadcasts");
  return add_products<32, 4>(offer_operands(a, b), 64, sums,
                             [](int part, int index) { return index / 4 * 8 + part * 4 + index % 4; });
}

SimulatedF32x8 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(SimulatedF16x16 a, SimulatedF16x16 b, SimulatedF32x8 sums) {
  require(IS_RDNA3, "this WMMA needs RDNA3");
  const Meeting& meeting = offer_operands(a, b);
  require(!std::memcmp(&meeting.offers[lane_index()], &meeting.offers[lane_index() ^ 16], sizeof(Offer)),
          "the halves of a wave gave WMMA different operands");
  return add_products<16, 16>(meeting, 16, sums, [](int part, int index) { return index * 2 + part; });
}

SimulatedF32x8 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(SimulatedF16x8 a, SimulatedF16x8 b,
                                                                SimulatedF32x8 sums) {
  require(IS_RDNA4, "this WMMA needs RDNA4");
  return add_products<16, 8>(offer_operands(a, b), 32, sums, [](int part, int index) { return part * 8 + index; });
}
