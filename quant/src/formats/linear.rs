//! Evenly spaced codes under one scale a block.

use std::array;

use super::{Decoder, Fields, Format, Scales, affine, bytes_at, centred, f16_at, fields, join, scaled};

/// `d` where the bit is set, and `-d` where it is not.
///
/// ```text
///   0  d
///   2  128 bits
/// ```
pub const Q1_0: Format = Format {
    block_len: 128,
    block_bytes: 18,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| {
        centred(f16_at(block, 0), fields::<1, 1>(&block[2..], group).map(|bit| 2 * bit), 1)
    }),
};

/// `d * (code - 1)`.
///
/// ```text
///   0  d
///   2  64 codes, 2-bit
/// ```
pub const Q2_0: Format = Format {
    block_len: 64,
    block_bytes: 18,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| centred(f16_at(block, 0), fields::<2, 1>(&block[2..], group), 1)),
};

/// `d * (code - 8)`.
///
/// ```text
///   0  d
///   2  32 codes, 4-bit/16
/// ```
pub const Q4_0: Format = Format {
    block_len: 32,
    block_bytes: 18,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| centred(f16_at(block, 0), fields::<4, 16>(&block[2..], group), 8)),
};

/// `d * code + offset`.
///
/// ```text
///   0  d
///   2  offset, f16
///   4  32 codes, 4-bit/16
/// ```
pub const Q4_1: Format = Format {
    block_len: 32,
    block_bytes: 20,
    scales: Scales::F16Pair(0),
    decoder: Decoder::Groups(|block, group| {
        affine(f16_at(block, 0), fields::<4, 16>(&block[4..], group), f16_at(block, 2))
    }),
};

/// `d * (code - 16)`.
///
/// ```text
///   0  d
///   2  32 codes' high bits
///   6  32 codes' low bits, 4-bit/16
/// ```
pub const Q5_0: Format = Format {
    block_len: 32,
    block_bytes: 22,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| centred(f16_at(block, 0), five_bit_codes(&block[2..], group), 16)),
};

/// `d * code + offset`.
///
/// ```text
///   0  d
///   2  offset, f16
///   4  32 codes' high bits
///   8  32 codes' low bits, 4-bit/16
/// ```
pub const Q5_1: Format = Format {
    block_len: 32,
    block_bytes: 24,
    scales: Scales::F16Pair(0),
    decoder: Decoder::Groups(|block, group| {
        affine(f16_at(block, 0), five_bit_codes(&block[4..], group), f16_at(block, 2))
    }),
};

/// `d * code`.
///
/// ```text
///   0  d
///   2  32 codes, i8
/// ```
pub const Q8_0: Format = Format {
    block_len: 32,
    block_bytes: 34,
    scales: Scales::F16(0),
    decoder: Decoder::Groups(|block, group| {
        scaled(f16_at(block, 0), bytes_at(block, 2 + 16 * group).map(u8::cast_signed))
    }),
};

/// `d * (digit - 1)`. A byte is a fraction of 256, whose base-3 digits are read from the most significant. Digit `k`
/// of byte `i`, in a run of `n` bytes, is that run's weight `k * n + i`.
///
/// ```text
///   0  32 bytes of 5 digits
///  32  16 bytes of 5 digits
///  48  4 bytes of 4 digits
///  52  d
/// ```
pub const TQ1_0: Format = Format {
    block_len: 256,
    block_bytes: 54,
    scales: Scales::F16(52),
    decoder: Decoder::Groups(|block, group| {
        let digits = match group {
            0..10 => bytes_at(block, 16 * (group % 2)).map(|byte| ternary_digit(byte, group / 2)),
            10..15 => bytes_at(block, 32).map(|byte| ternary_digit(byte, group - 10)),
            _ => array::from_fn(|i| ternary_digit(block[48 + i % 4], i / 4)),
        };
        centred(f16_at(block, 52), digits, 1)
    }),
};

/// `d * (code - 1)`.
///
/// ```text
///   0  256 codes, 2-bit/32
///  64  d
/// ```
pub const TQ2_0: Format = Format {
    block_len: 256,
    block_bytes: 66,
    scales: Scales::F16(64),
    decoder: Decoder::Groups(|block, group| centred(f16_at(block, 64), fields::<2, 32>(block, group), 1)),
};

fn five_bit_codes(bytes: &[u8], group: usize) -> Fields {
    join(fields::<4, 16>(&bytes[4..], group), 4, fields::<1, 1>(bytes, group))
}

fn ternary_digit(byte: u8, place: usize) -> u8 {
    let fraction = byte.wrapping_mul([1, 3, 9, 27, 81][place]);
    ((u16::from(fraction) * 3) >> 8) as u8
}
