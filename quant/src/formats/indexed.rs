//! The IQ types, whose codes are indices into a [code book](crate::codebook).
//!
//! Those with a grid are read in runs of 8 weights, two to a group. A set sign bit negates its weight.

use std::array;

use super::{Decoder, Format, Group, Scales, f16_at, field, fields, looked_up, scaled, u16_at, u32_at};
use crate::codebook;

type Run = [i8; 8];

/// `d * (2 * scale + 1) * (point ± 1/8)`, with a scale and a sign for every 32 weights.
///
/// ```text
///   0  d
///   2  32 indices' low bytes
///  34  8 u16: four indices' 3 high bits, a 3-bit scale, then the sign of the eighth
/// ```
pub const IQ1_S: Format = Format {
    block_len: 256,
    block_bytes: 50,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| {
        let word = u16_at(block, 34 + 2 * (group / 2));
        from_runs(f16_at(block, 0) * odd(word >> 12 & 7) / 8.0, group, |run| {
            shifted_point(index(block[2 + run], word >> (3 * (run % 4)) & 7), word >> 15 == 1)
        })
    }),
};

/// `d * (2 * scale + 1) * (point ± 1/8)`, with a scale for every 16 weights and a sign for every 8.
///
/// ```text
///   0  32 indices' low bytes
///  32  32 nibbles: an index's 3 high bits, then the sign of the eighth
///  48  4 u16: four 3-bit scales, then a nibble of d, lowest first
/// ```
pub const IQ1_M: Format = Format {
    block_len: 256,
    block_bytes: 56,
    scales: Scales::F16Scattered(48),
    decoder: Decoder::Groups(|block, group| {
        let words: [u16; 4] = array::from_fn(|i| u16_at(block, 48 + 2 * i));
        let d = half::f16::from_bits(words.iter().rev().fold(0, |bits, word| bits << 4 | word >> 12)).to_f32();
        from_runs(d * odd(words[group / 4] >> (3 * (group % 4)) & 7) / 8.0, group, |run| {
            let nibble = field::<4, 1>(&block[32..], run);
            shifted_point(index(block[run], nibble & 7), nibble >> 3 == 1)
        })
    }),
};

/// `d * (2 * scale + 1) / 8 * ±point`, with a scale for every 32 weights.
///
/// ```text
///   0  d
///   2  8 times: 4 indices, u8, and a u32: four 7-bit sets of signs, then a 4-bit scale
/// ```
pub const IQ2_XXS: Format = Format {
    block_len: 256,
    block_bytes: 66,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| {
        let part = &block[2 + 8 * (group / 2)..];
        let word = u32_at(part, 4);
        from_runs(f16_at(block, 0) * odd((word >> 28) as u8) / 8.0, group, |run| {
            signed(codebook::IQ2_XXS.point(part[run % 4].into()), packed_signs(word, run))
        })
    }),
};

/// `d * (2 * scale + 1) / 8 * ±point`, with a scale for every 16 weights.
///
/// ```text
///   0  d
///   2  32 u16: a 9-bit index, then a 7-bit set of signs
///  66  16 scales, 4-bit
/// ```
pub const IQ2_XS: Format = Format {
    block_len: 256,
    block_bytes: 74,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| {
        from_runs(f16_at(block, 0) * odd(field::<4, 1>(&block[66..], group)) / 8.0, group, |run| {
            let word = u16_at(block, 2 + 2 * run);
            signed(codebook::IQ2_XS.point((word & 511).into()), even_signs((word >> 9) as u8))
        })
    }),
};

/// `d * (2 * scale + 1) / 8 * ±point`, with a scale for every 16 weights.
///
/// ```text
///   0  d
///   2  32 indices' low bytes
///  34  256 signs
///  66  32 indices' high bits, 2-bit
///  74  16 scales, 4-bit
/// ```
pub const IQ2_S: Format = Format {
    block_len: 256,
    block_bytes: 82,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| {
        from_runs(f16_at(block, 0) * odd(field::<4, 1>(&block[74..], group)) / 8.0, group, |run| {
            signed(codebook::IQ2_S.point(index(block[2 + run], field::<2, 1>(&block[66..], run))), block[34 + run])
        })
    }),
};

