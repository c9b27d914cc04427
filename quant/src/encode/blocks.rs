//! What each type lets the search choose, and how its block is written. The layouts are described in `formats`.

#![allow(non_camel_case_types)]

use std::array;

use crate::{
    WeightType,
    codebook::IQ4,
    formats::{after_f16, write_fields},
};

pub trait Encoding {
    const TYPE: WeightType;
    const LEVELS: Levels;
    /// The range of the integers by which groups multiply their block's factors, if it has several.
    const MULTIPLES: (f32, f32) = (1.0, 1.0);
    const SEARCH: Search;

    fn write(codes: &[u8], factors: Factors, block: &mut [u8]);
}

/// What a scale multiplies. A code is an index among them.
#[derive(Clone, Copy)]
pub enum Levels {
    /// All from one to another.
    Integers(f32, f32),
    Table(&'static [i8; 16]),
}

/// The candidates. Plain rounding comes first and wins ties, so weights that it holds exactly stay exact.
pub enum Search {
    /// The levels that a group's largest weight is taken to. Beyond the last level it is cut off, to the others' gain.
    Scales { peak_levels: &'static [f32] },
    /// In steps between levels: how much wider than all levels a group's range is made, and how far they are moved.
    Lines { stretches: &'static [f32], shifts: &'static [f32] },
}

/// A block's f16 factors, and its groups' multiples of them.
pub struct Factors<'a> {
    pub scale: f32,
    pub offset: f32,
    pub scale_multiples: &'a [f32],
    pub offset_multiples: &'a [f32],
}

/// `plain`, and then runs of numbers, each given as its first, its step and its length.
const fn runs<const LEN: usize>(plain: f32, runs: &[(f32, f32, usize)]) -> [f32; LEN] {
    let (mut numbers, mut filled, mut run) = ([plain; LEN], 1, 0);
    while run < runs.len() {
        let ((first, step, length), mut index) = (runs[run], 0);
        while index < length {
            numbers[filled + index] = first + step * index as f32;
            index += 1;
        }
        (filled, run) = (filled + length, run + 1);
    }
    assert!(filled == LEN);
    numbers
}

pub struct Q4_0;

impl Encoding for Q4_0 {
    const TYPE: WeightType = WeightType::Q4_0;
    const LEVELS: Levels = Levels::Integers(-8.0, 7.0);
    const SEARCH: Search = Search::Scales { peak_levels: &runs::<20>(-8.0, &[(-9.0, 0.22, 13), (6.0, 0.3, 6)]) };

    #[inline(always)]
    fn write(codes: &[u8], factors: Factors, block: &mut [u8]) {
        write_fields::<4, 16>(codes, after_f16(block, factors.scale));
    }
}

pub struct Q5_0;

impl Encoding for Q5_0 {
    const TYPE: WeightType = WeightType::Q5_0;
    const LEVELS: Levels = Levels::Integers(-16.0, 15.0);
    const SEARCH: Search = Search::Scales { peak_levels: &runs::<13>(-16.0, &[(-16.65, 0.26, 12)]) };

    #[inline(always)]
    fn write(codes: &[u8], factors: Factors, block: &mut [u8]) {
        write_five_bits::<1, 16>(codes, after_f16(block, factors.scale));
    }
}

pub struct Q5_1;

impl Encoding for Q5_1 {
    const TYPE: WeightType = WeightType::Q5_1;
    const LEVELS: Levels = Levels::Integers(0.0, 31.0);
    const SEARCH: Search = Search::Lines { stretches: &[-1.2, -0.6, 0.0, 0.6], shifts: &[-0.25, 0.0, 0.25] };

    #[inline(always)]
    fn write(codes: &[u8], factors: Factors, block: &mut [u8]) {
        write_five_bits::<1, 16>(codes, after_f16(after_f16(block, factors.scale), factors.offset));
    }
}

pub struct Q4_K;

impl Encoding for Q4_K {
    const TYPE: WeightType = WeightType::Q4_K;
    const LEVELS: Levels = Levels::Integers(0.0, 15.0);
    const MULTIPLES: (f32, f32) = (0.0, 63.0);
    const SEARCH: Search = Search::Lines {
        stretches: &runs::<9>(0.0, &[(-1.2, 0.3, 4), (0.3, 0.3, 4)]),
        shifts: &runs::<7>(0.0, &[(-0.48, 0.16, 3), (0.16, 0.16, 3)]),
    };

