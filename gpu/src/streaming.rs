//! Lends the device a guest's matrices for a long step.
//!
//! They cross the bus straight from the guest's own copy, and are repacked into one slot. The next guest's are on their way
//! while this one's are in use, but for experts, which are sent for once it is known that they have rows.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use castiron_graph::{Error, GuestPlan, Interleaved, Result};

use crate::{
    DeviceMemory, Driver, Event, Handle, HostMemory, Loaded, Stream,
    args::Address,
    launches::Launches,
    program::{ALIGNMENT, Cargo, Loan},
    repack::{self, Piece, Repack, Table},
    workspace::Workspace,
};

const BATCH_BYTES: usize = 8 << 20;
/// Small batches take about as long to repack as large ones, so more of them are in flight.
const BYTES_IN_FLIGHT: usize = 3 * BATCH_BYTES;
const BATCHES_IN_FLIGHT: [usize; 2] = [3, 8];

/// Where one batch of rows waits.
struct Stage {
    // First, so that it is waited for before the memory is freed.
    stream: Handle<Stream>,
    /// The rows as the guest keeps them, and then each in one run.
    memory: Handle<DeviceMemory>,
    done: Handle<Event>,
}

/// One run of a guest's memory.
struct Batch {
    from: Address<u8>,
    bytes: usize,
    repacks: Vec<Repack>,
    /// The routed expert that it belongs to.
    expert: Option<usize>,
}

struct Convoy {
    guest: usize,
    batches: Vec<Batch>,
    /// What they take of the slot.
    tiled_bytes: usize,
}

pub(crate) struct Streamer {
    stages: Vec<Stage>,
    /// In the order that a step uses them.
    convoys: Vec<Convoy>,
    /// The guest all of whose matrices are in the slot, or on their way.
    holds: Option<usize>,
    slot_free: Handle<Event>,
    functions: Vec<Loaded>,
    table: Handle<DeviceMemory>,
    _places: Vec<Handle<DeviceMemory>>,
    _pinned: Vec<Handle<HostMemory>>,
}

/// A piece, and the bytes of the host's memory that hold it.
struct Located<'a> {
    piece: Piece<'a>,
    expert: Option<usize>,
    allocation: usize,
    start: usize,
    end: usize,
}

/// Groups pieces that lie together, and that belong to one expert if to any.
fn batches(mut pieces: Vec<Located>) -> Vec<Vec<Located>> {
    pieces.sort_by_key(|piece| piece.start);
    let mut batches = Vec::<Vec<Located>>::new();
    for piece in pieces {
        let is_alike = |first: &Located| (first.expert, first.allocation) == (piece.expert, piece.allocation);
        match batches.last_mut().filter(|batch| is_alike(&batch[0]) && piece.end - batch[0].start <= BATCH_BYTES) {
            Some(batch) => batch.push(piece),
            None => batches.push(vec![piece]),
        }
    }
    batches
}

/// For each byte of a row, where it lies in a set's first row, and in the top two bits the logarithm of its unit's size.
fn places(stored: &Interleaved) -> Vec<u32> {
    let mut places = Vec::new();
    for &size in &stored.units {
        let start = (places.len() * stored.lanes) as u32;
        places.extend((0..u32::from(size)).map(|byte| (start + byte) | size.ilog2() << 30));
    }
    places
}

