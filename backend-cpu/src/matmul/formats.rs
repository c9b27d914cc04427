//! The unpacker of each quantized type, written once for every instruction set.
//!
//! Each reads as if for one row, by the byte offsets that `castiron-quant` documents for the type.

use castiron_graph::WeightType;
use castiron_quant::codebook::{E2M1_DOUBLED, IQ4};

use super::{
    activations::RUN,
    integer::{Block, Codes, Format, Group, block_bytes, multiply},
    matrix::{Fields, Kernel},
};
use crate::simd::Simd;

/// Declares a format for each [`WeightType`] of the same name.
macro_rules! formats {
    ($(
        $name:ident { fields: $fields:expr, bits: $bits:literal $(, halves: $halves:literal)? }
        |$block:ident, $index:pat_param| $unpack:block
    )*) => {
        $(
            #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
            struct $name;

            impl Format for $name {
                const FIELDS: &[(usize, usize)] = &$fields;
                const GROUPS: usize = WeightType::$name.block_len() / RUN;
                const BITS: u32 = $bits;
                $(const HALVES: bool = $halves;)?

                #[inline(always)]
                fn unpack<S: Simd>($block: Block<S>, $index: usize) -> Group<S> $unpack
            }

            const _: () = assert!(block_bytes($name::FIELDS) == WeightType::$name.block_bytes());
        )*

        /// The type's fields and its kernel, if it has an unpacker.
        pub fn find<S: Simd>(weight_type: WeightType) -> Option<(Fields, Kernel<S>)> {
            match weight_type {
                $(WeightType::$name => Some(($name::FIELDS, multiply::<S, $name>)),)*
                _ => None,
            }
        }
    };
}

formats! {
    Q4_0 { fields: [(1, 2), (4, 4)], bits: 4 } |block, _| {
        block.centred(block.codes::<4, 16>(2, 0), [block.f16(0); 2], 8.0)
    }
    Q4_1 { fields: [(2, 2), (4, 4)], bits: 4 } |block, _| {
        Group { codes: block.codes::<4, 16>(4, 0), scales: [block.f16(0); 2], offsets: [block.f16(2); 2] }
    }
    Q5_0 { fields: [(1, 2), (5, 4)], bits: 5 } |block, _| {
        block.centred(block.five_bit_codes(2), [block.f16(0); 2], 16.0)
    }
    Q5_1 { fields: [(2, 2), (5, 4)], bits: 5 } |block, _| {
        Group { codes: block.five_bit_codes(4), scales: [block.f16(0); 2], offsets: [block.f16(2); 2] }
    }
    Q8_0 { fields: [(1, 2), (8, 4)], bits: 8 } |block, _| {
        block.signed(block.codes::<8, 32>(2, 0), block.f16(0))
    }
    TQ2_0 { fields: [(16, 4), (1, 2)], bits: 2 } |block, index| {
        block.centred(block.codes::<2, 32>(0, index), [block.f16(64); 2], 1.0)
    }
    Q2_K { fields: [(16, 1), (16, 4), (2, 2)], bits: 2, halves: true } |block, index| {
        let [first, second] = [2 * index, 2 * index + 1];
        let scales = [block.times(80, block.bits(first, 0, 4)), block.times(80, block.bits(second, 0, 4))];
        let offsets = [block.minimum(82, block.bits(first, 4, 4)), block.minimum(82, block.bits(second, 4, 4))];
        Group { codes: block.codes::<2, 32>(16, index), scales, offsets }
    }
    Q3_K { fields: [(24, 4), (12, 1), (1, 2)], bits: 3, halves: true } |block, index| {
        let codes = block.join(block.codes::<2, 32>(32, index), 2, block.codes::<1, 32>(0, index));
        block.centred(codes, [block.q3_k_scale(2 * index), block.q3_k_scale(2 * index + 1)], 4.0)
    }
    Q4_K { fields: [(2, 2), (12, 1), (32, 4)], bits: 4 } |block, index| {
        block.with_six_bit_scales(block.codes::<4, 32>(16, index), index)
    }
    Q5_K { fields: [(2, 2), (12, 1), (40, 4)], bits: 5 } |block, index| {
        let codes = block.join(block.codes::<4, 32>(48, index), 4, block.codes::<1, 32>(16, index));
        block.with_six_bit_scales(codes, index)
    }
    Q6_K { fields: [(48, 4), (16, 1), (1, 2)], bits: 6, halves: true } |block, index| {
        let codes = block.join(block.codes::<4, 64>(0, index), 4, block.codes::<2, 32>(128, index));
        let scales = [block.times(208, block.i8(192 + 2 * index)), block.times(208, block.i8(193 + 2 * index))];
        block.centred(codes, scales, 32.0)
    }
    IQ4_NL { fields: [(1, 2), (4, 4)], bits: 8 } |block, _| {
        block.signed(block.look_up(IQ4, block.codes::<4, 16>(2, 0)), block.f16(0))
    }
    IQ4_XS { fields: [(1, 2), (6, 1), (32, 4)], bits: 8 } |block, index| {
        let scale = block.six_bit_scale(0, block.field::<4, 1>(4, index), block.field::<2, 1>(2, index));
        block.signed(block.look_up(IQ4, block.codes::<4, 16>(8, index)), scale)
    }
    MXFP4 { fields: [(1, 1), (4, 4)], bits: 5 } |block, _| {
        let codes = block.look_up(E2M1_DOUBLED.map(|level| level + 12), block.codes::<4, 16>(1, 0));
        block.centred(codes, [block.power_of_two(0); 2], 12.0)
    }
}

/// The byte and the shift of one of an array of `BITS`-bit fields, where `STRIDE` neighbours share a shift.
#[inline(always)]
fn locate<const BITS: usize, const STRIDE: usize>(index: usize) -> (usize, usize) {
    let bit = index / STRIDE * BITS;
    (bit / 8 * STRIDE + index % STRIDE, bit % 8)
}

