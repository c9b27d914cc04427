//! Arm's NEON with the dot-product instructions.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use super::{NoTiles, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Adds the products of each lane's signed bytes with those of one lane of `activations`. Stable Rust has no intrinsic.
#[inline]
#[target_feature(enable = "dotprod")]
fn dot_lane<const LANE: usize>(mut sums: int32x4_t, codes: int32x4_t, activations: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
            inout(vreg) sums, in(vreg) codes, in(vreg) activations, const LANE,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// The first `SIZE` bytes, as any type of that size.
#[inline(always)]
fn read<const SIZE: usize, T: bytemuck::Pod>(bytes: &[u8]) -> T {
    bytemuck::pod_read_unaligned(&bytes[..SIZE])
}

impl Simd for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    const SIGNED_BYTES: bool = true;

    type Floats = float32x4_t;
    type Words = int32x4_t;
    type Tiles = NoTiles;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found this feature.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> float32x4_t {
        // SAFETY: every 64-bit Arm processor has these instructions.
        unsafe { vcvt_f32_f16(vreinterpret_f16_u16(vcreate_u16(read::<8, _>(bytes)))) }
    }

    intrinsics! {
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn load(values: &[f32]) -> float32x4_t { vld1q_f32(values[..4].as_ptr()) }
        fn store(vector: float32x4_t, values: &mut [f32]) { vst1q_f32(values[..4].as_mut_ptr(), vector) }
        fn store_f16(vector: float32x4_t, bytes: &mut [u8]) {
            vst1_u8(bytes[..8].as_mut_ptr(), vreinterpret_u8_f16(vcvt_f16_f32(vector)))
        }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }
        fn if_less(a: float32x4_t, b: float32x4_t, then: float32x4_t, otherwise: float32x4_t) -> float32x4_t {
            vbslq_f32(vcltq_f32(a, b), then, otherwise)
        }
        fn total(vector: float32x4_t) -> f32 { vaddvq_f32(vector) }
        fn top(vector: float32x4_t) -> f32 { vmaxvq_f32(vector) }
        fn bits(vector: float32x4_t) -> int32x4_t { vreinterpretq_s32_f32(vector) }

        fn splat_word(word: i32) -> int32x4_t { vdupq_n_s32(word) }
        fn load_words(bytes: &[u8]) -> int32x4_t { vreinterpretq_s32_u8(vld1q_u8(bytes[..16].as_ptr())) }
        fn load_u16(bytes: &[u8]) -> int32x4_t { vreinterpretq_s32_u32(vmovl_u16(vcreate_u16(read::<8, _>(bytes)))) }
        fn load_i8(bytes: &[u8]) -> int32x4_t {
            vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read::<4, u32>(bytes).into()))))
        }
        fn load_i8_pairs(bytes: &[u8]) -> int32x4_t { vreinterpretq_s32_s16(vmovl_s8(vcreate_s8(read::<8, _>(bytes)))) }
        fn store_i8(words: int32x4_t, bytes: &mut [u8]) {
            let narrow = vmovn_s16(vcombine_s16(vmovn_s32(words), vdup_n_s16(0)));
            bytes[..4].copy_from_slice(&vget_lane_s32::<0>(vreinterpret_s32_s8(narrow)).to_le_bytes())
        }
        fn total_words(words: int32x4_t) -> i32 { vaddvq_s32(words) }
        fn top_word(words: int32x4_t) -> i32 { vmaxvq_s32(words) }
        fn max_words(a: int32x4_t, b: int32x4_t) -> int32x4_t { vmaxq_s32(a, b) }
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
        fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t { veorq_s32(a, b) }
        fn add_words(a: int32x4_t, b: int32x4_t) -> int32x4_t { vaddq_s32(a, b) }
        fn shift_left(words: int32x4_t, bits: usize) -> int32x4_t { vshlq_s32(words, vdupq_n_s32(bits as i32)) }
        fn shift_right(words: int32x4_t, bits: usize) -> int32x4_t {
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(words), vdupq_n_s32(-(bits as i32))))
        }
        fn convert(words: int32x4_t) -> float32x4_t { vcvtq_f32_s32(words) }
        fn convert_f16(words: int32x4_t) -> float32x4_t { vcvt_f32_f16(vreinterpret_f16_s16(vmovn_s32(words))) }
        fn convert_f16_pairs(words: int32x4_t) -> [float32x4_t; 2] {
            let (low, high) = (vreinterpret_f16_s32(vget_low_s32(words)), vreinterpret_f16_s32(vget_high_s32(words)));
            [vcvt_f32_f16(low), vcvt_f32_f16(high)]
        }
        fn reinterpret(words: int32x4_t) -> float32x4_t { vreinterpretq_f32_s32(words) }
        fn look_up(table: [i8; 16], indices: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(table.as_ptr()), vreinterpretq_u8_s32(indices)))
        }
        fn repeat_byte(words: int32x4_t, byte: usize) -> int32x4_t {
            let firsts = vld1q_u8([0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12].as_ptr());
            vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_s32(words), vaddq_u8(firsts, vdupq_n_u8(byte as u8))))
        }
        fn mul_halves(words: int32x4_t, factor: u16) -> int32x4_t {
            vreinterpretq_s32_u16(vmulq_n_u16(vreinterpretq_u16_s32(words), factor))
        }
        fn mul_halves_high(words: int32x4_t, factor: u16) -> int32x4_t {
            let halves = vreinterpretq_u16_s32(words);
            let (first, second) = (vmull_n_u16(vget_low_u16(halves), factor), vmull_high_n_u16(halves, factor));
            vreinterpretq_s32_u16(vuzp2q_u16(vreinterpretq_u16_u32(first), vreinterpretq_u16_u32(second)))
        }
        fn store_words(words: int32x4_t, bytes: &mut [u8]) {
            vst1q_u8(bytes[..16].as_mut_ptr(), vreinterpretq_u8_s32(words))
        }
        fn prefetch_near(address: *const u8) {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
        fn prefetch(address: *const u8) {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }

        fn dot(_bits: u32, start: int32x4_t, codes: &[int32x4_t], activations: &[i32]) -> int32x4_t {
            let mut sums = start;
            for (codes, activations) in codes.as_chunks::<4>().0.iter().zip(activations.as_chunks::<4>().0) {
                let activations = vld1q_s32(activations.as_ptr());
                sums = dot_lane::<0>(sums, codes[0], activations);
                sums = dot_lane::<1>(sums, codes[1], activations);
                sums = dot_lane::<2>(sums, codes[2], activations);
                sums = dot_lane::<3>(sums, codes[3], activations);
            }
            sums
        }
    }
}
