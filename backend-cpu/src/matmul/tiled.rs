//! Quantized weights on a tile unit, in bf16.
//!
//! With a scale for every 32 weights, int8 tiles would have to be stored and rescaled after each instruction. So a
//! segment of a strip is decoded once, by the same unpackers, into a panel that stays in the first-level cache while up to
//! 512 rows pass by. Their segment and the task's sums stay in the second-level cache, and the next segment and the next
//! panel's weights are fetched meanwhile.

use super::{
    COLUMNS, SEGMENT, STRIP, Sums, Task,
    group::{Format, Group, Offsets, Opener, block_bytes},
    rounding::RUN,
};
use crate::simd::{Line, Simd, Square, Tiles};

/// A span of up to this many rows stays off the tile unit: decoding the weights would cost more than it saves.
pub const FEW_ROWS: usize = castiron_graph::EXACT_ROWS;
/// The most bands in a task.
pub const BANDS: usize = 8;
/// The most strips in a task, over all of a product's matrices.
const STRIPS: usize = 8;
/// The most [`Sums`] in a task.
pub const SUMS: usize = BANDS * STRIPS;

/// Decodes some blocks of a strip, into a square for each group.
pub type Decoder<S> = fn(S, <S as Simd>::Tiles, &[u8], &mut [Square]);

pub fn decode<S: Simd, F: Format>(simd: S, tiles: S::Tiles, blocks: &[u8], panel: &mut [Square]) {
    const { assert!(COLUMNS.is_multiple_of(F::GROUPS)) };
    tiles.enable(
        #[inline(always)]
        || {
            let blocks = blocks.chunks_exact(const { block_bytes(F::FIELDS) * STRIP });
            let mut opener = Opener::EMPTY;
            for (bytes, squares) in blocks.zip(panel.chunks_exact_mut(F::GROUPS)) {
                let blocks = opener.open::<S, F>(simd, bytes);
                for (index, square) in squares.iter_mut().enumerate() {
                    for (tile, lines) in square.0.as_chunks_mut().0.iter_mut().enumerate() {
                        widen::<S, F>(simd, tiles, F::unpack(blocks[tile], index), lines);
                    }
                }
            }
        },
    )
}

#[inline(always)]
fn widen<S: Simd, F: Format>(simd: S, tiles: S::Tiles, group: Group<S>, lines: &mut [Line; RUN / 2]) {
    for word in 0..RUN / 4 {
        let half = usize::from(F::HALVES && word >= RUN / 8);
        let (scale, mut weights) = (group.scales[half], [simd.splat(0.0); 4]);
        let offset = match group.offsets {
            Offsets::Zero(zero) => simd.mul(scale, simd.splat(-zero as f32)),
            Offsets::Any(offsets) => offsets[half],
        };
        for (byte, weight) in weights.iter_mut().enumerate() {
            // The lower three bytes stay where they are, under a smaller scale.
            let (code, unit) = match byte {
                3 => (simd.shift_right(group.codes[word], 24), 1.0),
                _ => (simd.mask(group.codes[word], 255 << (8 * byte)), 1.0 / (1 << (8 * byte)) as f32),
            };
            *weight = simd.mul_add(simd.convert(code), simd.mul(scale, simd.splat(unit)), offset);
        }
        lines[2 * word] = tiles.interleave(weights[0], weights[1]);
        lines[2 * word + 1] = tiles.interleave(weights[2], weights[3]);
    }
}

/// The share that ends soonest. These tasks are few and long, and each reads all its rows, at about the cost of a strip.
pub(super) fn strips_per_task<S: Simd>(wholes: &[Task<S>], threads: usize) -> usize {
    let tiled = || wholes.iter().filter(|whole| whole.is_tiled());
    let matrices = tiled().map(|whole| whole.job.product.matrices().count()).fold(1, usize::max);
    let time = |&share: &usize| {
        let tasks: usize = tiled().map(|whole| whole.strips.len().div_ceil(share)).sum();
        tasks.div_ceil(threads) * (share * matrices + 1)
    };
    (1..=STRIPS / matrices).rev().min_by_key(time).unwrap_or(1)
}

#[inline(always)]
pub(super) fn run<S: Simd>(simd: S, tiles: S::Tiles, task: &Task<S>, sums: &mut [Sums]) {
    let matrices: Vec<_> = task.job.product.matrices().collect();
    let (inputs, per_band) = (matrices[0].inputs, task.strips.len() * matrices.len());
    // Each matrix's part of each strip, with its place among a band's sums.
    let parts = task.strips.clone().flat_map(|strip| matrices.iter().map(move |matrix| (*matrix, strip))).enumerate();
    let mut decoded = Vec::new();
    for (place, (matrix, strip)) in parts {
        match matrix.layout.decoder {
            Some(decoder) => decoded.push((place, matrix, matrix.strip(strip), decoder)),
            None => (task.bands.iter().zip(sums.chunks_mut(per_band)))
                .for_each(|(band, sums)| matrix.multiply(simd, strip, band, &mut sums[place])),
        }
    }
    let weights = |turn: usize| {
        let (start, (_, matrix, strip, _)) = (turn / decoded.len() * SEGMENT, decoded[turn % decoded.len()]);
        &strip[matrix.strip_bytes(start)..matrix.strip_bytes(start + SEGMENT)]
    };
    weights(0).chunks(64).for_each(|line| simd.prefetch(line.as_ptr()));

    let (mut panel, blocks) =
        ([Square::ZEROS; COLUMNS], task.bands.iter().map(|band| band.rows.div_ceil(Square::SIDE)).sum());
    tiles.configured(|| {
        for turn in 0..inputs.div_ceil(SEGMENT) * decoded.len() {
            let (segment, part) = (turn / decoded.len(), turn % decoded.len());
            let (place, .., decoder) = decoded[part];
            let panel = &mut panel[..COLUMNS.min(inputs / RUN - segment * COLUMNS)];
            decoder(simd, tiles, weights(turn), panel);
            let mut block = 0;
            for (band, sums) in task.bands.iter().zip(sums.chunks_mut(per_band)) {
                let count = band.rows.div_ceil(Square::SIDE);
                for (index, sums) in sums[place].0.as_chunks_mut().0[..count].iter_mut().enumerate() {
                    let squares = |segment: usize| {
                        band.squares[index * COLUMNS..]
                            .chunks(count * COLUMNS)
                            .nth(segment)
                            .map_or(&[][..], |squares| &squares[..COLUMNS])
                    };
                    let next_rows = share(bytemuck::cast_slice(squares(segment + 1)), part, decoded.len());
                    let ahead = [next_rows, share(weights(turn + 1), block, blocks)];
                    tiles.multiply(squares(segment), panel, sums, segment == 0, ahead);
                    block += 1;
                }
            }
        }
    });

    let mut first_row = task.first_row;
    for (band, sums) in task.bands.iter().zip(sums.chunks_mut(per_band)) {
        for (strip, sums) in task.strips.clone().zip(sums.chunks_mut(matrices.len())) {
            task.finish(simd, strip, first_row..first_row + band.rows, sums);
        }
        first_row += band.rows;
    }
}

/// One of `count` nearly equal parts.
fn share(bytes: &[u8], index: usize, count: usize) -> &[u8] {
    &bytes[bytes.len() * index / count..bytes.len() * (index + 1) / count]
}

const _: () = assert!(STRIP == Square::SIDE && RUN == Square::SIDE);
