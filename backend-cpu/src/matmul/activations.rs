//! The rows that a stage multiplies: normed, gathered into bands, and in the forms that its kernels read.

use std::{iter::Sum, mem, ops::Add};

use castiron_graph::{Norm, Result};

use super::{
    BAND, COLUMNS, SEGMENT,
    rounding::{RUN, Run, outlier_scale},
};
use crate::{
    buffer::{Buffer, size},
    cores::Cores,
    math,
    simd::{Simd, Square, Tiles},
};

/// What some kernels read.
#[derive(Clone, Copy, Default)]
pub struct Forms {
    pub floats: bool,
    /// Int8, or for a tile unit bf16.
    pub rounded: bool,
    /// Whether every run of int8 is refined, and not only those with outliers.
    pub fine: bool,
}

impl Add for Forms {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            floats: self.floats || other.floats,
            rounded: self.rounded || other.rounded,
            fine: self.fine || other.fine,
        }
    }
}

impl Sum for Forms {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Self::add)
    }
}

/// Rows that become one band.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// At most [`BAND`].
    pub rows: &'a [&'a [f32]],
    /// Whether they go to the tile unit.
    pub tiled: bool,
}

impl<'a> Source<'a> {
    /// Divides rows into bands, given whether each goes to the tile unit.
    pub fn bands(mut rows: &'a [&'a [f32]], tiled: &[bool]) -> Vec<Self> {
        let bands = tiled.chunk_by(PartialEq::eq).flat_map(|alike| alike.chunks(BAND));
        bands.filter_map(|band| Some(Self { rows: rows.split_off(..band.len())?, tiled: band[0] })).collect()
    }
}

/// Up to [`BAND`] rows, ready for the kernels. A form that none reads is empty.
pub struct Band<'a> {
    pub rows: usize,
    pub tiled: bool,
    /// The first segment of every row, then the next.
    pub floats: &'a [f32],
    /// The segment that the floats start with.
    pub first_segment: usize,
    /// For each 32 columns, the runs of every row.
    pub runs: Vec<&'a [Run]>,
    /// For each segment and each 32 rows, a square for every 32 columns. Rows beyond the last hold anything.
    pub squares: &'a [Square],
}

impl Band<'_> {
    /// Just one segment of the floats, for a matrix of [`Use::Exact`](super::Use::Exact).
    pub fn segment(&self, index: usize) -> Self {
        let floats = &self.floats[index * self.rows * SEGMENT..][..self.rows * SEGMENT];
        Self { floats, first_segment: index, runs: Vec::new(), ..*self }
    }
}

/// The most that any stage prepares at once, in segments of one row.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    segments: usize,
    /// With each band padded to whole squares.
    padded: usize,
}

impl Demand {
    /// Allows for `rows` in `lists`, each of which is divided into bands of its own.
    pub fn allow(&mut self, rows: usize, lists: usize, width: usize) {
        let segments = |rows| size([rows, width.div_ceil(SEGMENT)]);
        self.segments = self.segments.max(segments(rows));
        self.padded = self.padded.max(segments(size([lists, Square::SIDE]).saturating_add(rows)));
    }
}

/// Room for the input of any stage of a plan.
pub struct Activations {
    floats: Buffer,
    runs: Buffer,
    squares: Buffer,
}

/// What a row's segments need to know of the whole row.
#[derive(Clone, Copy, Default)]
struct Measures {
    /// The inverse of its root mean square.
    factor: f32,
    /// Runs with a larger scale are refined.
    outlier_scale: f32,
}

/// One segment of one band, to be filled.
struct Piece<'a, 'b> {
    rows: &'b [&'b [f32]],
    measures: &'b [Measures],
    start: usize,
    floats: &'b mut [f32],
    room: &'a mut [Run],
    runs: &'b mut [&'a [Run]],
    squares: &'b mut [Square],
}

impl Activations {
    pub fn new<S: Simd>(simd: S, demand: Demand) -> Result<Self> {
        let squares = if simd.tiles().is_some() { demand.padded.div_ceil(Square::SIDE) } else { 0 };
        Ok(Self {
            floats: Buffer::dense(size([demand.segments, SEGMENT, size_of::<f32>()]))?,
            runs: Buffer::new(size([demand.segments, 2 * COLUMNS, size_of::<Run>()]))?,
            squares: Buffer::dense(size([squares, COLUMNS, size_of::<Square>()]))?,
        })
    }

    /// Makes a band of each source. Their widths may differ only if there is no norm.
    pub fn prepare<S: Simd>(
        &mut self,
        cores: Cores<S>,
        sources: &[Source],
        norm: Option<&Norm>,
        forms: Forms,
    ) -> Vec<Band<'_>> {
        let has_runs = |source: &Source| forms.rounded && !source.tiled && source.rows[0].len().is_multiple_of(RUN);
        let has_outliers = |source: &Source| has_runs(source) && !forms.fine;
        let sizes = |source: &Source| {
            let (rows, segments) = (source.rows.len(), source.rows[0].len().div_ceil(SEGMENT));
            let floats = if forms.floats { rows * SEGMENT } else { 0 };
            let squares = if forms.rounded && source.tiled { rows.div_ceil(Square::SIDE) * COLUMNS } else { 0 };
            (segments, floats, squares)
        };
        let rows: Vec<_> =
            sources.iter().flat_map(|source| source.rows.iter().map(|&row| (row, has_outliers(source)))).collect();
        let mut measures = vec![Measures::default(); rows.len()];
        if norm.is_some() || sources.iter().any(has_outliers) {
            cores.each(
                &mut measures,
                rows[0].0.len(),
                #[inline(always)]
                |index, measures| *measures = measure(cores.simd, rows[index].0, norm, rows[index].1),
            );
        }

