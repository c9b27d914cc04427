//! AVX-512 with VNNI, whose one instruction multiplies four bytes into a lane.

use std::arch::x86_64::*;

use super::{IndexPairs, Simd, Table, align_frame, amx::Amx, intrinsics};

/// The entries of a longer table load sooner one by one.
const MOST_PERMUTED: usize = 1024;

#[derive(Clone, Copy)]
pub struct Avx512(Option<Amx>);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl");
        (present && is_x86_feature_detected!("avx512vnni")).then_some(Self(None))
    }

    /// The same with the tile unit, if the processor has one and the system lets this process use it.
    pub fn with_amx(self) -> Option<Self> {
        Amx::detect(self).map(|amx| Self(Some(amx)))
    }

    /// The entries that the halves of each lane name, modulo the table's length. Every 64 entries are permuted and the
    /// right result is kept, as a gather takes a cycle or more for each entry.
    #[inline(always)]
    fn permute<const LEN: usize>(self, table: &Table<LEN>, indices: __m512i) -> [__m512i; 2] {
        let mut found = self.splat_word(0);
        for (index, quarters) in bytemuck::cast_slice::<_, [[u8; 128]; 4]>(&table.folded).iter().enumerate() {
            // SAFETY: `self` proves that the processor has the instructions.
            unsafe {
                let mut entries = [found; 4];
                for (entries, bytes) in entries.iter_mut().zip(quarters) {
                    *entries =
                        _mm512_permutex2var_epi16(self.load_words(bytes), indices, self.load_words(&bytes[64..]));
                }
                let odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
                let upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(128));
                let low = _mm512_mask_blend_epi16(odd, entries[0], entries[1]);
                let high = _mm512_mask_blend_epi16(odd, entries[2], entries[3]);
                let wrapped = _mm512_and_si512(indices, _mm512_set1_epi16((LEN - 1) as i16));
                let reached = _mm512_cmpge_epu16_mask(wrapped, _mm512_set1_epi16((256 * index) as i16));
                found = _mm512_mask_blend_epi16(reached, found, _mm512_mask_blend_epi16(upper, low, high));
            }
        }
        let mut entries = [self.mask(found, 0xffff), self.shift_right(found, 16)];
        for entries in &mut entries {
            *entries = self.mask(self.xor(*entries, self.shift_left(*entries, table.fold)), table.used_bits);
        }
        entries
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const SIGNED_BYTES: bool = false;

    type Floats = __m512;
    type Words = __m512i;
    type Tiles = Amx;

    #[inline(always)]
    fn tiles(self) -> Option<Amx> {
        self.0
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bw,avx512vl,avx512vnni")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            align_frame();
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn gather_bytes(self, table: &Table<256>, words: &[u8]) -> [__m512i; 4] {
        let words = self.load_words(words);
        let [first, third] = self.permute(table, words);
        let [second, fourth] = self.permute(table, self.shift_right(words, 8));
        [first, second, third, fourth]
    }

    #[inline(always)]
    fn gather_pairs<const LEN: usize>(self, table: &Table<LEN>, pairs: &IndexPairs) -> [__m512i; 2] {
        match LEN {
            ..=MOST_PERMUTED => self.permute(table, self.load_words(bytemuck::bytes_of(&pairs.0))),
            _ => table.by_pairs(self, pairs),
        }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(values: &[f32]) -> __m512 { _mm512_loadu_ps(values[..16].as_ptr()) }
        fn load_f16(bytes: &[u8]) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(bytes[..32].as_ptr().cast())) }
        fn store(vector: __m512, values: &mut [f32]) { _mm512_storeu_ps(values[..16].as_mut_ptr(), vector) }
        fn store_f16(vector: __m512, bytes: &mut [u8]) {
            _mm256_storeu_si256(bytes[..32].as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector))
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn if_less(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then)
        }
        fn total(vector: __m512) -> f32 { _mm512_reduce_add_ps(vector) }
        fn top(vector: __m512) -> f32 { _mm512_reduce_max_ps(vector) }
        fn bits(vector: __m512) -> __m512i { _mm512_castps_si512(vector) }

        fn splat_word(word: i32) -> __m512i { _mm512_set1_epi32(word) }
        fn load_words(bytes: &[u8]) -> __m512i { _mm512_loadu_si512(bytes[..64].as_ptr().cast()) }
        fn load_u16(bytes: &[u8]) -> __m512i { _mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes[..32].as_ptr().cast())) }
        fn load_i8(bytes: &[u8]) -> __m512i { _mm512_cvtepi8_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast())) }
        fn load_i8_pairs(bytes: &[u8]) -> __m512i {
            _mm512_cvtepi8_epi16(_mm256_loadu_si256(bytes[..32].as_ptr().cast()))
        }
        fn store_i8(words: __m512i, bytes: &mut [u8]) {
            _mm_storeu_si128(bytes[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(words))
        }
        fn total_words(words: __m512i) -> i32 { _mm512_reduce_add_epi32(words) }
        fn top_word(words: __m512i) -> i32 { _mm512_reduce_max_epi32(words) }
        fn max_words(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi32(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn add_words(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn shift_left(words: __m512i, bits: usize) -> __m512i {
            _mm512_sllv_epi32(words, _mm512_set1_epi32(bits as i32))
        }
        fn shift_right(words: __m512i, bits: usize) -> __m512i {
            _mm512_srlv_epi32(words, _mm512_set1_epi32(bits as i32))
        }
        fn convert(words: __m512i) -> __m512 { _mm512_cvtepi32_ps(words) }
        fn convert_f16(words: __m512i) -> __m512 { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(words)) }
        fn convert_f16_pairs(words: __m512i) -> [__m512; 2] {
            [_mm512_cvtph_ps(_mm512_castsi512_si256(words)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(words))]
        }
        fn reinterpret(words: __m512i) -> __m512 { _mm512_castsi512_ps(words) }
        fn look_up(table: [i8; 16], indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(table)), indices)
        }
        fn repeat_byte(words: __m512i, byte: usize) -> __m512i {
            let firsts = _mm512_set4_epi32(0x0c0c_0c0c, 0x0808_0808, 0x0404_0404, 0);
            _mm512_shuffle_epi8(words, _mm512_add_epi8(firsts, _mm512_set1_epi8(byte as i8)))
        }
        fn mul_halves(words: __m512i, factor: u16) -> __m512i {
            _mm512_mullo_epi16(words, _mm512_set1_epi16(factor as i16))
        }
        fn mul_halves_high(words: __m512i, factor: u16) -> __m512i {
            _mm512_mulhi_epu16(words, _mm512_set1_epi16(factor as i16))
        }
        fn store_words(words: __m512i, bytes: &mut [u8]) { _mm512_storeu_si512(bytes[..64].as_mut_ptr().cast(), words) }
        fn prefetch_near(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }

        fn dot(_bits: u32, start: __m512i, codes: &[__m512i], activations: &[i32]) -> __m512i {
            let mut sum = start;
            for word in 0..codes.len() {
                sum = _mm512_dpbusd_epi32(sum, codes[word], _mm512_set1_epi32(activations[word]));
            }
            sum
        }
    }
}