    #[inline(always)]
    fn write(codes: &[u8], factors: Factors, block: &mut [u8]) {
        write_fields::<4, 32>(codes, after_six_bit_scales(block, factors));
    }
}

pub struct Q5_K;

impl Encoding for Q5_K {
    const TYPE: WeightType = WeightType::Q5_K;
    const LEVELS: Levels = Levels::Integers(0.0, 31.0);
    const MULTIPLES: (f32, f32) = (0.0, 63.0);
    const SEARCH: Search = Search::Lines {
        stretches: &runs::<9>(0.0, &[(-3.0, 0.5, 6), (0.5, 0.5, 2)]),
        shifts: &runs::<7>(0.0, &[(-0.9, 0.3, 3), (0.3, 0.3, 3)]),
    };

    #[inline(always)]
    fn write(codes: &[u8], factors: Factors, block: &mut [u8]) {
        write_five_bits::<32, 32>(codes, after_six_bit_scales(block, factors));
    }
}

pub struct Q6_K;

impl Encoding for Q6_K {
    const TYPE: WeightType = WeightType::Q6_K;
    const LEVELS: Levels = Levels::Integers(-32.0, 31.0);
    const MULTIPLES: (f32, f32) = (-128.0, 127.0);
    const SEARCH: Search = Search::Scales { peak_levels: &runs::<32>(-32.0, &[(-32.55, 0.27, 31)]) };

    #[inline(always)]
    fn write(codes: &[u8], factors: Factors, block: &mut [u8]) {
        write_fields::<4, 64>(codes, block);
        write_fields::<2, 32>(&above_nibbles(codes), &mut block[128..]);
        block[192..208].copy_from_slice(&integers::<16>(factors.scale_multiples, 0));
        after_f16(&mut block[208..], factors.scale);
    }
}

pub struct IQ4_NL;

impl Encoding for IQ4_NL {
    const TYPE: WeightType = WeightType::IQ4_NL;
    const LEVELS: Levels = Levels::Table(&IQ4);
    const SEARCH: Search = Search::Scales { peak_levels: &runs::<22>(-127.0, &[(-141.0, 4.0, 12), (96.0, 4.0, 9)]) };

    #[inline(always)]
    fn write(codes: &[u8], factors: Factors, block: &mut [u8]) {
        Q4_0::write(codes, factors, block);
    }
}

pub struct IQ4_XS;

impl Encoding for IQ4_XS {
    const TYPE: WeightType = WeightType::IQ4_XS;
    const LEVELS: Levels = IQ4_NL::LEVELS;
    const MULTIPLES: (f32, f32) = (-32.0, 31.0);
    const SEARCH: Search = IQ4_NL::SEARCH;

    #[inline(always)]
    fn write(codes: &[u8], factors: Factors, block: &mut [u8]) {
        let (scales, rest) = (integers::<8>(factors.scale_multiples, 32), after_f16(block, factors.scale));
        write_fields::<2, 1>(&scales.map(|scale| scale >> 4), rest);
        write_fields::<4, 1>(&scales, &mut rest[2..]);
        write_fields::<4, 16>(codes, &mut rest[6..]);
    }
}

/// Writes the start of a Q4_K or Q5_K block, and gives the rest.
#[inline(always)]
fn after_six_bit_scales<'a>(block: &'a mut [u8], factors: Factors) -> &'a mut [u8] {
    let rest = after_f16(after_f16(block, factors.scale), 0.0 - factors.offset);
    let (scales, minimums) = (integers::<8>(factors.scale_multiples, 0), integers::<8>(factors.offset_multiples, 0));
    for i in 0..4 {
        rest[i] = scales[i] | scales[4 + i] >> 4 << 6;
        rest[4 + i] = minimums[i] | minimums[4 + i] >> 4 << 6;
        rest[8 + i] = scales[4 + i] & 15 | minimums[4 + i] << 4;
    }
    &mut rest[12..]
}

/// The fifth bits and then the nibbles, with these strides.
#[inline(always)]
fn write_five_bits<const HIGH: usize, const LOW: usize>(codes: &[u8], bytes: &mut [u8]) {
    write_fields::<1, HIGH>(&above_nibbles(codes)[..codes.len()], bytes);
    write_fields::<4, LOW>(codes, &mut bytes[codes.len() / 8..]);
}

#[inline(always)]
fn above_nibbles(codes: &[u8]) -> [u8; 256] {
    let mut high = [0; 256];
    high.iter_mut().zip(codes).for_each(|(high, code)| *high = code >> 4);
    high
}

#[inline(always)]
fn integers<const LEN: usize>(multiples: &[f32], bias: i8) -> [u8; LEN] {
    array::from_fn(|i| (multiples[i] as i8 + bias).cast_unsigned())
}
