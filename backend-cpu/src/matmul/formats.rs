//! The unpacker of each quantized type, written once for every instruction set.
//!
//! Each reads as if for one row, by the byte offsets that `castiron-quant` documents for the type.

use castiron_graph::WeightType;
use castiron_quant::codebook::IQ4;
use half::{bf16, f16};

use super::{
    float, grid,
    group::{Block, Format, Group, Walk, block_bytes, tiles_together},
    integer::multiply,
    matrix::Layout,
    rounding::RUN,
    scaled_float, tiled,
};
use crate::{product::E4M3, simd::Simd};

/// Declares a format for each [`WeightType`] of the same name.
macro_rules! formats {
    ($(
        $name:ident { fields: $fields:expr, bits: $bits:literal $(, halves: $halves:literal)? $(, walk: $walk:ident)? }
        $(indices($sets:literal) |$source:ident, $set:ident| $indices:block)?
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
                $(const WALK: Walk = Walk::$walk;)?
                $(
                    const INDEX_SETS: usize = $sets;

                    #[inline(always)]
                    fn indices<S: Simd>($source: Block<S>, $set: usize) -> [S::Words; 2] $indices
                )?

                #[inline(always)]
                fn unpack<S: Simd>($block: Block<S>, $index: usize) -> Group<S> $unpack
            }

            const _: () = assert!(block_bytes($name::FIELDS) == WeightType::$name.block_bytes());
        )*

        pub fn layout<S: Simd>(weight_type: WeightType) -> Layout<S> {
            match weight_type {
                WeightType::F32 => float::layout::<S, f32>(),
                WeightType::F16 => float::layout::<S, f16>(),
                WeightType::BF16 => float::layout::<S, bf16>(),
                WeightType::F8_E4M3 => float::layout::<S, E4M3>(),
                WeightType::F8_G32 => scaled_float::layout::<S, 32>(),
                WeightType::F8_G128 => scaled_float::layout::<S, 128>(),
                $(WeightType::$name => Layout {
                    fields: $name::FIELDS,
                    lanes: tiles_together::<S>() * S::LANES,
                    unit: 1.0,
                    kernel: multiply::<S, $name>,
                    decoder: Some(tiled::decode::<S, $name>),
                },)*
            }
        }
    };
}

