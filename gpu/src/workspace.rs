//! All of a plan's device memory, sized before any of it is allocated.

use castiron_graph::{
    Error, Limits, Result, Rows,
    memory::{self, Lifetime},
};

use crate::{
    Context, DeviceMemory, Driver, Handle, Program, SPAN_COLUMNS, Stream,
    args::{Address, Matrix, RowScale},
    choice::{Chooser, rules},
    offsets::Offsets,
    program::{ALIGNMENT, Buffer, Cargo, Placed},
    step_info,
};

/// Launches whose signals are kept apart. No more than two run at once.
const SIGNAL_SETS: usize = 4;
/// Skeletons read the scales of a whole patch of rows, also past the last.
pub(crate) const SPARE_SCALES: usize = 256;
/// Read as f16 or as f32, it is NaN.
const POISON: u8 = 0xff;

/// Device memory and its size.
pub(crate) struct Region {
    pub(crate) memory: Handle<DeviceMemory>,
    bytes: usize,
}

/// Offsets in the region that lasts from step to step.
struct Lasting {
    counters: usize,
    signals: usize,
    chosen: usize,
    step: usize,
    rules: usize,
}

pub(crate) struct Workspace {
    matrices: Region,
    /// Those that one guest at a time lends.
    pub(crate) slot: Region,
    /// The pages, the window pages, then the slots of state.
    pub(crate) cache: Region,
    /// The constants first.
    pub(crate) lasting: Region,
    /// The buffers, then the scratch memory.
    pub(crate) working: Region,
    /// The most that the description of a step takes.
    pub(crate) step_bytes: usize,
    /// The same for the shaping of its outputs.
    pub(crate) rules_bytes: usize,
    pub(crate) multiprocessors: usize,
    offsets: Lasting,
    /// The offset and size of each buffer, and last of the scratch memory.
    buffers: Vec<(usize, usize)>,
}

/// The sizes of a workspace's regions, and the places within them.
pub(crate) struct Layout {
    matrix_bytes: usize,
    slot_bytes: usize,
    cache_bytes: usize,
    lasting_bytes: usize,
    working_bytes: usize,
    step_bytes: usize,
    rules_bytes: usize,
    offsets: Lasting,
    buffers: Vec<(usize, usize)>,
}

impl Layout {
    pub(crate) fn of(program: &Program, cargo: &Cargo, limits: &Limits, multiprocessors: usize) -> Self {
        let (buffers, working_bytes) = place_buffers(program, limits, scratch_bytes(program, limits, multiprocessors));
        let counters = program.tasks.iter().map(|(_, task)| task.counters(limits));
        let counters = counters.fold(limits.outputs.max(multiprocessors * Context::COUNTERS), usize::max);
        let step_bytes = step_info::most_bytes(program, limits, multiprocessors);
        let rules_bytes = rules::most_bytes(limits, program.signature.result_width);
        let mut lasting = Offsets::after(cargo.constants.bytes.len());
        let offsets = Lasting {
            counters: lasting.place(counters * size_of::<u32>()),
            signals: lasting.place(SIGNAL_SETS * multiprocessors * size_of::<u32>()),
            chosen: lasting.place(limits.outputs * size_of::<u32>()),
            step: lasting.place(step_bytes),
            rules: lasting.place(rules_bytes),
        };
        Self {
            matrix_bytes: cargo.matrix_bytes,
            slot_bytes: cargo.loans.iter().map(|loan| loan.bytes).max().unwrap_or(0),
            cache_bytes: program.footprint.total(limits) as usize,
            lasting_bytes: lasting.end(),
            working_bytes,
            step_bytes,
            rules_bytes,
            offsets,
            buffers,
        }
    }

    /// The size of all regions.
    pub(crate) fn bytes(&self) -> u64 {
        let regions = [self.matrix_bytes, self.slot_bytes, self.cache_bytes, self.lasting_bytes, self.working_bytes];
        regions.into_iter().fold(0, usize::saturating_add) as u64
    }
}

impl Workspace {
    pub(crate) fn new(driver: &dyn Driver, stream: &Handle<Stream>, layout: Layout) -> Result<Self> {
        let (needed, free) = (layout.bytes(), driver.memory()?.free);
        if needed > free {
            return Err(Error::OutOfMemory { needed, free });
        }
        let zeros = |bytes: usize| {
            let region = Region { memory: driver.allocate(bytes.max(1))?, bytes };
            driver.fill(stream, &region.memory, bytes, 0).map(|()| region)
        };
        Ok(Self {
            matrices: zeros(layout.matrix_bytes)?,
            slot: zeros(layout.slot_bytes)?,
            cache: zeros(layout.cache_bytes)?,
            lasting: zeros(layout.lasting_bytes)?,
            working: zeros(layout.working_bytes)?,
            step_bytes: layout.step_bytes,
            rules_bytes: layout.rules_bytes,
            multiprocessors: driver.multiprocessors(),
            offsets: layout.offsets,
            buffers: layout.buffers,
        })
    }

