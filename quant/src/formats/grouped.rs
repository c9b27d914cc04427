//! The groups of quantized safetensors, whose scales and zero points no GGUF type holds exactly.
//!
//! These types exist only in memory. A scale is an f32, so that it holds a file's f16, bf16 or f32 alike.

use super::{Decoder, Format, Scales, bytes_at, e4m3, fields};

/// [`U4_G32`] with 128 codes to a block.
pub const U4_G128: Format = integers::<4>(128);

/// `scale * (code - zero)`.
///
/// ```text
///   0  scale, f32
///   4  zero, u8
///   5  32 codes, 4-bit/16
/// ```
pub const U4_G32: Format = integers::<4>(32);

/// [`U4_G128`] with a byte for each code.
pub const U8_G128: Format = integers::<8>(128);

/// [`U4_G32`] with a byte for each code.
pub const U8_G32: Format = integers::<8>(32);

/// [`F8_G32`] with 128 codes to a block.
pub const F8_G128: Format = floats(128);

/// `scale * code`.
///
/// ```text
///   0  scale, f32
///   4  32 codes, E4M3
/// ```
pub const F8_G32: Format = floats(32);

const fn integers<const BITS: usize>(block_len: usize) -> Format {
    Format {
        block_len,
        block_bytes: 5 + block_len * BITS / 8,
        scales: Scales::F32AndZero { bits: BITS as u32 },
        decoder: Decoder::Groups(|block, group| {
            fields::<BITS, 16>(&block[5..], group).map(|code| scale(block) * (f32::from(code) - f32::from(block[4])))
        }),
    }
}

const fn floats(block_len: usize) -> Format {
    Format {
        block_len,
        block_bytes: 4 + block_len,
        scales: Scales::F32,
        decoder: Decoder::Groups(|block, group| bytes_at(block, 4 + 16 * group).map(|code| scale(block) * e4m3(code))),
    }
}

fn scale(block: &[u8]) -> f32 {
    f32::from_le_bytes(bytes_at(block, 0))
}