impl<S: Simd> Block<'_, S> {
    #[inline(always)]
    fn f16(self, at: usize) -> S::Floats {
        self.simd.load_f16(&self.bytes[at * S::LANES..])
    }

    #[inline(always)]
    fn i8(self, at: usize) -> S::Words {
        self.simd.load_i8(&self.bytes[at * S::LANES..])
    }

    #[inline(always)]
    fn word(self, at: usize) -> S::Words {
        self.simd.load_words(&self.bytes[at * S::LANES..])
    }

    /// `count` bits of a byte, from bit `first`.
    #[inline(always)]
    fn bits(self, at: usize, first: usize, count: usize) -> S::Words {
        self.simd.mask(self.simd.shift_right(self.i8(at), first), (1 << count) - 1)
    }

    /// One field of the array at `at`.
    #[inline(always)]
    fn field<const BITS: usize, const STRIDE: usize>(self, at: usize, index: usize) -> S::Words {
        let (byte, shift) = locate::<BITS, STRIDE>(index);
        self.bits(at + byte, shift, BITS)
    }

    /// One group's fields of the array at `at`.
    #[inline(always)]
    fn codes<const BITS: usize, const STRIDE: usize>(self, at: usize, group: usize) -> Codes<S> {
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
    fn above(self, low: S::Words, low_bits: usize, high: S::Words) -> S::Words {
        self.simd.xor(low, self.simd.shift_left(high, low_bits))
    }

    #[inline(always)]
    fn join(self, mut low: Codes<S>, low_bits: usize, high: Codes<S>) -> Codes<S> {
        for word in 0..low.len() {
            low[word] = self.above(low[word], low_bits, high[word]);
        }
        low
    }

    /// A word of fifth bits, and then the low bits.
    #[inline(always)]
    fn five_bit_codes(self, at: usize) -> Codes<S> {
        let (simd, mut codes) = (self.simd, self.codes::<4, 16>(at + 4, 0));
        for (word, codes) in codes.iter_mut().enumerate() {
            // The product copies bit `i` of four to bit 4 of byte `i`.
            let fifth_bits = simd.mask(simd.shift_right(self.word(at), 4 * word), 15);
            *codes = simd.xor(*codes, simd.mask(simd.mul_words(fifth_bits, simd.splat_word(0x0204_0810)), 0x1010_1010));
        }
        codes
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], mut codes: Codes<S>) -> Codes<S> {
        for codes in &mut codes {
            *codes = self.simd.look_up(table, *codes);
        }
        codes
    }

    /// An integer times the f16 at `at`.
    #[inline(always)]
    fn times(self, at: usize, integer: S::Words) -> S::Floats {
        self.simd.mul(self.f16(at), self.simd.convert(integer))
    }

    /// The offset that subtracts an integer times the f16 at `at`.
    #[inline(always)]
    fn minimum(self, at: usize, integer: S::Words) -> S::Floats {
        self.simd.mul(self.times(at, integer), self.simd.splat(-1.0))
    }

    /// Four low bits and two high, less 32, times the f16 at `at`.
    #[inline(always)]
    fn six_bit_scale(self, at: usize, low: S::Words, high: S::Words) -> S::Floats {
        self.times(at, self.simd.add_words(self.above(low, 4, high), self.simd.splat_word(-32)))
    }

    #[inline(always)]
    fn q3_k_scale(self, index: usize) -> S::Floats {
        self.six_bit_scale(108, self.field::<4, 8>(96, index), self.field::<2, 4>(104, index))
    }

    /// `2^(byte - 128)`, as the product of two halves, since the smallest are subnormal.
    #[inline(always)]
    fn power_of_two(self, at: usize) -> S::Floats {
        let (simd, half) = (self.simd, self.simd.add_words(self.bits(at, 1, 7), self.simd.splat_word(127 - 64)));
        let other_half = simd.add_words(half, self.bits(at, 0, 1));
        simd.mul(simd.reinterpret(simd.shift_left(half, 23)), simd.reinterpret(simd.shift_left(other_half, 23)))
    }

    /// `scale * (code - zero)`.
    #[inline(always)]
    fn centred(self, codes: Codes<S>, scales: [S::Floats; 2], zero: f32) -> Group<S> {
        let factor = self.simd.splat(-zero);
        Group { codes, scales, offsets: [self.simd.mul(scales[0], factor), self.simd.mul(scales[1], factor)] }
    }

    /// `scale * code` for i8 codes, which are moved up by 128 where the kernel reads them as unsigned.
    #[inline(always)]
    fn signed(self, mut codes: Codes<S>, scale: S::Floats) -> Group<S> {
        let zero: u8 = if S::SIGNED_BYTES { 0 } else { 128 };
        for codes in &mut codes {
            *codes = self.simd.xor(*codes, self.simd.splat_word(i32::from_le_bytes([zero; 4])));
        }
        self.centred(codes, [scale; 2], zero.into())
    }

    /// The scales and minimums of Q4_K and Q5_K.
    #[inline(always)]
    fn with_six_bit_scales(self, codes: Codes<S>, index: usize) -> Group<S> {
        let (scale, minimum) = if index < 4 {
            (self.bits(4 + index, 0, 6), self.bits(8 + index, 0, 6))
        } else {
            let scale = self.above(self.bits(8 + index, 0, 4), 4, self.bits(index, 6, 2));
            (scale, self.above(self.bits(8 + index, 4, 4), 4, self.bits(4 + index, 6, 2)))
        };
        Group { codes, scales: [self.times(0, scale); 2], offsets: [self.minimum(2, minimum); 2] }
    }
}