        let band = |source: &Source| {
            let runs = vec![&[][..]; if has_runs(source) { source.rows[0].len() / RUN } else { 0 }];
            Band { rows: source.rows.len(), tiled: source.tiled, floats: &[], first_segment: 0, runs, squares: &[] }
        };
        let mut bands: Vec<_> = sources.iter().map(band).collect();
        let (mut floats, mut squares) = (self.floats.floats(), bytemuck::cast_slice_mut(&mut self.squares));
        let (mut room, mut unused_measures) = (bytemuck::cast_slice_mut(&mut self.runs), &measures[..]);
        let mut pieces = Vec::new();
        for (source, band) in sources.iter().zip(&mut bands) {
            let ((segments, float_count, square_count), mut all_runs) = (sizes(source), &mut band.runs[..]);
            let (rows, measures) = (source.rows, unused_measures.split_off(..band.rows).unwrap_or_default());
            for start in (0..segments).map(|segment| segment * SEGMENT) {
                let columns = all_runs.len().min(COLUMNS);
                let (runs, room) = (take(&mut all_runs, columns), take(&mut room, 2 * columns * rows.len()));
                let (floats, squares) = (take(&mut floats, float_count), take(&mut squares, square_count));
                pieces.push(Piece { rows, measures, start, floats, room, runs, squares });
            }
        }
        cores.each(
            &mut pieces,
            SEGMENT * rows.len() / sources.len(),
            #[inline(always)]
            |_, piece| piece.fill(cores.simd, norm),
        );

        let (mut floats, mut squares) = (bytemuck::cast_slice(&self.floats), bytemuck::cast_slice(&self.squares));
        for (source, band) in sources.iter().zip(&mut bands) {
            let (segments, float_count, square_count) = sizes(source);
            (band.floats, floats) = floats.split_at(segments * float_count);
            (band.squares, squares) = squares.split_at(segments * square_count);
        }
        bands
    }
}

fn take<'a, T>(rest: &mut &'a mut [T], count: usize) -> &'a mut [T] {
    rest.split_off_mut(..count).expect("the plan made room for every stage")
}

#[inline(always)]
fn measure<S: Simd>(simd: S, row: &[f32], norm: Option<&Norm>, has_outliers: bool) -> Measures {
    let factor = if let Some(norm) = norm { math::inverse_rms(simd, row, norm.epsilon) } else { 1.0 };
    let outlier_scale = match has_outliers {
        true => outlier_scale(
            simd,
            row.len() / RUN,
            #[inline(always)]
            |run| normed(simd, row, run * RUN, norm, factor),
        ),
        false => 0.0,
    };
    Measures { factor, outlier_scale }
}

/// A run's worth of a row.
#[inline(always)]
fn normed<S: Simd>(simd: S, row: &[f32], start: usize, norm: Option<&Norm>, factor: f32) -> [f32; RUN] {
    let mut values = [0.0; RUN];
    copy_normed(simd, row, start, norm, factor, &mut values);
    values
}

#[inline(always)]
fn copy_normed<S: Simd>(simd: S, row: &[f32], start: usize, norm: Option<&Norm>, factor: f32, values: &mut [f32]) {
    let len = values.len();
    values.copy_from_slice(&row[start..][..len]);
    if let Some(norm) = norm {
        math::apply_gains(simd, values, &norm.gains[start..][..len], factor);
    }
}

impl Piece<'_, '_> {
    #[inline(always)]
    fn fill<S: Simd>(&mut self, simd: S, norm: Option<&Norm>) {
        let Self { rows, measures, start, .. } = *self;
        let width = SEGMENT.min(rows[0].len() - start);
        for ((floats, row), measures) in self.floats.chunks_exact_mut(SEGMENT).zip(rows).zip(measures) {
            copy_normed(simd, row, start, norm, measures.factor, &mut floats[..width]);
        }

        let mut room = mem::take(&mut self.room);
        for (column, runs) in self.runs.iter_mut().enumerate() {
            let mut count = 0;
            for (index, (row, measures)) in rows.iter().zip(measures).enumerate() {
                let mut values = normed(simd, row, start + column * RUN, norm, measures.factor);
                let run = Run::round(simd, &mut values, index);
                room[count] = run;
                count += 1;
                if run.scale > measures.outlier_scale {
                    room[count] = Run::round(simd, &mut values, index);
                    count += 1;
                }
            }
            *runs = take(&mut room, count);
        }

        if let Some(tiles) = simd.tiles().filter(|_| !self.squares.is_empty()) {
            tiles.enable(
                #[inline(always)]
                || {
                    for (index, (row, measures)) in rows.iter().zip(measures).enumerate() {
                        let squares = &mut self.squares[index / Square::SIDE * COLUMNS..][..width / RUN];
                        for (column, square) in squares.iter_mut().enumerate() {
                            let values = normed(simd, row, start + column * RUN, norm, measures.factor);
                            square.0[index % Square::SIDE] = tiles.narrow(&values);
                        }
                    }
                },
            );
        }
    }
}