formats! {
    Q1_0 { fields: [(1, 2), (4, 4)], bits: 2 } |block, index| {
        block.centred(block.spread(block.word(2 + 4 * index), 1), [block.f16(0); 2], 1.0)
    }
    Q2_0 { fields: [(1, 2), (16, 1)], bits: 2 } |block, index| {
        block.centred(block.adjacent_two_bit_codes(2 + 8 * index), [block.f16(0); 2], 1.0)
    }
    Q4_0 { fields: [(1, 2), (4, 4)], bits: 4 } |block, _| {
        block.centred(block.codes::<4, 16>(2, 0), [block.f16(0); 2], 8.0)
    }
    Q4_1 { fields: [(2, 2), (4, 4)], bits: 4 } |block, _| {
        block.shifted(block.codes::<4, 16>(4, 0), [block.f16(0); 2], [block.f16(2); 2])
    }
    Q5_0 { fields: [(1, 2), (5, 4)], bits: 5 } |block, _| {
        block.centred(block.five_bit_codes(2), [block.f16(0); 2], 16.0)
    }
    Q5_1 { fields: [(2, 2), (5, 4)], bits: 5 } |block, _| {
        block.shifted(block.five_bit_codes(4), [block.f16(0); 2], [block.f16(2); 2])
    }
    Q8_0 { fields: [(1, 2), (8, 4)], bits: 8 } |block, _| {
        block.signed(block.codes::<8, 32>(2, 0), block.f16(0))
    }
    TQ1_0 { fields: [(13, 4), (1, 2)], bits: 2, walk: Unrolled } |block, index| {
        block.centred(block.ternary_codes(index), [block.f16(52); 2], 1.0)
    }
    TQ2_0 { fields: [(16, 4), (1, 2)], bits: 4, walk: Resident } |block, index| {
        // Every other group is masked where it lies, at four times its value.
        let (simd, factor) = (block.simd, 1u8 << (index % 2 * 2));
        let mut codes = block.codes::<4, 32>(0, index / 2);
        for codes in &mut codes {
            *codes = simd.mask(*codes, i32::from_le_bytes([3 * factor; 4]));
        }
        block.centred(codes, [simd.mul(block.f16(64), simd.splat(1.0 / f32::from(factor))); 2], factor.into())
    }
    Q2_K { fields: [(16, 1), (16, 4), (2, 2)], bits: 2, halves: true, walk: Unrolled } |block, index| {
        let [first, second] = [2 * index, 2 * index + 1];
        let scales = [block.times(80, block.bits(first, 0, 4)), block.times(80, block.bits(second, 0, 4))];
        let offsets = [block.minimum(82, block.bits(first, 4, 4)), block.minimum(82, block.bits(second, 4, 4))];
        block.shifted(block.codes::<2, 32>(16, index), scales, offsets)
    }
    Q3_K { fields: [(24, 4), (12, 1), (1, 2)], bits: 3, halves: true, walk: Unrolled } |block, index| {
        let codes = block.join(block.codes::<2, 32>(32, index), 2, block.codes::<1, 32>(0, index));
        block.centred(codes, [block.q3_k_scale(2 * index), block.q3_k_scale(2 * index + 1)], 4.0)
    }
    Q4_K { fields: [(2, 2), (12, 1), (32, 4)], bits: 4, walk: Unrolled } |block, index| {
        block.with_six_bit_scales(block.codes::<4, 32>(16, index), index)
    }
    Q5_K { fields: [(2, 2), (12, 1), (40, 4)], bits: 5, walk: Unrolled } |block, index| {
        let codes = block.join(block.codes::<4, 32>(48, index), 4, block.codes::<1, 32>(16, index));
        block.with_six_bit_scales(codes, index)
    }
    Q6_K { fields: [(48, 4), (16, 1), (1, 2)], bits: 6, halves: true, walk: Unrolled } |block, index| {
        let codes = block.join(block.codes::<4, 64>(0, index), 4, block.codes::<2, 32>(128, index));
        let scales = [block.times(208, block.i8(192 + 2 * index)), block.times(208, block.i8(193 + 2 * index))];
        block.centred(codes, scales, 32.0)
    }
    IQ1_S { fields: [(1, 2), (8, 4), (8, 2)], bits: 2 } indices(8) |block, set| {
        block.join_indices(2 + 4 * set, block.u16(34 + 2 * set), 3, 3)
    } |block, index| {
        let (simd, word) = (block.simd, block.u16(34 + 2 * index));
        let codes = block.nibbles(block.wide_points(&grid::IQ1, index));
        let scale = block.odd_scale(block.f16(0), block.extract(word, 12, 3), 1.0);
        // The codes are one too high, and the sign picks an eighth more or an eighth less.
        let shift = simd.mul_add(simd.convert(block.extract(word, 15, 1)), simd.splat(-0.25), simd.splat(-0.875));
        block.shifted(codes, [scale; 2], [simd.mul(scale, shift); 2])
    }
    IQ1_M { fields: [(8, 4), (12, 2)], bits: 4, halves: true } indices(8) |block, set| {
        block.join_indices(4 * set, block.u16(32 + 2 * set), 3, 4)
    } |block, index| {
        let codes = block.shifted_quarters(block.wide_points(&grid::IQ1, index), block.u16(32 + 2 * index));
        let scales = block.odd_scales(block.scattered_f16(48), block.u16(48 + index / 2 * 2), index % 2 * 6, 3, 0.25);
        block.centred(codes, scales, 4.5)
    }
    IQ2_XXS { fields: [(1, 2), (16, 4)], bits: 7 } |block, index| {
        let (book, (signs, scale)) = (&grid::IQ2_XXS, block.signs_under_scale(6 + 8 * index, 0.125));
        block.with_signs(book, block.points(book, 2 + 8 * index), signs, [scale; 2])
    }
    IQ2_XS { fields: [(1, 2), (16, 4), (8, 1)], bits: 7, halves: true } indices(8) |block, set| {
        [block.simd.mask(block.word(2 + 8 * set), 0x01ff_01ff), block.simd.mask(block.word(6 + 8 * set), 0x01ff_01ff)]
    } |block, index| {
        let scales = block.odd_scales(block.f16(0), block.i8(66 + index), 0, 4, 0.125);
        block.with_signs_above_indices(&grid::IQ2_XS, index, 2 + 8 * index, scales)
    }
    IQ2_S { fields: [(1, 2), (16, 4), (16, 1)], bits: 7, halves: true } indices(8) |block, set| {
        block.join_indices(2 + 4 * set, block.i8(66 + set), 2, 2)
    } |block, index| {
        let scales = block.odd_scales(block.f16(0), block.i8(74 + index), 0, 4, 0.125);
        block.with_signs(&grid::IQ2_S, block.wide_points(&grid::IQ2_S, index), block.word(34 + 4 * index), scales)
    }
    IQ3_XXS { fields: [(1, 2), (24, 4)], bits: 7 } |block, index| {
        let (book, (signs, scale)) = (&grid::IQ3_XXS, block.signs_under_scale(66 + 4 * index, 0.25));
        let points = block.paired(block.points(book, 2 + 8 * index), block.points(book, 6 + 8 * index));
        block.with_signs(book, points, signs, [scale; 2])
    }
    IQ3_S { fields: [(1, 2), (16, 4), (8, 1), (8, 4), (4, 1)], bits: 5 } indices(16) |block, set| {
        block.join_indices(2 + 4 * set, block.field::<4, 1>(66, set), 1, 1)
    } |block, index| {
        let (book, scale) = (&grid::IQ3_S, block.odd_scale(block.f16(0), block.field::<4, 1>(106, index), 1.0));
        let points = block.paired(block.wide_points(book, 2 * index), block.wide_points(book, 2 * index + 1));
        block.with_signs(book, points, block.word(74 + 4 * index), [scale; 2])
    }
    IQ4_NL { fields: [(1, 2), (4, 4)], bits: 8 } |block, _| {
        block.signed(block.look_up(IQ4, block.codes::<4, 16>(2, 0)), block.f16(0))
    }
    IQ4_XS { fields: [(1, 2), (6, 1), (32, 4)], bits: 8, walk: Unrolled } |block, index| {
        let scale = block.six_bit_scale(0, block.field::<4, 1>(4, index), block.field::<2, 1>(2, index));
        block.signed(block.look_up(IQ4, block.codes::<4, 16>(8, index)), scale)
    }
    MXFP4 { fields: [(1, 1), (4, 4)], bits: 5 } |block, _| {
        block.four_bit_floats(block.codes::<4, 16>(1, 0), [block.power_of_two(0); 2])
    }
    NVFP4 { fields: [(4, 1), (8, 4)], bits: 5, halves: true } |block, index| {
        let scales = [block.halved_e4m3_scale(2 * index), block.halved_e4m3_scale(2 * index + 1)];
        block.four_bit_floats(block.codes::<4, 8>(4, index), scales)
    }
    U4_G32 { fields: [(1, 4), (1, 1), (4, 4)], bits: 4 } |block, index| { grouped::<S, 4>(block, index) }
    U4_G128 { fields: [(1, 4), (1, 1), (16, 4)], bits: 4 } |block, index| { grouped::<S, 4>(block, index) }
    U8_G32 { fields: [(1, 4), (1, 1), (8, 4)], bits: 8 } |block, index| { grouped::<S, 8>(block, index) }
    U8_G128 { fields: [(1, 4), (1, 1), (32, 4)], bits: 8 } |block, index| { grouped::<S, 8>(block, index) }
}

/// `scale * (code - zero)`. Where the kernel reads bytes as signed, 8-bit codes and their zero move down by 128.
#[inline(always)]
fn grouped<S: Simd, const BITS: usize>(block: Block<S>, index: usize) -> Group<S> {
    let (simd, moved) = (block.simd, if BITS == 8 && S::SIGNED_BYTES { 128u8 } else { 0 });
    let mut codes = block.codes::<BITS, 16>(5, index);
    for codes in &mut codes {
        *codes = simd.xor(*codes, simd.splat_word(i32::from_le_bytes([moved; 4])));
    }
    let scale = simd.reinterpret(block.word(0));
    let steps = simd.mul_add(simd.convert(block.bits(4, 0, 8)), simd.splat(-1.0), simd.splat(moved.into()));
    block.shifted(codes, [scale; 2], [simd.mul(scale, steps); 2])
}
