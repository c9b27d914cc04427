//! Gives a program's tasks their addresses and their number of rows, and queues them.

use std::cell::RefCell;

use castiron_graph::{Footprint, Limits, Result, Rows, Step, StepSize};

use crate::{
    AttentionWork, Context, Driver, Handle, Launch, Program, SpanInfo, Stream,
    args::{Activations, Address, CopyArgs, Matrix, StepInfo},
    compile::Loaded,
    program::{BufferId, Placed},
    step_info::CHUNK_BYTES,
    tasks::{Guests, Task},
    workspace::Workspace,
};

/// The launches of one size of step.
pub(crate) struct Launches<'a> {
    pub(crate) driver: &'a (dyn Driver + 'static),
    pub(crate) stream: &'a Handle<Stream>,
    pub(crate) functions: &'a [Loaded],
    pub(crate) program: &'a Program,
    pub(crate) workspace: &'a Workspace,
    pub(crate) limits: &'a Limits,
    pub(crate) size: StepSize,
    /// The spans of more than one row. A step that has none may be recorded, and must not depend on its spans.
    pub(crate) long_spans: &'a [SpanInfo],
    pub(crate) work: &'a [AttentionWork],
    /// The graph's guests, if it has any, with the step that they take part in.
    pub(crate) guests: Option<(&'a Step, &'a RefCell<Guests>)>,
}

/// What a step makes of its output rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Values,
    Choices,
    /// Some span has a shaping.
    ShapedChoices,
}

impl Launches<'_> {
    /// Queues a whole step.
    pub(crate) fn queue_step(&self, ending: Ending) -> Result<()> {
        let (count, may_overlap) = self.queue_tasks(self.program.tasks.iter())?;
        if ending == Ending::Values || self.size.outputs == 0 {
            return Ok(());
        }
        let launches = self.program.choose.launches(self, count, ending == Ending::ShapedChoices);
        launches.into_iter().enumerate().try_for_each(|(index, launch)| self.queue(&launch, may_overlap || index > 0))
    }

    /// Queues the graph's own ops, `repeats` times over.
    pub(crate) fn queue_ops(&self, repeats: usize) -> Result<()> {
        let appended_selection = usize::from(self.program.signature.result_rows == Rows::All);
        let tasks = &self.program.tasks[..self.program.tasks.len() - appended_selection];
        let ops = tasks.iter().filter(|(_, task)| task.is_timed());
        self.queue_tasks(std::iter::repeat_n(ops, repeats).flatten()).map(drop)
    }

    /// Queues a copy of whole chunks to or from pinned memory, by a kernel, which starts sooner than a transfer.
    pub(crate) fn queue_copy(&self, to: Address<u8>, from: Address<u8>, bytes: usize) -> Result<()> {
        let (kernel, chunks) = (self.program.copy, bytes / CHUNK_BYTES);
        let args = CopyArgs { to, from, chunks: chunks as u64, only_read: 0 };
        self.queue(&kernel.launch([chunks.div_ceil(kernel.threads()), 1], args), false)
    }

    /// Gives the number of launches, and whether the next may start early. The first waits for the whole of the step's
    /// description, so that later ones may read that early.
    fn queue_tasks<'t>(&self, tasks: impl Iterator<Item = &'t (Rows, Box<dyn Task>)>) -> Result<(usize, bool)> {
        let (mut count, mut may_overlap) = (0, false);
        for (_, task) in tasks.filter(|(rows, _)| self.size.of(*rows) > 0) {
            for launch in task.launches(self, count) {
                self.queue(&launch, may_overlap)?;
                (count, may_overlap) = (count + 1, true);
            }
            if let Some(work) = task.host_work() {
                work.run(self)?;
                may_overlap = false;
            }
        }
        Ok((count, may_overlap))
    }

    fn queue(&self, launch: &Launch, may_overlap: bool) -> Result<()> {
        let is_early = may_overlap && launch.may_overlap;
        // SAFETY: launches come from this plan's program and workspace, for a step that was checked against its limits.
        unsafe { self.driver.launch(self.stream, &self.functions[launch.kernel.0], launch, is_early) }
    }

    /// The number of elements in a buffer's rows, with their padding.
    pub(crate) fn padded_len(&self, buffer: BufferId) -> usize {
        self.rows(buffer) * self.program.buffers[buffer].stride()
    }

    pub(crate) fn rows(&self, buffer: BufferId) -> usize {
        self.size.of(self.program.buffers[buffer].rows)
    }

    pub(crate) fn resolve(&self, buffer: BufferId) -> BufferId {
        self.program.buffers[buffer].selected_from.filter(|_| self.size.outputs == self.size.rows).unwrap_or(buffer)
    }

    pub(crate) fn values(&self, buffer: BufferId) -> Address<f32> {
        self.workspace.buffer(self.resolve(buffer))
    }

    pub(crate) fn activations(&self, id: BufferId) -> Activations {
        let (buffer, rows) = (&self.program.buffers[id], self.rows(id));
        let empty = Activations { rows: rows as i32, width: buffer.width as i32, ..Activations::default() };
        if buffer.is_operand {
            let operand = self.workspace.buffer(id);
            Activations { operand, scales: operand.offset(buffer.operand_bytes(rows)), ..empty }
        } else {
            Activations { values: self.values(id), ..empty }
        }
    }

    pub(crate) fn matrix(&self, placed: &Placed) -> Matrix {
        self.workspace.matrix(placed)
    }

    pub(crate) fn constant<T>(&self, offset: usize) -> Address<T> {
        self.workspace.lasting.memory.at(offset)
    }

    /// A task's pages in one pool. `offset` is the bytes of a page that earlier tasks hold there.
    pub(crate) fn pages(&self, offset: u64, windowed: bool) -> Address<u8> {
        let (earlier, limits) = (self.program.footprint, self.limits);
        let before = match windowed {
            false => Footprint { page: offset, ..Footprint::default() },
            true => Footprint { window_page: offset, state: 0, ..earlier },
        };
        self.workspace.cache.memory.at(before.total(limits) as usize)
    }

    /// A task's slots of state, one after another. `offset` is the bytes of a slot that earlier tasks hold.
    pub(crate) fn states(&self, offset: u64) -> Address<f32> {
        self.workspace
            .cache
            .memory
            .at(Footprint { state: offset, ..self.program.footprint }.total(self.limits) as usize)
    }

    /// The step's description for the program's shape of attention with this index. Other tasks take the first.
    pub(crate) fn info(&self, attention: usize) -> Address<StepInfo> {
        self.workspace.step().offset(attention * size_of::<StepInfo>())
    }

    pub(crate) fn context(&self, launch: usize) -> Context {
        self.workspace.context(launch)
    }
}
