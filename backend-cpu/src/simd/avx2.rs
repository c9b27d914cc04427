//! AVX2 with FMA and F16C.

use std::arch::x86_64::*;

use super::{NoTiles, Simd, align_frame, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        (present && is_x86_feature_detected!("f16c")).then_some(Self(()))
    }
}

/// Combines the lanes of a vector of floats or of words with a 128-bit instruction.
macro_rules! reduce {
    ($words:expr, $combine:ident, $type:ty) => {{
        let [low, high]: [__m128i; 2] = bytemuck::cast($words);
        let combine = |a, b| bytemuck::cast($combine(bytemuck::cast::<__m128i, _>(a), bytemuck::cast::<__m128i, _>(b)));
        let four = combine(low, high);
        let two = combine(four, _mm_shuffle_epi32::<0b1110>(four));
        bytemuck::cast::<__m128i, [$type; 4]>(combine(two, _mm_shuffle_epi32::<0b01>(two)))[0]
    }};
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const SIGNED_BYTES: bool = true;

    type Floats = __m256;
    type Words = __m256i;
    type Tiles = NoTiles;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            align_frame();
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn load(values: &[f32]) -> __m256 { _mm256_loadu_ps(values[..8].as_ptr()) }
        fn load_f16(bytes: &[u8]) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(bytes[..16].as_ptr().cast())) }
        fn store(vector: __m256, values: &mut [f32]) { _mm256_storeu_ps(values[..8].as_mut_ptr(), vector) }
        fn store_f16(vector: __m256, bytes: &mut [u8]) {
            _mm_storeu_si128(bytes[..16].as_mut_ptr().cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector))
        }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn if_less(a: __m256, b: __m256, then: __m256, otherwise: __m256) -> __m256 {
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b))
        }
        fn total(vector: __m256) -> f32 { reduce!(vector, _mm_add_ps, f32) }
        fn top(vector: __m256) -> f32 { reduce!(vector, _mm_max_ps, f32) }
        fn bits(vector: __m256) -> __m256i { _mm256_castps_si256(vector) }

        fn splat_word(word: i32) -> __m256i { _mm256_set1_epi32(word) }
        fn load_words(bytes: &[u8]) -> __m256i { _mm256_loadu_si256(bytes[..32].as_ptr().cast()) }
        fn load_u16(bytes: &[u8]) -> __m256i { _mm256_cvtepu16_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast())) }
        fn load_i8(bytes: &[u8]) -> __m256i { _mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes[..8].as_ptr().cast())) }
        fn load_i8_pairs(bytes: &[u8]) -> __m256i { _mm256_cvtepi8_epi16(_mm_loadu_si128(bytes[..16].as_ptr().cast())) }
        fn store_i8(words: __m256i, bytes: &mut [u8]) {
            let [low, high]: [__m128i; 2] = bytemuck::cast(_mm256_shuffle_epi8(words, _mm256_set1_epi32(0x0c08_0400)));
            _mm_storel_epi64(bytes[..8].as_mut_ptr().cast(), _mm_unpacklo_epi32(low, high))
        }
        fn total_words(words: __m256i) -> i32 { reduce!(words, _mm_add_epi32, i32) }
        fn top_word(words: __m256i) -> i32 { reduce!(words, _mm_max_epi32, i32) }
        fn max_words(a: __m256i, b: __m256i) -> __m256i { _mm256_max_epi32(a, b) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn add_words(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn shift_left(words: __m256i, bits: usize) -> __m256i {
            _mm256_sllv_epi32(words, _mm256_set1_epi32(bits as i32))
        }
        fn shift_right(words: __m256i, bits: usize) -> __m256i {
            _mm256_srlv_epi32(words, _mm256_set1_epi32(bits as i32))
        }
        fn convert(words: __m256i) -> __m256 { _mm256_cvtepi32_ps(words) }
        fn convert_f16(words: __m256i) -> __m256 {
            _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words)))
        }
        fn convert_f16_pairs(words: __m256i) -> [__m256; 2] {
            [_mm256_cvtph_ps(_mm256_castsi256_si128(words)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(words))]
        }
        fn reinterpret(words: __m256i) -> __m256 { _mm256_castsi256_ps(words) }
        fn look_up(table: [i8; 16], indices: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(table)), indices)
        }
        fn repeat_byte(words: __m256i, byte: usize) -> __m256i {
            let firsts = _mm256_broadcastsi128_si256(_mm_setr_epi32(0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c));
            _mm256_shuffle_epi8(words, _mm256_add_epi8(firsts, _mm256_set1_epi8(byte as i8)))
        }
        fn mul_halves(words: __m256i, factor: u16) -> __m256i {
            _mm256_mullo_epi16(words, _mm256_set1_epi16(factor as i16))
        }
        fn mul_halves_high(words: __m256i, factor: u16) -> __m256i {
            _mm256_mulhi_epu16(words, _mm256_set1_epi16(factor as i16))
        }
        fn store_words(words: __m256i, bytes: &mut [u8]) { _mm256_storeu_si256(bytes[..32].as_mut_ptr().cast(), words) }
        fn prefetch_near(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }

        fn dot(bits: u32, start: __m256i, codes: &[__m256i], activations: &[i32]) -> __m256i {
            // Products are summed in 16 bits for as long as they cannot overflow: eight words of 4-bit codes.
            let narrow_words = (128usize >> bits).clamp(1, codes.len());
            let (mut wide, mut narrow) = (start, _mm256_setzero_si256());
            for word in 0..codes.len() {
                let (codes, activations) = (codes[word], _mm256_set1_epi32(activations[word]));
                // The instruction's first operand is unsigned, so signed codes hand their signs to the second.
                let pairs = match bits {
                    8 => _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(activations, codes)),
                    _ => _mm256_maddubs_epi16(codes, activations),
                };
                narrow = _mm256_add_epi16(narrow, pairs);
                if (word + 1) % narrow_words == 0 {
                    wide = _mm256_add_epi32(wide, _mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
                    narrow = _mm256_setzero_si256();
                }
            }
            wide
        }
    }
}
