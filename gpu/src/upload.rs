//! Moves weights to the device. Threads copy or convert them into pinned memory while the device repacks what came before.

use std::{mem::MaybeUninit, ops::Range};

use castiron_graph::{Progress, Result, Weight};
use rayon::prelude::*;

use crate::{
    DeviceMemory, Driver, Event, Handle, HostMemory, KernelCache, SPAN_COLUMNS, Stream,
    args::{Address, Matrix, RepackArgs},
    kernels::Fixed,
    program::{ALIGNMENT, Cargo, Placed, Shipment},
    workspace::Workspace,
};

const BATCH_BYTES: usize = 16 << 20;
const BATCHES_IN_FLIGHT: usize = 3;
const BYTES_PER_THREAD: usize = 512 << 10;

/// Where one batch of rows waits. Each has its own stream, so that one's transfer overlaps another's repacking.
struct Stage {
    // First, so that it is waited for before the memory is freed.
    stream: Handle<Stream>,
    host: Handle<HostMemory>,
    device: Handle<DeviceMemory>,
    free: Handle<Event>,
}

/// Some rows of a matrix, which one launch repacks.
struct Piece<'a> {
    weight: &'a Weight,
    rows: Range<usize>,
    kernel: Fixed,
    blocks: [usize; 2],
    /// With no source yet.
    args: RepackArgs,
}

impl Piece<'_> {
    fn room(&self) -> usize {
        (self.rows.len() * self.weight.row_bytes()).next_multiple_of(ALIGNMENT)
    }
}

/// Pieces hold whole spans of rows, since a gate's rows are reordered within a span.
fn pieces<'a>(shipment: &'a Shipment, workspace: &Workspace) -> impl Iterator<Item = Piece<'a>> + use<'a> {
    let at = |placed: Placed| placed.tiling.at(workspace.matrices.memory.at(placed.offset));
    let matrix = Matrix { longest_rows: at(shipment.family).longest_rows, ..at(shipment.placed) };
    let gated = shipment.weights.len() == 2;
    shipment.weights.iter().enumerate().flat_map(move |(half, (weight, kernel))| {
        let most = (BATCH_BYTES / weight.row_bytes() / SPAN_COLUMNS).max(1) * SPAN_COLUMNS;
        (0..weight.outputs()).step_by(most).map(move |first| {
            let rows = most.min(weight.outputs() - first);
            let args = RepackArgs {
                source: Address::default(),
                matrix,
                first_strip: (first / if gated { 8 } else { 16 }) as i32,
                rows: rows as i32,
                columns: weight.inputs() as i32,
                gated: gated.into(),
                half: half as i32,
                scale: weight.scale(),
            };
            let blocks = if gated { [rows.next_multiple_of(SPAN_COLUMNS) / 8, 1] } else { [rows.div_ceil(16), 2] };
            Piece { weight, rows: first..first + rows, kernel: *kernel, blocks, args }
        })
    })
}

/// Pieces that travel together, each with its offset.
#[derive(Default)]
struct Batch<'a> {
    pieces: Vec<(usize, Piece<'a>)>,
    bytes: usize,
}

fn batches<'a>(cargo: &'a Cargo, workspace: &Workspace) -> Vec<Batch<'a>> {
    let (mut batches, mut open) = (Vec::new(), Batch::default());
    for piece in cargo.matrices.iter().flat_map(|shipment| pieces(shipment, workspace)) {
        if open.bytes > 0 && open.bytes + piece.room() > BATCH_BYTES {
            batches.push(std::mem::take(&mut open));
        }
        let offset = open.bytes;
        open.bytes += piece.room();
        open.pieces.push((offset, piece));
    }
    batches.extend((open.bytes > 0).then_some(open));
    batches
}

impl Batch<'_> {
    /// Deferred weights are made here, a few rows on each thread.
    fn copy_to(&self, mut pinned: &mut [MaybeUninit<u8>]) -> Result<()> {
        let mut copies = Vec::new();
        for (_, piece) in &self.pieces {
            let to;
            (to, pinned) = pinned.split_at_mut(piece.room());
            let Piece { weight, rows, .. } = piece;
            let most = BYTES_PER_THREAD.div_ceil(weight.row_bytes());
            let parts = rows.clone().step_by(most).map(|first| (*weight, first..rows.end.min(first + most)));
            copies.extend(to.chunks_mut(most * weight.row_bytes()).zip(parts));
        }
        copies.into_par_iter().try_for_each(|(to, (weight, rows))| {
            weight.rows(rows).map(|from| _ = to[..from.len()].write_copy_of_slice(&from))
        })
    }
}

/// Fills the workspace, whose zeroing must be complete, with the cargo.
pub(crate) fn upload(
    driver: &(dyn Driver + 'static),
    cache: &KernelCache,
    cargo: &Cargo,
    workspace: &Workspace,
    progress: Progress,
) -> Result<()> {
    let functions = cache.load(driver, cargo.kernels.kernels())?;
    let batches = batches(cargo, workspace);
    let capacity = batches.iter().map(|batch| batch.bytes).max().unwrap_or(1);
    let total = batches.iter().map(|batch| batch.bytes as u64).sum();
    let stage = |_| {
        let (host, device) = (driver.allocate_host(capacity)?, driver.allocate(capacity)?);
        Ok(Stage { stream: driver.stream()?, host, device, free: driver.event()? })
    };
    let stages = (0..BATCHES_IN_FLIGHT).map(stage).collect::<Result<Vec<_>>>()?;

    let constants = &cargo.constants.bytes;
    let from = Address::of_host(constants.as_ptr());
    // SAFETY: the lasting region starts with room for the constants, which are read before this returns.
    unsafe { driver.copy(&stages[0].stream, workspace.lasting.memory.at(0), from, constants.len()) }?;

    let mut done = 0;
    for (batch, stage) in batches.iter().zip(stages.iter().cycle()) {
        driver.wait(&stage.free)?;
        // SAFETY: the stage has room for any batch, and the device has finished with its last.
        batch.copy_to(unsafe { std::slice::from_raw_parts_mut(stage.host.at(0).on_host(), batch.bytes) })?;
        // SAFETY: a stage outlives its stream's work.
        unsafe { driver.copy(&stage.stream, stage.device.at(0), stage.host.at(0), batch.bytes) }?;
        for (offset, piece) in &batch.pieces {
            let launch =
                piece.kernel.launch(piece.blocks, RepackArgs { source: stage.device.at(*offset), ..piece.args });
            // SAFETY: the kernel reads the piece's rows and writes their strips.
            unsafe { driver.launch(&stage.stream, &functions[launch.kernel.0], &launch, false) }?;
        }
        driver.mark(&stage.stream, &stage.free)?;
        done += batch.bytes as u64;
        progress(done, total);
    }
    stages.iter().try_for_each(|stage| driver.finish(&stage.stream))
}
