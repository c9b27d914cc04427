//! Gives a program's tasks their addresses and their number of rows.

use castiron_graph::{Footprint, Limits, Result, Rows, StepSize};

use crate::{
    AttentionWork, Context, Launch, Program, SpanInfo,
    args::{Activations, Address, Matrix, StepInfo},
    program::{BufferId, Placed},
    tasks::Task,
    workspace::Workspace,
};

/// The launches of one size of step.
pub(crate) struct Launches<'a> {
    pub(crate) program: &'a Program,
    pub(crate) workspace: &'a Workspace,
    pub(crate) limits: &'a Limits,
    pub(crate) size: StepSize,
    /// The spans of more than one row. A step that has none may be recorded, and must not depend on its spans.
    pub(crate) long_spans: &'a [SpanInfo],
    pub(crate) work: &'a [AttentionWork],
}

/// What a step makes of its output rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Values,
    Choices,
    /// Some span has a shaping.
    ShapedChoices,
}

/// Takes each launch, with its index in the step.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(usize, Launch) -> Result<()>;

impl Launches<'_> {
    /// Those of a whole step.
    pub(crate) fn of_step(&self, ending: Ending, sink: Sink) -> Result<()> {
        let count = self.of_tasks(self.program.tasks.iter(), sink)?;
        if ending == Ending::Values || self.size.outputs == 0 {
            return Ok(());
        }
        let launches = self.program.choose.launches(self, count, ending == Ending::ShapedChoices);
        (count..).zip(launches).try_for_each(|(index, launch)| sink(index, launch))
    }

    /// Those of the graph's own ops, `repeats` times over.
    pub(crate) fn of_ops(&self, repeats: usize, sink: Sink) -> Result<()> {
        let appended_selection = usize::from(self.program.signature.result_rows == Rows::All);
        let tasks = &self.program.tasks[..self.program.tasks.len() - appended_selection];
        let ops = tasks.iter().filter(|(_, task)| task.is_timed());
        self.of_tasks(std::iter::repeat_n(ops, repeats).flatten(), sink).map(drop)
    }

    fn of_tasks<'t>(&self, tasks: impl Iterator<Item = &'t (Rows, Box<dyn Task>)>, sink: Sink) -> Result<usize> {
        let mut count = 0;
        for (_, task) in tasks.filter(|(rows, _)| self.size.of(*rows) > 0) {
            for launch in task.launches(self, count) {
                sink(count, launch)?;
                count += 1;
            }
        }
        Ok(count)
    }

    fn rows(&self, buffer: BufferId) -> usize {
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
        placed.tiling.at(self.workspace.matrices.memory.at(placed.offset))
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
