//! A weight, laid out for its kernel.
//!
//! Repacking moves bytes and changes none: the rows of a tile are interleaved so that each is one lane of a vector, and
//! a tile is then read from start to end. Only the last strip is padded.

use std::sync::Arc;

use castiron_graph::{Result, Weight, WeightType};
use half::{bf16, f16};
use rayon::prelude::*;

use super::{STRIP, Sums, activations::Band, float, formats};
use crate::{buffer::Buffer, simd::Simd};

/// See [`Format::FIELDS`](super::integer::Format::FIELDS).
pub type Fields = &'static [(usize, usize)];
/// Adds the products of one packed strip with a band to the sums.
pub type Kernel<S> = fn(S, &[u8], &Band, &mut Sums);

pub struct Matrix<S> {
    pub outputs: usize,
    pub inputs: usize,
    /// The factor on every product.
    pub scale: f32,
    /// Whether the kernel reads activations rounded to int8.
    pub rounds: bool,
    storage: Storage<S>,
}

enum Storage<S> {
    Packed {
        strips: Buffer,
        strip_bytes: usize,
        kernel: Kernel<S>,
    },
    /// As in the file, for a type with no unpacker.
    Plain(Arc<Weight>),
}

impl<S: Simd> Matrix<S> {
    pub fn new(weight: &Arc<Weight>) -> Result<Self> {
        let integer = formats::find(weight.weight_type());
        let storage = match (weight.weight_type(), integer) {
            (_, Some((fields, kernel))) => pack(weight, fields, S::LANES, kernel)?,
            (WeightType::F32, _) => pack(weight, &[(1, 4)], 2 * S::LANES, float::multiply::<S, f32>)?,
            (WeightType::F16, _) => pack(weight, &[(1, 2)], 2 * S::LANES, float::multiply::<S, f16>)?,
            (WeightType::BF16, _) => pack(weight, &[(1, 2)], 2 * S::LANES, float::multiply::<S, bf16>)?,
            _ => Storage::Plain(weight.clone()),
        };
        let (outputs, inputs, scale) = (weight.outputs(), weight.inputs(), weight.scale());
        Ok(Self { outputs, inputs, scale, rounds: integer.is_some(), storage })
    }

    /// Sets `sums` to the band's products with one strip, before the scale.
    pub fn multiply(&self, simd: S, strip: usize, band: &Band, sums: &mut Sums) {
        sums.0[..band.rows].fill([0.0; STRIP]);
        match &self.storage {
            Storage::Packed { strips, strip_bytes, kernel } => {
                kernel(simd, &strips[strip * strip_bytes..][..*strip_bytes], band, sums);
            }
            Storage::Plain(weight) => float::decode_and_multiply(simd, weight, strip, band, sums),
        }
    }
}

fn pack<S>(weight: &Weight, fields: Fields, lanes: usize, kernel: Kernel<S>) -> Result<Storage<S>> {
    let (row_bytes, block_bytes) = (weight.row_bytes(), weight.weight_type().block_bytes());
    let mut strips = Buffer::dense(weight.outputs().next_multiple_of(STRIP) * row_bytes)?;
    let tiles = strips.par_chunks_mut(lanes * row_bytes).zip(weight.bytes().par_chunks(lanes * row_bytes));
    tiles.for_each(|(tile, rows)| {
        let mut at = 0;
        for &(count, size) in fields {
            let interleave = match size {
                1 => interleave::<1>,
                2 => interleave::<2>,
                _ => interleave::<4>,
            };
            for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
                interleave(&row[at..], block_bytes, count, lanes, &mut tile[at * lanes + lane * size..]);
            }
            at += count * size;
        }
    });
    weight.release();
    Ok(Storage::Packed { strips, strip_bytes: STRIP * row_bytes, kernel })
}

/// Copies the first `count` units of each of a row's blocks to their lane of a tile.
fn interleave<const SIZE: usize>(row: &[u8], block_bytes: usize, count: usize, lanes: usize, tile: &mut [u8]) {
    for block in (0..row.len()).step_by(block_bytes) {
        for at in (0..count).map(|unit| block + unit * SIZE) {
            tile[at * lanes..][..SIZE].copy_from_slice(&row[at..][..SIZE]);
        }
    }
}
