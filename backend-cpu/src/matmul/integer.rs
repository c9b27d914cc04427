//! The int8 micro-kernel, which every quantized format shares.
//!
//! Thirty-two weights of each lane of one or two tiles are unpacked into registers once, and stay there while every run
//! of activations at those columns passes by. Sums live in the first-level cache, so one loop serves any number of
//! rows. A row that is alone would wait for each sum that it had just stored, so it keeps them in registers. A row's
//! sum has the same order either way.

use std::{hint::black_box, slice::ChunksExact};

use super::{
    BAND, STRIP, Sums,
    activations::Band,
    group::{Block, Both, Format, Group, Offsets, Opener, Walk, block_bytes, tiles_together},
    rounding::{RUN, Run},
};
use crate::simd::Simd;

/// Adds the products of a strip's tiles with the band's runs to `sums`.
pub fn multiply<S: Simd, F: Format>(simd: S, strip: &[u8], band: &Band, sums: &mut Sums) {
    match band.rows {
        1 => one_row::<S, F>(simd, strip, &band.runs, &mut sums.0[0]),
        _ => many_rows::<S, F>(simd, strip, &band.runs, sums),
    }
}

fn many_rows<S: Simd, F: Format>(simd: S, strip: &[u8], runs: &[&[Run]], sums: &mut Sums) {
    simd.enable(
        #[inline(always)]
        || {
            let mut opener = Opener::EMPTY;
            for (set, first_output) in sets::<S>(strip) {
                for (bytes, columns) in blocks::<S, F>(set).zip(runs.chunks_exact(F::GROUPS)) {
                    let blocks = opener.open::<S, F>(simd, bytes);
                    each_group::<F>(
                        const { matches!(F::WALK, Walk::Resident) },
                        #[inline(always)]
                        |index| {
                            read_ahead::<S, F>(simd, bytes, index);
                            let groups = unpack::<S, F>(blocks, index);
                            for run in columns[index] {
                                let sums = &mut sums.0[usize::from(run.row) % BAND][first_output..];
                                store(simd, add::<S, F>(simd, &groups, run, load(simd, sums)), sums);
                            }
                        },
                    );
                }
            }
        },
    )
}

fn one_row<S: Simd, F: Format>(simd: S, strip: &[u8], runs: &[&[Run]], sums: &mut [f32; STRIP]) {
    simd.enable(
        #[inline(always)]
        || {
            // The compiler cannot tell that these bytes are the same, or it would keep a resident format's codes.
            let (mut opener, aliases) = (Opener::EMPTY, sets::<S>(&black_box(strip)[..strip.len()]));
            for ((set, first_output), (alias, _)) in sets::<S>(strip).zip(aliases) {
                let (mut totals, both) =
                    (load(simd, &sums[first_output..]), blocks::<S, F>(set).zip(blocks::<S, F>(alias)));
                for ((bytes, alias), columns) in both.zip(runs.chunks_exact(F::GROUPS)) {
                    let blocks = opener.open::<S, F>(simd, bytes);
                    each_group::<F>(
                        const { !matches!(F::WALK, Walk::Looped) },
                        #[inline(always)]
                        |index| {
                            read_ahead::<S, F>(simd, bytes, index);
                            totals = add_column::<S, F>(blocks, alias, index, columns[index], totals);
                        },
                    );
                }
                store(simd, totals, &mut sums[first_output..]);
            }
        },
    )
}

/// Adds a group's products with one row's run, and with its refinement if it has one.
#[inline(always)]
fn add_column<'a, S: Simd, F: Format>(
    blocks: Both<Block<'a, S>>,
    alias: &'a [u8],
    index: usize,
    runs: &[Run],
    mut totals: Both<S::Floats>,
) -> Both<S::Floats> {
    let (mut run, mut rest) = runs.split_first().expect("every column has a run");
    let (simd, groups) = (blocks[0].simd, unpack::<S, F>(blocks, index));
    if const { matches!(F::WALK, Walk::Resident) } {
        totals = add::<S, F>(simd, &groups, run, totals);
        let [refinement, ..] = rest else { return totals };
        rarely();
        let groups = unpack::<S, F>(blocks.map(|block| Block { bytes: alias, ..block }), index);
        return add::<S, F>(simd, &groups, refinement, totals);
    }
    // With a test before the first run, the compiler would put a grid's look-ups too close to their use.
    loop {
        totals = add::<S, F>(simd, &groups, run, totals);
        let Some(next) = rest.split_first() else { return totals };
        (run, rest) = next;
    }
}

