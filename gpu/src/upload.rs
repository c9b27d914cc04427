//! Moves weights to the device. Threads copy from the file into pinned memory while the device repacks what came before.

use castiron_graph::{Progress, Result, Weight};
use rayon::prelude::*;

use crate::{
    DeviceMemory, Driver, Event, Handle, HostMemory, KernelCache, SPAN_COLUMNS, Stream,
    args::{Address, RepackArgs},
    program::Cargo,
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

/// Rows in a batch: whole spans of them, since a gate's rows are reordered within a span.
fn batch_rows(weight: &Weight) -> usize {
    ((BATCH_BYTES / weight.row_bytes() / SPAN_COLUMNS).max(1) * SPAN_COLUMNS).min(weight.outputs())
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
    let weights = || cargo.matrices.iter().flat_map(|shipment| &shipment.weights).map(|(weight, _)| weight);
    let capacity = weights().map(|weight| batch_rows(weight) * weight.row_bytes()).max().unwrap_or(1);
    let total = weights().map(|weight| weight.bytes().len() as u64).sum();
    let stage = |_| {
        let (host, device) = (driver.allocate_host(capacity)?, driver.allocate(capacity)?);
        Ok(Stage { stream: driver.stream()?, host, device, free: driver.event()? })
    };
    let stages = (0..BATCHES_IN_FLIGHT).map(stage).collect::<Result<Vec<_>>>()?;

    let constants = &cargo.constants.bytes;
    let from = Address::of_host(constants.as_ptr());
    // SAFETY: the lasting region starts with room for the constants, which are read before this returns.
    unsafe { driver.copy(&stages[0].stream, workspace.lasting.memory.at(0), from, constants.len()) }?;

    let (mut batches, mut done) = (0, 0);
    for shipment in &cargo.matrices {
        let matrix = shipment.placed.tiling.at(workspace.matrices.memory.at(shipment.placed.offset));
        let gated = shipment.weights.len() == 2;
        for (half, (weight, kernel)) in shipment.weights.iter().enumerate() {
            for first in (0..weight.outputs()).step_by(batch_rows(weight)) {
                let (stage, rows) = (&stages[batches % stages.len()], batch_rows(weight).min(weight.outputs() - first));
                let bytes = weight.rows(first..first + rows);
                driver.wait(&stage.free)?;
                let pinned = stage.host.at(0).on_host();
                // SAFETY: the stage has room for any batch, and the device has finished with its last.
                let pinned: &mut [std::mem::MaybeUninit<u8>] =
                    unsafe { std::slice::from_raw_parts_mut(pinned, bytes.len()) };
                pinned.par_chunks_mut(BYTES_PER_THREAD).zip(bytes.par_chunks(BYTES_PER_THREAD)).for_each(
                    |(to, from)| {
                        to.write_copy_of_slice(from);
                    },
                );

                let args = RepackArgs {
                    source: stage.device.at(0),
                    matrix,
                    first_strip: (first / if gated { 8 } else { 16 }) as i32,
                    rows: rows as i32,
                    columns: weight.inputs() as i32,
                    gated: gated.into(),
                    half: half as i32,
                    scale: weight.scale(),
                };
                let blocks = if gated { [rows.next_multiple_of(SPAN_COLUMNS) / 8, 1] } else { [rows.div_ceil(16), 2] };
                let launch = kernel.launch(blocks, args);
                // SAFETY: the kernel reads these rows and writes their strips, and a stage outlives its stream's work.
                unsafe {
                    driver.copy(&stage.stream, stage.device.at(0), stage.host.at(0), bytes.len())?;
                    driver.launch(&stage.stream, &functions[launch.kernel.0], &launch, false)?;
                }
                driver.mark(&stage.stream, &stage.free)?;
                (batches, done) = (batches + 1, done + bytes.len() as u64);
                progress(done, total);
            }
        }
    }
    stages.iter().try_for_each(|stage| driver.finish(&stage.stream))
}