impl Streamer {
    /// The guests must outlive it.
    pub(crate) fn new(
        driver: &(dyn Driver + 'static),
        functions: Vec<Loaded>,
        cargo: &Cargo,
        workspace: &Workspace,
        guests: &[GuestPlan],
    ) -> Result<Self> {
        let (mut layouts, mut pinned, mut located) = (HashMap::new(), HashMap::new(), Vec::new());
        for Loan { guest, matrices, weights, .. } in &cargo.loans {
            let mut pieces = Vec::new();
            for mut piece in matrices.iter().flat_map(|shipment| repack::pieces(shipment, workspace, BATCH_BYTES)) {
                let (weight, rows) = (piece.weight, piece.rows.clone());
                let absent = || Error::Unsupported(format!("{}: its device cannot lend it", weight.name()));
                let stored = guests[*guest].stored(weight).ok_or_else(absent)?;
                let allocation = Address::of_host(stored.memory.as_ptr()).raw() as usize;
                // Memory that cannot be pinned still crosses the bus, at less speed.
                pinned.entry(allocation).or_insert_with(|| {
                    // SAFETY: the guest owns the memory.
                    let pin = unsafe { driver.pin(Address::new(allocation as u64), stored.memory.len()) };
                    pin.inspect_err(|error| tracing::warn!(%error, "prompts will be slower")).ok()
                });
                let places = match layouts.entry((weight.weight_type(), weight.inputs())) {
                    Entry::Vacant(entry) => entry.insert(driver.holding(&places(&stored))?),
                    Entry::Occupied(entry) => entry.into_mut(),
                };
                (piece.args.places, piece.args.lanes) = (places.at(0), stored.lanes as i32);
                let at = |row: usize| allocation + stored.start + row * weight.row_bytes();
                let (start, end) = (at(rows.start), at(rows.end.next_multiple_of(stored.lanes)));
                let expert = weights[&Arc::as_ptr(weight).addr()];
                pieces.push(Located { piece, expert, allocation, start, end });
            }
            located.push(batches(pieces));
        }

        let span = |batch: &[Located]| batch[batch.len() - 1].end - batch[0].start;
        let capacity = located.iter().flatten().map(|batch| span(batch)).max().unwrap_or(1).next_multiple_of(ALIGNMENT);
        let stage =
            |_| Ok(Stage { stream: driver.stream()?, memory: driver.allocate(2 * capacity)?, done: driver.event()? });
        let [fewest, most] = BATCHES_IN_FLIGHT;
        let stages = (0..(BYTES_IN_FLIGHT / capacity).clamp(fewest, most)).map(stage).collect::<Result<Vec<_>>>()?;
        let (mut table, mut convoys) = (Table::default(), Vec::new());
        for (loan, batches) in cargo.loans.iter().zip(located) {
            let batches = batches.into_iter().zip(stages.iter().cycle()).map(|(mut batch, Stage { memory, .. })| {
                let Located { start, expert, .. } = batch[0];
                for Located { piece, start: own, .. } in &mut batch {
                    (piece.args.sets, piece.args.source) =
                        (memory.at(*own - start), memory.at(capacity + *own - start));
                }
                let repacks = table.add(batch.iter().map(|located| &located.piece).collect());
                Batch { from: Address::new(start as u64), bytes: span(&batch), repacks, expert }
            });
            convoys.push(Convoy { guest: loan.guest, batches: batches.collect(), tiled_bytes: loan.bytes });
        }
        Ok(Self {
            stages,
            convoys,
            holds: None,
            slot_free: driver.event()?,
            functions,
            table: table.send(driver)?,
            _places: layouts.into_values().collect(),
            _pinned: pinned.into_values().flatten().collect(),
        })
    }

    /// Makes the step's stream wait until the guest's matrices are in the slot, but for experts whose count of rows is zero.
    pub(crate) fn borrow(&mut self, step: &Launches, guest: usize, counts: &[u32]) -> Result<()> {
        self.fetch(step, guest, counts)?;
        self.stages.iter().try_for_each(|stage| step.driver.await_event(step.stream, &stage.done))
    }

    /// Frees the slot behind the step's launches so far, and sends for the matrices that a step like it needs next.
    pub(crate) fn give_back(&mut self, step: &Launches, guest: usize) -> Result<()> {
        let next = &self.convoys[(self.turn_of(guest) + 1) % self.convoys.len()];
        if next.batches.iter().any(|batch| batch.expert.is_some()) { Ok(()) } else { self.fetch(step, next.guest, &[]) }
    }

    fn turn_of(&self, guest: usize) -> usize {
        self.convoys.iter().position(|convoy| convoy.guest == guest).expect("only a guest that lends takes a turn")
    }

    fn fetch(&mut self, step: &Launches, guest: usize, counts: &[u32]) -> Result<()> {
        if self.holds == Some(guest) {
            return Ok(());
        }
        let (driver, convoy) = (step.driver, &self.convoys[self.turn_of(guest)]);
        self.holds = None;
        // Matrices that were sent for and not used may still be arriving.
        self.stages.iter().try_for_each(|stage| driver.await_event(step.stream, &stage.done))?;
        driver.fill(step.stream, &step.workspace.slot.memory, convoy.tiled_bytes, 0)?;
        driver.mark(step.stream, &self.slot_free)?;
        let mut has_waited = vec![false; self.stages.len()];
        for (batch, index) in convoy.batches.iter().zip((0..self.stages.len()).cycle()) {
            if batch.expert.is_some_and(|expert| counts[expert] == 0) {
                continue;
            }
            let stage = &self.stages[index];
            // SAFETY: the guest outlives the stage's stream, and the stage has room for any batch.
            unsafe { driver.copy(&stage.stream, stage.memory.at(0), batch.from, batch.bytes) }?;
            if !std::mem::replace(&mut has_waited[index], true) {
                driver.await_event(&stage.stream, &self.slot_free)?;
            }
            for repack in &batch.repacks {
                // SAFETY: the batch was made for this stage, which now holds its rows.
                unsafe { repack.queue(driver, &stage.stream, &self.functions, &self.table) }?;
            }
        }
        self.stages.iter().try_for_each(|stage| driver.mark(&stage.stream, &stage.done))?;
        self.holds = counts.is_empty().then_some(guest);
        Ok(())
    }
}
