//! A weight, laid out for its kernel.
//!
//! Repacking moves bytes and changes none: the rows of a tile are interleaved so that each is one lane of a vector, and
//! a tile is then read from start to end. Only the last strip is padded.

use castiron_graph::{Bytes, Result, Weight, WeightType};
use rayon::prelude::*;

use super::{STRIP, Sums, activations::Band, formats};
use crate::{
    buffer::{Buffer, size},
    simd::Simd,
};

/// Adds the products of one packed strip with a band to the sums.
type Kernel<S> = fn(S, &[u8], &Band, &mut Sums);

/// A type's kernel, and how it wants the weights.
pub struct Layout<S> {
    /// See [`Format::FIELDS`](super::integer::Format::FIELDS).
    pub fields: &'static [(usize, usize)],
    /// The rows in a tile.
    pub lanes: usize,
    /// A factor that the kernel leaves out of its products.
    pub unit: f32,
    pub kernel: Kernel<S>,
}

pub struct Matrix<S> {
    pub outputs: usize,
    pub inputs: usize,
    /// The factor on every product.
    pub scale: f32,
    /// Whether the kernel reads activations rounded to int8.
    pub rounds: bool,
    strips: Buffer,
    strip_bytes: usize,
    kernel: Kernel<S>,
}

impl<S: Simd> Matrix<S> {
    pub fn new(weight: &Weight) -> Result<Self> {
        let Layout { fields, lanes, unit, kernel } = formats::layout(weight.weight_type());
        Ok(Self {
            outputs: weight.outputs(),
            inputs: weight.inputs(),
            scale: weight.scale() * unit,
            rounds: !weight.weight_type().is_float(),
            strips: pack(weight, fields, lanes)?,
            strip_bytes: STRIP * weight.row_bytes(),
            kernel,
        })
    }

    /// A matrix that never rounds its activations, for which a quantized one is decoded.
    pub fn exact(weight: &Weight) -> Result<Self> {
        if weight.weight_type().is_float() {
            return Self::new(weight);
        }
        let mut decoded = Buffer::new(size([weight.outputs(), weight.inputs(), size_of::<f32>()]))?;
        weight.weight_type().decode(weight.bytes(), decoded.floats());
        let floats =
            Weight::new(weight.name(), WeightType::F32, weight.outputs(), weight.inputs(), Bytes::new(decoded))?;
        Self::new(&floats.scaled(weight.scale()))
    }

    /// Sets `sums` to the band's products with one strip, before the scale.
    pub fn multiply(&self, simd: S, strip: usize, band: &Band, sums: &mut Sums) {
        sums.0[..band.rows].fill([0.0; STRIP]);
        (self.kernel)(simd, &self.strips[strip * self.strip_bytes..][..self.strip_bytes], band, sums);
    }
}

fn pack(weight: &Weight, fields: &[(usize, usize)], lanes: usize) -> Result<Buffer> {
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
    Ok(strips)
}

/// Copies the first `count` units of each of a row's blocks to their lane of a tile.
fn interleave<const SIZE: usize>(row: &[u8], block_bytes: usize, count: usize, lanes: usize, tile: &mut [u8]) {
    for block in (0..row.len()).step_by(block_bytes) {
        for at in (0..count).map(|unit| block + unit * SIZE) {
            tile[at * lanes..][..SIZE].copy_from_slice(&row[at..][..SIZE]);
        }
    }
}
