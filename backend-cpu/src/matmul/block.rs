//! The fields, codes and scales that unpackers read from a block.

use castiron_quant::codebook::E2M1_DOUBLED;

use super::{
    group::{Block, Codes, Group, Offsets, tiles_together},
    rounding::RUN,
};
use crate::{
    product::{E4M3, Element},
    simd::Simd,
};

/// The low byte of each half of a word.
pub const EVEN_BYTES: i32 = 0x00ff_00ff;

/// The byte and the shift of one of an array of `BITS`-bit fields, where `STRIDE` neighbours share a shift.
#[inline(always)]
fn locate<const BITS: usize, const STRIDE: usize>(index: usize) -> (usize, usize) {
    let bit = index / STRIDE * BITS;
    (bit / 8 * STRIDE + index % STRIDE, bit % 8)
}

impl<'a, S: Simd> Block<'a, S> {
    /// Each lane's unit of that place and size.
    #[inline(always)]
    pub fn units(self, at: usize, size: usize) -> &'a [u8] {
        &self.bytes[(at * tiles_together::<S>() + self.tile * size) * S::LANES..]
    }

    #[inline(always)]
    pub fn f16(self, at: usize) -> S::Floats {
        self.simd.load_f16(self.units(at, 2))
    }

    #[inline(always)]
    pub fn i8(self, at: usize) -> S::Words {
        self.simd.load_i8(self.units(at, 1))
    }

    #[inline(always)]
    pub fn u16(self, at: usize) -> S::Words {
        self.simd.load_u16(self.units(at, 2))
    }

    #[inline(always)]
    pub fn word(self, at: usize) -> S::Words {
        self.simd.load_words(self.units(at, 4))
    }

    /// `count` bits of a byte, from bit `first`.
    #[inline(always)]
    pub fn bits(self, at: usize, first: usize, count: usize) -> S::Words {
        self.extract(self.i8(at), first, count)
    }

    /// `count` bits of a word, from bit `first`.
    #[inline(always)]
    pub fn extract(self, word: S::Words, first: usize, count: usize) -> S::Words {
        self.simd.mask(self.simd.shift_right(word, first), (1 << count) - 1)
    }

    /// One field of the array at `at`.
    #[inline(always)]
    pub fn field<const BITS: usize, const STRIDE: usize>(self, at: usize, index: usize) -> S::Words {
        let (byte, shift) = locate::<BITS, STRIDE>(index);
        self.bits(at + byte, shift, BITS)
    }

    /// One group's fields of the array at `at`.
    #[inline(always)]
    pub fn codes<const BITS: usize, const STRIDE: usize>(self, at: usize, group: usize) -> Codes<S> {
        let mut codes = [self.simd.splat_word(0); RUN / 4];
        let mask = i32::from_le_bytes([u8::MAX >> (8 - BITS); 4]);
        let (first_byte, first_shift) = locate::<BITS, STRIDE>(group * RUN);
        for (word, codes) in codes.iter_mut().enumerate() {
            let (byte, shift) = locate::<BITS, STRIDE>(4 * word);
            *codes =
                self.simd.mask(self.simd.shift_right(self.word(at + first_byte + byte), first_shift + shift), mask);
        }
        codes
    }

    /// `high` above the `low_bits` bits of `low`.
    #[inline(always)]
    pub fn above(self, low: S::Words, low_bits: usize, high: S::Words) -> S::Words {
        self.simd.xor(low, self.simd.shift_left(high, low_bits))
    }

    #[inline(always)]
    pub fn join(self, mut low: Codes<S>, low_bits: usize, high: Codes<S>) -> Codes<S> {
        for word in 0..low.len() {
            low[word] = self.above(low[word], low_bits, high[word]);
        }
        low
    }

    /// Puts bit `i` of one byte of `bits` at the top of nibble `i / 4` of byte `i % 4`. The other bits are stray.
    #[inline(always)]
    pub fn nibble_tops(self, bits: S::Words, byte: usize) -> S::Words {
        // Each nibble keeps its own bit, which the addition carries to its top.
        let own = self.simd.mask(self.simd.repeat_byte(bits, byte), 0x8844_2211_u32 as i32);
        self.simd.add_words(own, self.simd.splat_word(0x0044_6677))
    }

    /// Codes that have the 32 bits of `bits`, in order, as their bit `place`.
    #[inline(always)]
    pub fn spread(self, bits: S::Words, place: usize) -> Codes<S> {
        let (simd, mut codes) = (self.simd, [bits; RUN / 4]);
        for (word, codes) in codes.iter_mut().enumerate() {
            let tops = simd.shift_right(self.nibble_tops(bits, word / 2), 3 + word % 2 * 4);
            *codes = simd.shift_left(simd.mask(tops, 0x0101_0101), place);
        }
        codes
    }

    /// A word of fifth bits, and then the low bits.
    #[inline(always)]
    pub fn five_bit_codes(self, at: usize) -> Codes<S> {
        self.join(self.codes::<4, 16>(at + 4, 0), 0, self.spread(self.word(at), 4))
    }

    /// Eight bytes of 2-bit codes with a stride of 1.
    #[inline(always)]
    pub fn adjacent_two_bit_codes(self, at: usize) -> Codes<S> {
        let mut codes = [self.simd.splat_word(0); RUN / 4];
        for (word, codes) in codes.iter_mut().enumerate() {
            let byte = self.bits(at + word, 0, 8);
            let copies = self.above(byte, 12, byte);
            *codes = self.simd.mask(self.above(copies, 6, copies), 0x0303_0303);
        }
        codes
    }

    /// One group's digits of TQ1_0.
    #[inline(always)]
    pub fn ternary_codes(self, group: usize) -> Codes<S> {
        let mut codes = [self.simd.splat_word(0); RUN / 4];
        for (word, codes) in codes.iter_mut().enumerate() {
            let (at, place) = match (group, word) {
                (..5, _) => (4 * word, group),
                (7, 4..) => (48, word - 4),
                _ => (32 + 4 * (word % 4), 2 * (group - 5) + word / 4),
            };
            *codes = self.ternary_digits(self.word(at), place);
        }
        codes
    }

    /// A base-3 digit of each byte, which is a fraction of 256. The digits before it overflow from the top of a u16.
    #[inline(always)]
    fn ternary_digits(self, bytes: S::Words, place: usize) -> S::Words {
        const POWERS: &[u16] = &[1, 3, 9, 27, 81];
        let simd = self.simd;
        let even = simd.mul_halves(bytes, POWERS[place] << 8);
        let odd = simd.mul_halves(simd.mask(bytes, !EVEN_BYTES), POWERS[place]);
        self.above(simd.mul_halves_high(even, 3), 8, simd.mul_halves_high(odd, 3))
    }

    #[inline(always)]
    pub fn look_up(self, table: [i8; 16], mut codes: Codes<S>) -> Codes<S> {
        for codes in &mut codes {
            *codes = self.simd.look_up(table, *codes);
        }
        codes
    }

    /// An integer times the f16 at `at`.
    #[inline(always)]
    pub fn times(self, at: usize, integer: S::Words) -> S::Floats {
        self.simd.mul(self.f16(at), self.simd.convert(integer))
    }

    /// The offset that subtracts an integer times the f16 at `at`.
    #[inline(always)]
    pub fn minimum(self, at: usize, integer: S::Words) -> S::Floats {
        self.simd.mul(self.times(at, integer), self.simd.splat(-1.0))
    }

    /// Four low bits and two high, less 32, times the f16 at `at`.
    #[inline(always)]
    pub fn six_bit_scale(self, at: usize, low: S::Words, high: S::Words) -> S::Floats {
        self.times(at, self.simd.add_words(self.above(low, 4, high), self.simd.splat_word(-32)))
    }

    #[inline(always)]
    pub fn q3_k_scale(self, index: usize) -> S::Floats {
        self.six_bit_scale(108, self.field::<4, 8>(96, index), self.field::<2, 4>(104, index))
    }

    /// `2^(byte - 128)`, as the product of two halves, since the smallest are subnormal.
    #[inline(always)]
    pub fn power_of_two(self, at: usize) -> S::Floats {
        let (simd, half) = (self.simd, self.simd.add_words(self.bits(at, 1, 7), self.simd.splat_word(127 - 64)));
        let other_half = simd.add_words(half, self.bits(at, 0, 1));
        simd.mul(simd.reinterpret(simd.shift_left(half, 23)), simd.reinterpret(simd.shift_left(other_half, 23)))
    }

    /// Half of an E4M3 scale, whose sign is ignored and of which 0x7f is zero.
    #[inline(always)]
    pub fn halved_e4m3_scale(self, at: usize) -> S::Floats {
        // With its sign flipped, 0x7f is the one byte that carries when 1 is added.
        let (simd, flipped) = (self.simd, self.simd.xor(self.bits(at, 0, 8), self.simd.splat_word(0x80)));
        let cleared = simd.add_words(flipped, simd.shift_right(simd.add_words(flipped, simd.splat_word(1)), 8));
        simd.mul(simd.convert_f16(simd.shift_left(simd.mask(cleared, 0x7f), 7)), simd.splat(E4M3::UNIT / 2.0))
    }

    /// `2 * scale * code` for E2M1 codes.
    #[inline(always)]
    pub fn four_bit_floats(self, codes: Codes<S>, scales: [S::Floats; 2]) -> Group<S> {
        self.centred(self.look_up(E2M1_DOUBLED.map(|level| level + 12), codes), scales, 12.0)
    }

    /// `scale * (code - zero)`.
    #[inline(always)]
    pub fn centred(self, codes: Codes<S>, scales: [S::Floats; 2], zero: f32) -> Group<S> {
        if zero == zero as i32 as f32 {
            return Group { codes, scales, offsets: Offsets::Zero(zero as i32) };
        }
        let factor = self.simd.splat(-zero);
        self.shifted(codes, scales, [self.simd.mul(scales[0], factor), self.simd.mul(scales[1], factor)])
    }

    /// `scale * code + offset`.
    #[inline(always)]
    pub fn shifted(self, codes: Codes<S>, scales: [S::Floats; 2], offsets: [S::Floats; 2]) -> Group<S> {
        Group { codes, scales, offsets: Offsets::Any(offsets) }
    }

    /// `scale * code` for i8 codes, which are moved up by 128 where the kernel reads them as unsigned.
    #[inline(always)]
    pub fn signed(self, mut codes: Codes<S>, scale: S::Floats) -> Group<S> {
        let zero: u8 = if S::SIGNED_BYTES { 0 } else { 128 };
        for codes in &mut codes {
            *codes = self.simd.xor(*codes, self.simd.splat_word(i32::from_le_bytes([zero; 4])));
        }
        self.centred(codes, [scale; 2], zero.into())
    }

    /// The scales and minimums of Q4_K and Q5_K.
    #[inline(always)]
    pub fn with_six_bit_scales(self, codes: Codes<S>, index: usize) -> Group<S> {
        let (scale, minimum) = if index < 4 {
            (self.bits(4 + index, 0, 6), self.bits(8 + index, 0, 6))
        } else {
            let scale = self.above(self.bits(8 + index, 0, 4), 4, self.bits(index, 6, 2));
            (scale, self.above(self.bits(8 + index, 4, 4), 4, self.bits(4 + index, 6, 2)))
        };
        self.shifted(codes, [self.times(0, scale); 2], [self.minimum(2, minimum); 2])
    }
}