    pub(crate) fn matrix(&self, placed: &Placed) -> Matrix {
        let region = if placed.is_lent { &self.slot } else { &self.matrices };
        placed.tiling.at(region.memory.at(placed.offset))
    }

    pub(crate) fn buffer<T>(&self, index: usize) -> Address<T> {
        self.working.memory.at(self.buffers[index].0)
    }

    /// The tokens that the last step chose.
    pub(crate) fn chosen(&self) -> Address<u32> {
        self.lasting.memory.at(self.offsets.chosen)
    }

    /// The description of the step that is running.
    pub(crate) fn step(&self) -> Address<u8> {
        self.lasting.memory.at(self.offsets.step)
    }

    /// The shaping of its outputs.
    pub(crate) fn rules(&self) -> Address<u8> {
        self.lasting.memory.at(self.offsets.rules)
    }

    /// For the launch with this index in its step.
    pub(crate) fn context(&self, launch: usize) -> Context {
        let signals = |launch: usize| {
            self.lasting
                .memory
                .at(self.offsets.signals + launch % SIGNAL_SETS * self.multiprocessors * size_of::<u32>())
        };
        Context {
            multiprocessors: self.multiprocessors,
            scratch: self.buffer(self.buffers.len() - 1),
            counters: self.lasting.memory.at(self.offsets.counters),
            signals: signals(launch + 1),
            previous_signals: signals(launch),
        }
    }

    /// Fills the working memory with NaN.
    pub(crate) fn poison(&self, driver: &dyn Driver, stream: &Handle<Stream>) -> Result<()> {
        driver.fill(stream, &self.working.memory, self.working.bytes, POISON)
    }

    /// Fails if a step of a guarded plan wrote behind a buffer.
    pub(crate) fn check_guards(&self, driver: &dyn Driver, stream: &Handle<Stream>) -> Result<()> {
        for (index, (offset, bytes)) in self.buffers.iter().enumerate() {
            let mut guard = [0; ALIGNMENT];
            let to = Address::of_host(guard.as_mut_ptr());
            // SAFETY: a guarded plan has this many bytes behind each buffer, and the copy ends before it returns.
            unsafe { driver.copy(stream, to, self.working.memory.at(offset + bytes), guard.len()) }?;
            if guard != [POISON; ALIGNMENT] {
                return Err(Error::Device(format!("a kernel wrote past the end of buffer {index}")));
            }
        }
        Ok(())
    }
}

impl Buffer {
    /// The distance between rows, in elements.
    pub(crate) fn stride(&self) -> usize {
        self.width.next_multiple_of(SPAN_COLUMNS)
    }

    /// The size of an operand's elements, behind which its scales lie.
    pub(crate) fn operand_bytes(&self, rows: usize) -> usize {
        rows * self.stride() * size_of::<u16>()
    }

    fn bytes(&self, limits: &Limits) -> usize {
        let rows = if self.rows == Rows::All { limits.rows } else { limits.outputs.min(limits.rows) };
        if self.is_operand {
            self.operand_bytes(rows) + (rows + SPARE_SCALES) * size_of::<RowScale>()
        } else {
            rows * self.stride() * size_of::<f32>()
        }
    }
}

fn scratch_bytes(program: &Program, limits: &Limits, multiprocessors: usize) -> usize {
    let of_tasks = program.tasks.iter().map(|(_, task)| task.scratch_bytes(limits, multiprocessors));
    of_tasks.fold(Chooser::scratch_bytes(limits, program.signature.result_width), usize::max)
}

fn place_buffers(program: &Program, limits: &Limits, scratch_bytes: usize) -> (Vec<(usize, usize)>, usize) {
    let always = |bytes| Lifetime { bytes, first: 0, last: program.tasks.len() };
    let lifetime =
        |buffer: &Buffer| Lifetime { bytes: buffer.bytes(limits), first: buffer.first_task, last: buffer.last_task };
    let mut lifetimes: Vec<_> = program.buffers.iter().map(lifetime).chain([always(scratch_bytes)]).collect();
    let sizes: Vec<_> = lifetimes.iter().map(|lifetime| lifetime.bytes).collect();
    if limits.guarded {
        lifetimes = sizes.iter().map(|bytes| always(bytes + ALIGNMENT)).collect();
    }
    let arena = memory::plan(&lifetimes, ALIGNMENT);
    (arena.offsets.into_iter().zip(sizes).collect(), arena.bytes)
}
