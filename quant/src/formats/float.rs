//! Floats, alone or under a shared scale.

use half::{bf16, f16};

use super::{Decoder, Format, Scales, fields, looked_up};
use crate::codebook::E2M1_DOUBLED;

/// A sign, 8 bits of exponent and 23 of fraction.
pub const F32: Format = Format {
    block_len: 1,
    block_bytes: 4,
    scales: Scales::None,
    decoder: Decoder::Floats(|bytes, out| convert(bytes, out, f32::from_le_bytes)),
};

/// A sign, 5 bits of exponent and 10 of fraction.
pub const F16: Format = Format {
    block_len: 1,
    block_bytes: 2,
    scales: Scales::None,
    decoder: Decoder::Floats(|bytes, out| convert(bytes, out, |bits| f16::from_le_bytes(bits).to_f32())),
};

/// A sign, 8 bits of exponent and 7 of fraction.
pub const BF16: Format = Format {
    block_len: 1,
    block_bytes: 2,
    scales: Scales::None,
    decoder: Decoder::Floats(|bytes, out| convert(bytes, out, |bits| bf16::from_le_bytes(bits).to_f32())),
};

/// A sign, 4 bits of exponent with a bias of 7, and 3 of fraction. There is no infinity; 0x7f and 0xff are NaN.
pub const F8_E4M3: Format = Format {
    block_len: 1,
    block_bytes: 1,
    scales: Scales::None,
    decoder: Decoder::Floats(|bytes, out| convert(bytes, out, |[bits]| e4m3(bits))),
};

/// `2^(exponent - 127) * code`. As in ggml, an exponent of 255 is a number like the rest.
///
/// ```text
///   0  exponent, u8
///   1  32 codes, E2M1, 4-bit/16
/// ```
pub const MXFP4: Format = Format {
    block_len: 32,
    block_bytes: 17,
    scales: Scales::E8M0,
    decoder: Decoder::Groups(|block, group| {
        looked_up(power_of_two(i32::from(block[0]) - 128), fields::<4, 16>(&block[1..], group), &E2M1_DOUBLED)
    }),
};

/// `scale * code`, with a scale for every 16 weights. As in ggml, a scale's sign is ignored and 0x7f is zero.
///
/// ```text
///   0  4 scales, E4M3
///   4  64 codes, E2M1, 4-bit/8
/// ```
pub const NVFP4: Format = Format {
    block_len: 64,
    block_bytes: 36,
    scales: Scales::E4M3,
    decoder: Decoder::Groups(|block, group| {
        let scale = if block[group] == 0x7f { 0.0 } else { e4m3_magnitude(block[group]) };
        looked_up(scale / 2.0, fields::<4, 8>(&block[4..], group), &E2M1_DOUBLED)
    }),
};

fn convert<const BYTES: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; BYTES]) -> f32) {
    for (out, &bits) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = value(bits);
    }
}

pub(super) fn e4m3(bits: u8) -> f32 {
    if bits & 0x7f == 0x7f { f32::NAN } else { e4m3_magnitude(bits).copysign(f32::from(bits.cast_signed())) }
}

fn e4m3_magnitude(bits: u8) -> f32 {
    let (exponent, fraction) = (i32::from(bits >> 3 & 15), i32::from(bits & 7));
    let steps = if exponent == 0 { fraction } else { (8 + fraction) << (exponent - 1) };
    steps as f32 / 512.0
}

/// Built as an f64, because the smallest are subnormal in f32.
fn power_of_two(exponent: i32) -> f32 {
    f64::from_bits(((1023 + exponent) as u64) << 52) as f32
}
