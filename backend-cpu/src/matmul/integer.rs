//! The int8 micro-kernel, which every quantized format shares.
//!
//! A lane is one row of the matrix. Thirty-two weights of each lane are unpacked into registers once, and stay there
//! while every run of activations at those columns passes by. Sums live in the first-level cache, so one loop serves
//! any number of rows, and a row's sum has the same order among them all.

use super::{
    BAND, STRIP, Sums,
    activations::{Band, RUN, Run},
};
use crate::simd::Simd;

/// How far ahead of the block in hand the weights are asked for. The processor's own prefetcher stops at each page.
pub const PREFETCH_BYTES: usize = 2048;

/// Four codes to a lane in each word.
pub type Codes<S> = [<S as Simd>::Words; RUN / 4];

/// Thirty-two weights in each lane, as `scale * code + offset`.
pub struct Group<S: Simd> {
    pub codes: Codes<S>,
    /// For the first sixteen and for the rest. The second is unused unless the format has [`Format::HALVES`].
    pub scales: [S::Floats; 2],
    /// Likewise.
    pub offsets: [S::Floats; 2],
}

/// One block of each lane's row, interleaved by [`Format::FIELDS`].
#[derive(Clone, Copy)]
pub struct Block<'a, S> {
    pub simd: S,
    pub bytes: &'a [u8],
}

/// What a quantized type contributes.
pub trait Format {
    /// The block's bytes from first to last, as counts of units and the units' size. The same unit of every lane's row
    /// is stored together, so that it loads as a vector.
    const FIELDS: &[(usize, usize)];
    /// The groups in a block.
    const GROUPS: usize;
    /// The bits that hold any code.
    const BITS: u32;
    /// Whether each half of a group has its own scale and offset.
    const HALVES: bool = false;
    /// Whether there is an offset even where codes are read with their signs.
    const OFFSET: bool = Self::BITS < 8;

    /// The block's group of that index.
    fn unpack<S: Simd>(block: Block<S>, index: usize) -> Group<S>;
}

pub const fn block_bytes(fields: &[(usize, usize)]) -> usize {
    match fields {
        [] => 0,
        [(count, size), rest @ ..] => *count * *size + block_bytes(rest),
    }
}

/// Adds the products of a strip's tiles with the band's runs to `sums`.
pub fn multiply<S: Simd, F: Format>(simd: S, strip: &[u8], band: &Band, sums: &mut Sums) {
    simd.enable(
        #[inline(always)]
        || {
            let tiles = strip.chunks_exact(strip.len() / (STRIP / S::LANES));
            for (tile, first_output) in tiles.zip((0..STRIP).step_by(S::LANES)) {
                let blocks = tile.chunks_exact(const { block_bytes(F::FIELDS) * S::LANES });
                for (place, bytes) in blocks.enumerate() {
                    for index in 0..F::GROUPS {
                        let share = const { block_bytes(F::FIELDS) * S::LANES / F::GROUPS };
                        for line in 0..share.div_ceil(64) {
                            simd.prefetch(bytes.as_ptr().wrapping_add(PREFETCH_BYTES + index * share + line * 64));
                        }
                        let group = F::unpack(Block { simd, bytes }, index);
                        accumulate::<S, F>(simd, &group, band.runs(place * F::GROUPS + index), first_output, sums);
                    }
                }
            }
        },
    )
}

#[inline(always)]
fn accumulate<S: Simd, F: Format>(simd: S, group: &Group<S>, runs: &[Run], first_output: usize, sums: &mut Sums) {
    let Group { codes, scales, offsets } = group;
    let second_offset = simd.mul_add(offsets[0], simd.splat(-1.0), offsets[1]);
    for run in runs {
        let mut product;
        if F::HALVES {
            let first = simd.convert(simd.dot(F::BITS, &codes[..4], &run.codes[..4]));
            let second = simd.convert(simd.dot(F::BITS, &codes[4..], &run.codes[4..]));
            product = simd.mul_add(second, scales[1], simd.mul(first, scales[0]));
            product = simd.mul_add(second_offset, simd.splat(run.sums[1]), product);
        } else {
            product = simd.mul(simd.convert(simd.dot(F::BITS, codes, &run.codes)), scales[0]);
        }
        if F::OFFSET || !S::SIGNED_BYTES {
            product = simd.mul_add(offsets[0], simd.splat(run.sums[0]), product);
        }
        let sums = &mut sums.0[run.row as usize % BAND][first_output..];
        simd.store(simd.mul_add(product, simd.splat(run.scale), simd.load(sums)), sums);
    }
}
