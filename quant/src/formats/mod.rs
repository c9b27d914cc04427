//! Each type's bit layout, beside the function that reads it.
//!
//! Numbers are little-endian. `d` is a block's f16 scale. "4-bit/32" is an array of 4-bit fields with a stride of 32:
//! fields 0 to 31 take the lowest bits of 32 consecutive bytes, fields 32 to 63 the next bits of the same bytes, and
//! so on until those bytes are full and the next 32 begin. With no stride given it is 1, which is plain packing.

pub mod float;
pub mod grouped;
pub mod indexed;
pub mod linear;
pub mod nested;

use std::array;

use half::f16;

use self::float::e4m3;

/// Weights in a [`Group`]: the shortest run that any type scales on its own.
pub const GROUP: usize = 16;

/// The largest scale that an f16 holds.
pub const F16_MAX: f32 = f16::MAX.to_f32_const();

/// Consecutive weights.
type Group = [f32; GROUP];

/// All that this crate knows of a type.
pub struct Format {
    pub block_len: usize,
    pub block_bytes: usize,
    pub scales: Scales,
    pub decoder: Decoder,
}

/// Where a block keeps its floats, which unlike its other bits cannot be arbitrary.
#[derive(Clone, Copy)]
pub enum Scales {
    /// Nowhere: the weight is a float itself.
    None,
    /// An f16 at this byte.
    F16(usize),
    /// An f16 at this byte, then another that scales the offsets.
    F16Pair(usize),
    /// An f16 in the top nibbles of the four u16 from this byte, lowest first.
    F16Scattered(usize),
    /// An exponent in the first byte.
    E8M0,
    /// An unsigned 8-bit float in each of the first four bytes.
    E4M3,
    /// An f32 in the first four bytes, before codes that are E4M3 floats.
    F32,
    /// An f32 in the first four bytes, then the zero of codes that have so many bits.
    F32AndZero { bits: u32 },
}

pub enum Decoder {
    /// Converts any number of weights.
    Floats(fn(&[u8], &mut [f32])),
    /// Reads the group with this index in a block.
    Groups(fn(&[u8], usize) -> Group),
}

type Fields = [u8; GROUP];

/// One of an array of `BITS`-bit fields.
fn field<const BITS: usize, const STRIDE: usize>(bytes: &[u8], index: usize) -> u8 {
    let (byte, shift) = locate::<BITS, STRIDE>(index);
    bytes[byte] >> shift & u8::MAX >> (8 - BITS)
}

/// The fields of one group.
fn fields<const BITS: usize, const STRIDE: usize>(bytes: &[u8], group: usize) -> Fields {
    if STRIDE < GROUP {
        return array::from_fn(|i| field::<BITS, STRIDE>(bytes, group * GROUP + i));
    }
    // Consecutive bytes under one shift, which vectorises.
    let (byte, shift) = locate::<BITS, STRIDE>(group * GROUP);
    bytes_at(bytes, byte).map(|byte| byte >> shift & u8::MAX >> (8 - BITS))
}

/// Writes the low `BITS` of each value as an array of fields. They must fill whole strides of bytes.
#[inline(always)]
pub fn write_fields<const BITS: usize, const STRIDE: usize>(values: &[u8], bytes: &mut [u8]) {
    for (bytes, values) in bytes.as_chunks_mut::<STRIDE>().0.iter_mut().zip(values.chunks_exact(8 / BITS * STRIDE)) {
        let mut packed = [0; STRIDE];
        for place in 0..8 / BITS {
            for i in 0..STRIDE {
                packed[i] |= (values[place * STRIDE + i] & u8::MAX >> (8 - BITS)) << (place * BITS);
            }
        }
        *bytes = packed;
    }
}

/// Starts `block` with `head`, and gives the rest.
#[inline(always)]
pub fn after<const LEN: usize>(block: &mut [u8], head: [u8; LEN]) -> &mut [u8] {
    block[..LEN].copy_from_slice(&head);
    &mut block[LEN..]
}

#[inline(always)]
pub fn after_f16(block: &mut [u8], value: f32) -> &mut [u8] {
    after(block, f16::from_f32(value).to_le_bytes())
}

fn locate<const BITS: usize, const STRIDE: usize>(index: usize) -> (usize, usize) {
    let (bit, column) = (index / STRIDE * BITS, index % STRIDE);
    (bit / 8 * STRIDE + column, bit % 8)
}

/// Joins codes that are stored in two parts.
fn join(low: Fields, low_bits: u32, high: Fields) -> Fields {
    array::from_fn(|i| low[i] | high[i] << low_bits)
}

/// `scale * code`.
fn scaled(scale: f32, codes: [i8; GROUP]) -> Group {
    codes.map(|code| scale * f32::from(code))
}

/// `scale * (field - zero)`.
fn centred(scale: f32, fields: Fields, zero: u8) -> Group {
    scaled(scale, fields.map(|field| field.wrapping_sub(zero).cast_signed()))
}

/// `scale * field + offset`.
fn affine(scale: f32, fields: Fields, offset: f32) -> Group {
    fields.map(|field| scale * f32::from(field) + offset)
}

/// `scale * levels[field]`.
fn looked_up(scale: f32, fields: Fields, levels: &[i8; 16]) -> Group {
    scaled(scale, fields.map(|field| levels[usize::from(field)]))
}

fn bytes_at<const LEN: usize>(block: &[u8], at: usize) -> [u8; LEN] {
    let mut bytes = [0; LEN];
    bytes.copy_from_slice(&block[at..at + LEN]);
    bytes
}

fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(bytes_at(block, at))
}

fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes_at(block, at))
}

fn f16_at(block: &[u8], at: usize) -> f32 {
    f16::from_bits(u16_at(block, at)).to_f32()
}
