//! Cuts matrices into pieces, and makes the launches that turn pieces' rows into tiles.

use std::{ops::Range, sync::Arc};

use castiron_graph::{Result, Weight};

use crate::{
    DeviceMemory, Driver, Handle, Loaded, SPAN_COLUMNS, Stream,
    args::{self, Address, Matrix, RepackArgs},
    kernels::Fixed,
    program::Shipment,
    workspace::Workspace,
};

/// The most pieces in a launch, which is the height of a grid.
const MOST_PIECES: usize = u16::MAX as usize;

/// Some rows of a matrix.
pub(crate) struct Piece<'a> {
    pub(crate) weight: &'a Arc<Weight>,
    pub(crate) rows: Range<usize>,
    /// With no source yet.
    pub(crate) args: args::Piece,
    kernel: Fixed,
    blocks: usize,
}

/// Pieces of about `most_bytes` or less. They hold whole spans of rows, since a gate's rows are reordered within a span.
pub(crate) fn pieces<'a>(
    shipment: &'a Shipment,
    workspace: &Workspace,
    most_bytes: usize,
) -> impl Iterator<Item = Piece<'a>> + use<'a> {
    let longest_rows = workspace.matrix(&shipment.family).longest_rows;
    let (matrix, gated) = (Matrix { longest_rows, ..workspace.matrix(&shipment.placed) }, shipment.weights.len() == 2);
    shipment.weights.iter().enumerate().flat_map(move |(half, (weight, kernel))| {
        let most = (most_bytes / weight.row_bytes() / SPAN_COLUMNS).max(1) * SPAN_COLUMNS;
        (0..weight.outputs()).step_by(most).map(move |first| {
            let rows = most.min(weight.outputs() - first);
            let args = args::Piece {
                matrix,
                first_strip: (first / if gated { 8 } else { 16 }) as i32,
                rows: rows as i32,
                columns: weight.inputs() as i32,
                gated: gated.into(),
                half: half as i32,
                scale: weight.scale(),
                ..args::Piece::default()
            };
            let blocks = rows.next_multiple_of(if gated { SPAN_COLUMNS } else { 16 }) / 8;
            Piece { weight, rows: first..first + rows, args, kernel: *kernel, blocks }
        })
    })
}

/// Pieces that one launch repacks, such as those of many small experts.
pub(crate) struct Repack {
    kernel: Fixed,
    blocks: usize,
    /// Their places in the table.
    pieces: Range<usize>,
}

/// What the kernel is told of each piece.
#[derive(Default)]
pub(crate) struct Table(Vec<args::Piece>);

impl Table {
    /// Takes pieces that have their sources.
    pub(crate) fn add(&mut self, mut pieces: Vec<&Piece>) -> Vec<Repack> {
        let kind = |piece: &&Piece| (piece.kernel.index(), piece.blocks);
        pieces.sort_by_key(kind);
        let repack = |alike: &[&Piece]| {
            let start = self.0.len();
            self.0.extend(alike.iter().map(|piece| piece.args));
            Repack { kernel: alike[0].kernel, blocks: alike[0].blocks, pieces: start..self.0.len() }
        };
        pieces.chunk_by(|a, b| kind(a) == kind(b)).flat_map(|alike| alike.chunks(MOST_PIECES)).map(repack).collect()
    }

    pub(crate) fn send(self, driver: &(dyn Driver + 'static)) -> Result<Handle<DeviceMemory>> {
        driver.holding(&self.0)
    }
}

impl Repack {
    /// # Safety
    /// `table` is the one that made this, `functions` are the cargo's, and the pieces' sources hold their rows.
    pub(crate) unsafe fn queue(
        &self,
        driver: &dyn Driver,
        stream: &Handle<Stream>,
        functions: &[Loaded],
        table: &Handle<DeviceMemory>,
    ) -> Result<()> {
        let pieces: Address<args::Piece> = table.at(self.pieces.start * size_of::<args::Piece>());
        let launch = self.kernel.launch([self.blocks, self.pieces.len()], RepackArgs { pieces });
        // SAFETY: the kernel reads the pieces' rows and writes their strips.
        unsafe { driver.launch(stream, &functions[launch.kernel.0], &launch, false) }
    }
}
