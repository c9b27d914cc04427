//! Moves weights to the device. Threads copy or convert them into pinned memory while the device repacks what came before.

use std::mem::MaybeUninit;

use castiron_graph::{Progress, Result};
use rayon::prelude::*;

use crate::{
    DeviceMemory, Driver, Event, Handle, HostMemory, Loaded, Stream,
    args::Address,
    program::{ALIGNMENT, Cargo},
    repack::{self, Piece, Table},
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

fn room(piece: &Piece) -> usize {
    (piece.rows.len() * piece.weight.row_bytes()).next_multiple_of(ALIGNMENT)
}

/// Pieces that travel together, each with its offset.
#[derive(Default)]
struct Batch<'a> {
    pieces: Vec<(usize, Piece<'a>)>,
    bytes: usize,
}

fn batches<'a>(cargo: &'a Cargo, workspace: &Workspace) -> Vec<Batch<'a>> {
    let (mut batches, mut open) = (Vec::new(), Batch::default());
    for piece in cargo.matrices.iter().flat_map(|shipment| repack::pieces(shipment, workspace, BATCH_BYTES)) {
        if open.bytes > 0 && open.bytes + room(&piece) > BATCH_BYTES {
            batches.push(std::mem::take(&mut open));
        }
        let offset = open.bytes;
        open.bytes += room(&piece);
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
            (to, pinned) = pinned.split_at_mut(room(piece));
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
    functions: &[Loaded],
    cargo: &Cargo,
    workspace: &Workspace,
    progress: Progress,
) -> Result<()> {
    let mut batches = batches(cargo, workspace);
    let capacity = batches.iter().map(|batch| batch.bytes).max().unwrap_or(1);
    let total = batches.iter().map(|batch| batch.bytes as u64).sum();
    let stage = |_| {
        let (host, device) = (driver.allocate_host(capacity)?, driver.allocate(capacity)?);
        Ok(Stage { stream: driver.stream()?, host, device, free: driver.event()? })
    };
    // Before the stages, whose launches read it until they are dropped.
    let table_on_device;
    let stages = (0..BATCHES_IN_FLIGHT).map(stage).collect::<Result<Vec<_>>>()?;
    let mut table = Table::default();
    let repacks = Vec::from_iter(batches.iter_mut().zip(stages.iter().cycle()).map(|(batch, stage)| {
        batch.pieces.iter_mut().for_each(|(offset, piece)| piece.args.source = stage.device.at(*offset));
        table.add(batch.pieces.iter().map(|(_, piece)| piece).collect())
    }));
    table_on_device = table.send(driver)?;

    let constants = &cargo.constants.bytes;
    let from = Address::of_host(constants.as_ptr());
    // SAFETY: the lasting region starts with room for the constants, which are read before this returns.
    unsafe { driver.copy(&stages[0].stream, workspace.lasting.memory.at(0), from, constants.len()) }?;

    let mut done = 0;
    for ((batch, repacks), stage) in batches.iter().zip(&repacks).zip(stages.iter().cycle()) {
        driver.wait(&stage.free)?;
        // SAFETY: the stage has room for any batch, and the device has finished with its last.
        batch.copy_to(unsafe { std::slice::from_raw_parts_mut(stage.host.at(0).on_host(), batch.bytes) })?;
        // SAFETY: a stage outlives its stream's work.
        unsafe { driver.copy(&stage.stream, stage.device.at(0), stage.host.at(0), batch.bytes) }?;
        for repack in repacks {
            // SAFETY: the batch was made for this stage, which now holds its rows.
            unsafe { repack.queue(driver, &stage.stream, functions, &table_on_device) }?;
        }
        driver.mark(&stage.stream, &stage.free)?;
        done += batch.bytes as u64;
        progress(done, total);
    }
    stages.iter().try_for_each(|stage| driver.finish(&stage.stream))
}
