//! The sizes of a tiled matrix, whose layout `kernels/tile.cuh` describes.

use castiron_graph::{Error, Result, Weight};

use crate::{
    args::{Address, Matrix},
    format::Format,
};

/// Columns in a span, to which rows of activations are padded.
pub const SPAN_COLUMNS: usize = 128;
/// Columns in a tile.
pub const TILE_COLUMNS: usize = 256;
/// The longest row of a matrix. A block holds a whole row of activations in registers while it guards their range.
const MOST_COLUMNS: usize = 1 << 17;

/// The shape and formats of a tiled matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The format of each strip's first 8 rows.
    pub upper: Format,
    /// That of its last 8.
    pub lower: Format,
    /// Strips of 16 rows.
    pub strips: usize,
    /// Weights in a row.
    pub columns: usize,
}

impl Tiling {
    /// A matrix alone, or a gate with its up matrix.
    pub(crate) fn of(weight: &Weight, up: Option<&Weight>) -> Result<Self> {
        let (name, columns, outputs) = (weight.name(), weight.inputs(), weight.outputs());
        if columns > MOST_COLUMNS || outputs > 1 << 30 {
            return Err(Error::Unsupported(format!(
                "{name}: has {outputs} rows of {columns} weights, but a GPU takes at most 2^30 rows of {MOST_COLUMNS}"
            )));
        }
        let format = |weight: &Weight| Format::of(weight.weight_type());
        let strips = if up.is_some() { outputs.next_multiple_of(SPAN_COLUMNS) / 8 } else { outputs.div_ceil(16) };
        Ok(Self { upper: format(weight), lower: format(up.unwrap_or(weight)), strips, columns })
    }

    /// Tiles in a strip.
    pub fn tiles(&self) -> usize {
        self.columns.div_ceil(TILE_COLUMNS)
    }

    /// The size of a whole tile.
    pub fn tile_bytes(&self) -> usize {
        self.bytes_of_runs(8)
    }

    /// The size of a strip.
    pub fn strip_bytes(&self) -> usize {
        (self.tiles() - 1) * self.tile_bytes() + self.last_tile_bytes()
    }

    fn last_tile_bytes(&self) -> usize {
        self.bytes_of_runs(self.columns.div_ceil(32) - (self.tiles() - 1) * 8)
    }

    /// The size of the tiles and the rows' factors.
    pub(crate) fn bytes(&self) -> usize {
        self.strips * (self.strip_bytes() + 16 * size_of::<f32>()) + 2 * size_of::<f32>()
    }

    /// The matrix that lies at `tiles`.
    pub(crate) fn at(&self, tiles: Address<u8>) -> Matrix {
        Matrix {
            tiles,
            factors: tiles.offset(self.strips * self.strip_bytes()),
            longest_rows: tiles.offset(self.bytes() - 2 * size_of::<f32>()),
            strips: self.strips as i32,
            last_tile: self.tiles() as i32 - 1,
            last_tile_bytes: self.last_tile_bytes() as u32,
            tile_bytes: self.tile_bytes() as u32,
        }
    }

    fn bytes_of_runs(&self, runs: usize) -> usize {
        self.upper.half_tile_bytes(runs) + self.lower.half_tile_bytes(runs)
    }
}