/// Tells the compiler to favour the other branch.
#[cold]
#[inline]
fn rarely() {}

/// The bytes of each set of tiles that go together, with its first output.
#[inline(always)]
fn sets<S: Simd>(strip: &[u8]) -> impl Iterator<Item = (&[u8], usize)> {
    let lanes = tiles_together::<S>() * S::LANES;
    let len = strip.len() / (STRIP / lanes);
    (0..STRIP / lanes).map(move |set| (&strip[set * len..][..len], set * lanes))
}

#[inline(always)]
fn blocks<S: Simd, F: Format>(set: &[u8]) -> ChunksExact<'_, u8> {
    set.chunks_exact(const { block_bytes(F::FIELDS) * tiles_together::<S>() * S::LANES })
}

#[inline(always)]
fn each_group<F: Format>(unrolled: bool, mut visit: impl FnMut(usize)) {
    if !unrolled {
        for index in 0..F::GROUPS {
            visit(index);
        }
    } else {
        const { assert!(matches!(F::WALK, Walk::Looped) || F::GROUPS == 8) };
        _ = (visit(0), visit(1), visit(2), visit(3), visit(4), visit(5), visit(6), visit(7));
    }
}

/// Asks for a group's share of a later block. A block is not read in order, so the distance counts from its end.
#[inline(always)]
fn read_ahead<S: Simd, F: Format>(simd: S, block: &[u8], index: usize) {
    let share = block.len() / F::GROUPS;
    simd.read_ahead(block.as_ptr().wrapping_add(block.len() + index * share), share);
}

#[inline(always)]
fn unpack<S: Simd, F: Format>(blocks: Both<Block<S>>, index: usize) -> Both<Group<S>> {
    let first = F::unpack(blocks[0], index);
    [first, if const { tiles_together::<S>() == 2 } { F::unpack(blocks[1], index) } else { first }]
}

#[inline(always)]
fn load<S: Simd>(simd: S, sums: &[f32]) -> Both<S::Floats> {
    [simd.load(sums), simd.load(&sums[(tiles_together::<S>() - 1) * S::LANES..])]
}

#[inline(always)]
fn store<S: Simd>(simd: S, totals: Both<S::Floats>, sums: &mut [f32]) {
    for tile in 0..tiles_together::<S>() {
        simd.store(totals[tile], &mut sums[tile * S::LANES..]);
    }
}

#[inline(always)]
fn add<S: Simd, F: Format>(
    simd: S,
    groups: &Both<Group<S>>,
    run: &Run,
    mut totals: Both<S::Floats>,
) -> Both<S::Floats> {
    for tile in 0..tiles_together::<S>() {
        totals[tile] = simd.mul_add(product::<S, F>(simd, &groups[tile], run), simd.splat(run.scale), totals[tile]);
    }
    totals
}

/// A group's weights times a run's codes.
#[inline(always)]
fn product<S: Simd, F: Format>(simd: S, group: &Group<S>, run: &Run) -> S::Floats {
    let (parts, words) = if F::HALVES { (2, RUN / 8) } else { (1, RUN / 4) };
    let mut product = simd.splat(0.0);
    for part in 0..parts {
        let span = if F::HALVES { part } else { Run::WHOLE };
        let start = match group.offsets {
            Offsets::Zero(zero) => simd.splat_word(run.negated_sum(span) * zero),
            Offsets::Any(_) => simd.splat_word(0),
        };
        let (codes, activations) = (&group.codes[part * words..][..words], &run.codes[part * words..][..words]);
        let (dot, scale) = (simd.convert(simd.dot(F::BITS, start, codes, activations)), group.scales[part]);
        product = if part == 0 { simd.mul(dot, scale) } else { simd.mul_add(dot, scale, product) };
        if let Offsets::Any(offsets) = group.offsets {
            product = simd.mul_add(offsets[part], simd.splat(run.sums[span]), product);
        }
    }
    product
}