/// `d * (2 * scale + 1) / 4 * ±point`, with a scale for every 32 weights.
///
/// ```text
///   0  d
///   2  64 indices, u8
///  66  8 times a u32: four 7-bit sets of signs, then a 4-bit scale
/// ```
pub const IQ3_XXS: Format = Format {
    block_len: 256,
    block_bytes: 98,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| {
        let word = u32_at(block, 66 + 4 * (group / 2));
        from_runs(f16_at(block, 0) * odd((word >> 28) as u8) / 4.0, group, |run| {
            signed(two_points(run, |i| codebook::IQ3_XXS.point(block[2 + i].into())), packed_signs(word, run))
        })
    }),
};

/// `d * (2 * scale + 1) * ±point`, with a scale for every 32 weights.
///
/// ```text
///   0  d
///   2  64 indices' low bytes
///  66  64 indices' high bits
///  74  256 signs
/// 106  8 scales, 4-bit
/// ```
pub const IQ3_S: Format = Format {
    block_len: 256,
    block_bytes: 110,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| {
        let point = |i| codebook::IQ3_S.point(index(block[2 + i], field::<1, 1>(&block[66..], i)));
        from_runs(f16_at(block, 0) * odd(field::<4, 1>(&block[106..], group / 2)), group, |run| {
            signed(two_points(run, point), block[74 + run])
        })
    }),
};

/// `d * level`.
///
/// ```text
///   0  d
///   2  32 indices, 4-bit/16
/// ```
pub const IQ4_NL: Format = Format {
    block_len: 32,
    block_bytes: 18,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| {
        looked_up(f16_at(block, 0), fields::<4, 16>(&block[2..], group), &codebook::IQ4)
    }),
};

/// `d * (scale - 32) * level`, with a scale for every 32 weights.
///
/// ```text
///   0  d
///   2  8 scales' high bits, 2-bit
///   4  8 scales' low bits, 4-bit
///   8  256 indices, 4-bit/16
/// ```
pub const IQ4_XS: Format = Format {
    block_len: 256,
    block_bytes: 136,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| {
        let scale = field::<4, 1>(&block[4..], group / 2) | field::<2, 1>(&block[2..], group / 2) << 4;
        looked_up(f16_at(block, 0) * (f32::from(scale) - 32.0), fields::<4, 16>(&block[8..], group), &codebook::IQ4)
    }),
};

/// `run` is given a run's index in the block.
fn from_runs(scale: f32, group: usize, run: impl Fn(usize) -> Run) -> Group {
    let runs = [run(2 * group), run(2 * group + 1)];
    scaled(scale, array::from_fn(|i| runs[i / 8][i % 8]))
}

/// `point` is given a point's index in the block.
fn two_points(run: usize, point: impl Fn(usize) -> [i8; 4]) -> Run {
    let points = [point(2 * run), point(2 * run + 1)];
    array::from_fn(|i| points[i / 4][i % 4])
}

/// A ternary point moved by an eighth, in eighths.
fn shifted_point(index: usize, down: bool) -> Run {
    codebook::IQ1.point(index).map(|level| 8 * level + if down { -1 } else { 1 })
}

fn signed(magnitudes: Run, signs: u8) -> Run {
    array::from_fn(|i| if signs >> i & 1 == 1 { -magnitudes[i] } else { magnitudes[i] })
}

/// Eight signs from the low seven bits of `stored`. IQ2_XXS, IQ2_XS and IQ3_XXS leave out the last, which makes the
/// number of negative weights even.
fn even_signs(stored: u8) -> u8 {
    let signs = stored & 0x7f;
    signs | (signs.count_ones() as u8 & 1) << 7
}

fn packed_signs(word: u32, run: usize) -> u8 {
    even_signs((word >> (7 * (run % 4))) as u8)
}

fn index(low: u8, high: impl Into<usize>) -> usize {
    usize::from(low) | high.into() << 8
}

fn odd(scale: impl Into<f32>) -> f32 {
    2.0 * scale.into() + 1.0
}
