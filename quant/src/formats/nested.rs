//! The K types: evenly spaced codes under small integer scales, which are under one f16 scale for 256 weights.

use super::{Decoder, Fields, Format, Group, Scales, affine, centred, f16_at, field, fields, join};

/// `d * scale * code - m * minimum`, with a scale and a minimum for every 16 weights.
///
/// ```text
///   0  16 bytes: a scale in the low nibble, a minimum in the high
///  16  256 codes, 2-bit/32
///  80  d
///  82  m, f16
/// ```
pub const Q2_K: Format = Format {
    block_len: 256,
    block_bytes: 84,
    scales: Scales::F16Pair(80),
    decoder: Decoder::Groups(|block, group| {
        with_minimum(&block[80..], block[group] & 15, block[group] >> 4, fields::<2, 32>(&block[16..], group))
    }),
};

/// `d * (scale - 32) * (code - 4)`, with a scale for every 16 weights.
///
/// ```text
///   0  256 codes' high bits, 1-bit/32
///  32  256 codes' low bits, 2-bit/32
///  96  16 scales' low bits, 4-bit/8
/// 104  16 scales' high bits, 2-bit/4
/// 108  d
/// ```
pub const Q3_K: Format = Format {
    block_len: 256,
    block_bytes: 110,
    scales: Scales::F16(108),
    decoder: Decoder::Groups(|block, group| {
        let scale = field::<4, 8>(&block[96..], group) | field::<2, 4>(&block[104..], group) << 4;
        let codes = join(fields::<2, 32>(&block[32..], group), 2, fields::<1, 32>(block, group));
        centred(f16_at(block, 108) * (f32::from(scale) - 32.0), codes, 4)
    }),
};

/// `d * scale * code - m * minimum`, with a 6-bit scale and minimum for every 32 weights.
///
/// ```text
///   0  d
///   2  m, f16
///   4  4 bytes: scales 0 to 3, under the two high bits of scales 4 to 7
///   8  4 bytes: the same for the minimums
///  12  4 bytes: the low bits of scales 4 to 7, under those of minimums 4 to 7
///  16  256 codes, 4-bit/32
/// ```
pub const Q4_K: Format = Format {
    block_len: 256,
    block_bytes: 144,
    scales: Scales::F16Pair(0),
    decoder: Decoder::Groups(|block, group| with_six_bit_scales(block, group, fields::<4, 32>(&block[16..], group))),
};

/// [`Q4_K`] with a fifth bit in each code.
///
/// ```text
///   0  d, m, scales and minimums, as in Q4_K
///  16  256 codes' high bits, 1-bit/32
///  48  256 codes' low bits, 4-bit/32
/// ```
pub const Q5_K: Format = Format {
    block_len: 256,
    block_bytes: 176,
    scales: Scales::F16Pair(0),
    decoder: Decoder::Groups(|block, group| {
        let codes = join(fields::<4, 32>(&block[48..], group), 4, fields::<1, 32>(&block[16..], group));
        with_six_bit_scales(block, group, codes)
    }),
};

/// `d * scale * (code - 32)`, with a scale for every 16 weights.
///
/// ```text
///   0  256 codes' low bits, 4-bit/64
/// 128  256 codes' high bits, 2-bit/32
/// 192  16 scales, i8
/// 208  d
/// ```
pub const Q6_K: Format = Format {
    block_len: 256,
    block_bytes: 210,
    scales: Scales::F16(208),
    decoder: Decoder::Groups(|block, group| {
        let codes = join(fields::<4, 64>(block, group), 4, fields::<2, 32>(&block[128..], group));
        centred(f16_at(block, 208) * f32::from(block[192 + group].cast_signed()), codes, 32)
    }),
};

fn with_six_bit_scales(block: &[u8], group: usize, codes: Fields) -> Group {
    let column = group / 2 % 4;
    let [scale, minimum, low] = [4, 8, 12].map(|at| block[at + column]);
    if group < 8 {
        with_minimum(block, scale & 63, minimum & 63, codes)
    } else {
        with_minimum(block, (scale >> 6) << 4 | low & 15, (minimum >> 6) << 4 | low >> 4, codes)
    }
}

/// `factors` starts with `d` and `m`.
fn with_minimum(factors: &[u8], scale: u8, minimum: u8, codes: Fields) -> Group {
    affine(f16_at(factors, 0) * f32::from(scale), codes, -(f16_at(factors, 2) * f32::from(minimum)))
}
