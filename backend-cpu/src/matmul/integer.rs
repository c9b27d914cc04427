//! The int8 micro-kernel, which every quantized format shares.
//!
//! A lane is one row of the matrix, and a tile is a vector's worth of rows. Thirty-two weights of each lane of one or two
//! tiles are unpacked into registers once, and stay there while every run of activations at those columns passes by.
//! Sums live in the first-level cache, so one loop serves any number of rows, and a row's sum has the same order among
//! them all.

use super::{
    BAND, STRIP, Sums,
    activations::Band,
    rounding::{RUN, Run},
};
use crate::simd::Simd;

/// Four codes to a lane in each word.
pub type Codes<S> = [<S as Simd>::Words; RUN / 4];

/// Thirty-two weights in each lane, as `scale * code + offset`.
pub struct Group<S: Simd> {
    pub codes: Codes<S>,
    /// For the first sixteen and for the rest. The second is unused unless the format has [`Format::HALVES`].
    pub scales: [S::Floats; 2],
    pub offsets: Offsets<S>,
}

/// A format always has the same kind, so the compiler keeps only that one's code.
#[derive(Clone, Copy)]
pub enum Offsets<S: Simd> {
    /// `-scale * zero`, for the code that stands for zero. It can be taken from the integer sums.
    Zero(i32),
    /// For each half, like the scales.
    Any([S::Floats; 2]),
}

/// One block of each lane's row, interleaved by [`Format::FIELDS`] with those of the tiles that go together.
#[derive(Clone, Copy)]
pub struct Block<'a, S> {
    pub simd: S,
    pub bytes: &'a [u8],
    /// Which of those tiles this is.
    pub tile: usize,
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

    /// The block's group of that index.
    fn unpack<S: Simd>(block: Block<S>, index: usize) -> Group<S>;
}

pub const fn block_bytes(fields: &[(usize, usize)]) -> usize {
    match fields {
        [] => 0,
        [(count, size), rest @ ..] => *count * *size + block_bytes(rest),
    }
}

/// The tiles that are multiplied together, so that one load of activations serves them all.
pub const fn tiles_together<S: Simd>() -> usize {
    S::REGISTERS / 16
}

/// Adds the products of a strip's tiles with the band's runs to `sums`.
pub fn multiply<S: Simd, F: Format>(simd: S, strip: &[u8], band: &Band, sums: &mut Sums) {
    simd.enable(
        #[inline(always)]
        || {
            let (together, tile_bytes) = const { (tiles_together::<S>(), block_bytes(F::FIELDS) * S::LANES) };
            let sets = strip.chunks_exact(strip.len() / (STRIP / (together * S::LANES)));
            for (set, first_output) in sets.zip((0..STRIP).step_by(together * S::LANES)) {
                for (bytes, columns) in set.chunks_exact(together * tile_bytes).zip(band.runs.chunks_exact(F::GROUPS)) {
                    for (index, runs) in columns.iter().enumerate() {
                        let share = together * tile_bytes / F::GROUPS;
                        // A block is not read in order, so the distance counts from its end.
                        simd.read_ahead(bytes.as_ptr().wrapping_add(bytes.len() + index * share), share);
                        let first = F::unpack(Block { simd, bytes, tile: 0 }, index);
                        if const { tiles_together::<S>() == 2 } {
                            let second = F::unpack(Block { simd, bytes, tile: 1 }, index);
                            accumulate::<S, F, 2>(simd, [first, second], runs, first_output, sums);
                        } else {
                            accumulate::<S, F, 1>(simd, [first], runs, first_output, sums);
                        }
                    }
                }
            }
        },
    )
}

#[inline(always)]
fn accumulate<S: Simd, F: Format, const TILES: usize>(
    simd: S,
    groups: [Group<S>; TILES],
    runs: &[Run],
    first_output: usize,
    sums: &mut Sums,
) {
    for run in runs {
        let (mut products, scale) = ([simd.splat(0.0); TILES], simd.splat(run.scale));
        for tile in 0..TILES {
            products[tile] = product::<S, F>(simd, &groups[tile], run);
        }
        let sums = &mut sums.0[run.row as usize % BAND][first_output..][..TILES * S::LANES];
        for (product, sums) in products.into_iter().zip(sums.chunks_exact_mut(S::LANES)) {
            simd.store(simd.mul_add(product, scale, simd.load(sums)), sums);
        }
    }
}

/// A group's weights times a run's codes.
#[inline(always)]
fn product<S: Simd, F: Format>(simd: S, group: &Group<S>, run: &Run) -> S::Floats {
    let (parts, words) = if F::HALVES { (2, RUN / 8) } else { (1, RUN / 4) };
    let mut product = simd.splat(0.0);
    for part in 0..parts {
        let negated_sum = simd.splat_word(if F::HALVES { run.negated_halves[part] } else { run.negated_sum });
        let start = match group.offsets {
            Offsets::Zero(zero) => simd.mul_words(negated_sum, simd.splat_word(zero)),
            Offsets::Any(_) => simd.splat_word(0),
        };
        let (codes, activations) = (&group.codes[part * words..][..words], &run.codes[part * words..][..words]);
        let (dot, scale) = (simd.convert(simd.dot(F::BITS, start, codes, activations)), group.scales[part]);
        product = if part == 0 { simd.mul(dot, scale) } else { simd.mul_add(dot, scale, product) };
        if let Offsets::Any(offsets) = group.offsets {
            product = simd.mul_add(simd.mul(offsets[part], simd.splat(-1.0)), simd.convert(negated_sum), product);
        }
    }
    product
}
