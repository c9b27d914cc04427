//! A guest's part of a step. Few rows go to the guest; for many, its matrices come here.

use std::sync::Arc;

use castiron_graph::{GuestPlan, Limits, Result, Value, fusion::GuestStage};

use super::{HostWork, Task};
use crate::{
    Driver, Event, Handle, HostMemory, Launch, Program, SPAN_COLUMNS,
    launches::Launches,
    program::{BufferId, Loan, Lowering},
    streaming::Streamer,
};

/// What a plan keeps for its guests.
pub(crate) struct Guests {
    // First, since it reads their memory.
    streamer: Option<Streamer>,
    plans: Vec<GuestPlan>,
    /// A guest's inputs on their way out, and then its outputs on their way back.
    mailbox: Handle<HostMemory>,
    posted: Handle<Event>,
}

impl Guests {
    pub(crate) fn new(
        driver: &dyn Driver,
        program: &Program,
        limits: &Limits,
        plans: Vec<GuestPlan>,
        streamer: Option<Streamer>,
    ) -> Result<Self> {
        let bytes = program.tasks.iter().map(|(_, task)| task.mailbox_bytes(limits)).fold(1, usize::max);
        Ok(Self { streamer, plans, mailbox: driver.allocate_host(bytes)?, posted: driver.event()? })
    }
}

/// The guest runs its nodes, in a step of fewer than `too_many_rows`.
struct Visit {
    guest: usize,
    too_many_rows: usize,
    inputs: Vec<BufferId>,
    outputs: Vec<BufferId>,
    /// The size of a row of all inputs, or of all outputs if that is more.
    row_bytes: usize,
}

/// One of the tasks that run a guest's nodes here.
struct Streamed {
    fewest_rows: usize,
    task: Box<dyn Task>,
}

/// Before those tasks, or after them.
struct Turn {
    guest: usize,
    fewest_rows: usize,
    act: fn(&mut Streamer, &Launches, usize) -> Result<()>,
}

impl Lowering<'_> {
    pub(crate) fn guest(&mut self, stage: &GuestStage) -> Result<()> {
        let (index, guest) = (stage.guest, &self.graph.guests()[stage.guest]);
        if let Some(fewest_rows) = guest.streamed_from {
            let (rows, turn) = (guest.rows(self.graph), |act| Box::new(Turn { guest: index, fewest_rows, act }));
            self.tasks.push((rows, turn(Streamer::borrow)));
            let nodes = guest.outputs.iter().flat_map(|(_, graph)| graph.nodes());
            let weights = nodes.flat_map(|node| node.op.weights()).map(|weight| Arc::as_ptr(weight).addr()).collect();
            self.loan = Some(Loan { guest: index, fewest_rows, weights, matrices: Vec::new(), bytes: 0 });
            let first = self.tasks.len();
            stage.stages.iter().try_for_each(|stage| self.stage(stage))?;
            for (rows, task) in self.tasks.split_off(first) {
                self.tasks.push((rows, Box::new(Streamed { fewest_rows, task })));
            }
            self.cargo.loans.extend(self.loan.take());
            self.tasks.push((rows, turn(Streamer::give_back)));
        } else {
            stage.outputs.iter().for_each(|&output| _ = self.write(output, false));
        }
        let width = |values: &[Value]| -> usize {
            values.iter().map(|&value| self.graph.node(value).width.next_multiple_of(SPAN_COLUMNS)).sum()
        };
        let visit = Visit {
            guest: index,
            too_many_rows: guest.streamed_from.unwrap_or(usize::MAX),
            row_bytes: width(&stage.inputs).max(width(&stage.outputs)) * size_of::<f32>(),
            inputs: stage.inputs.iter().map(|&input| self.read(input)).collect(),
            outputs: stage.outputs.iter().map(|&output| self.read(output)).collect(),
        };
        self.push(visit.outputs[0], visit);
        Ok(())
    }
}

impl Task for Visit {
    fn host_work(&self) -> Option<&dyn HostWork> {
        Some(self)
    }

    fn mailbox_bytes(&self, limits: &Limits) -> usize {
        limits.rows.min(self.too_many_rows) * self.row_bytes
    }
}

impl HostWork for Visit {
    fn run(&self, step: &Launches) -> Result<()> {
        let Some((whole, guests)) = step.guests.filter(|_| step.rows(self.outputs[0]) < self.too_many_rows) else {
            return Ok(());
        };
        let Guests { plans, mailbox, posted, .. } = &mut *guests.borrow_mut();
        // Each buffer with its place in the mailbox, its length and its stride, counted in floats.
        let places = |buffers: &[BufferId]| {
            let mut end = 0;
            Vec::from_iter(buffers.iter().map(|&buffer| {
                let (at, len) = (mailbox.at::<f32>(end * size_of::<f32>()), step.padded_len(buffer));
                end += len;
                (buffer, at, len, step.program.buffers[buffer].stride())
            }))
        };
        let inputs = places(&self.inputs);
        for &(buffer, at, len, _) in &inputs {
            step.queue_copy(at.offset(0), step.values(buffer).offset(0), len * size_of::<f32>())?;
        }
        step.driver.mark(step.stream, posted)?;
        step.driver.wait(posted)?;
        let results = plans[self.guest].run(whole, |input, row| {
            let (_, at, _, stride) = inputs[input];
            // SAFETY: the device has written these rows, and has no more work.
            unsafe { std::slice::from_raw_parts(at.on_host().add(row * stride), stride) }
        })?;
        for ((buffer, at, len, stride), values) in places(&self.outputs).into_iter().zip(results) {
            // SAFETY: the mailbox has room for all outputs, and the inputs are done with.
            let rows = unsafe { std::slice::from_raw_parts_mut(at.on_host(), len) }.chunks_mut(stride);
            let width = step.program.buffers[buffer].width;
            rows.zip(values.chunks(width)).for_each(|(to, row)| to[..width].copy_from_slice(row));
            step.queue_copy(step.values(buffer).offset(0), at.offset(0), len * size_of::<f32>())?;
        }
        Ok(())
    }
}

impl Task for Streamed {
    fn launches(&self, step: &Launches, index: usize) -> Vec<Launch> {
        if step.size.rows < self.fewest_rows { Vec::new() } else { self.task.launches(step, index) }
    }

    fn scratch_bytes(&self, limits: &Limits, multiprocessors: usize) -> usize {
        self.task.scratch_bytes(limits, multiprocessors)
    }

    fn counters(&self, limits: &Limits) -> usize {
        self.task.counters(limits)
    }
}

impl Task for Turn {
    fn host_work(&self) -> Option<&dyn HostWork> {
        Some(self)
    }
}

impl HostWork for Turn {
    fn run(&self, step: &Launches) -> Result<()> {
        let Some((_, guests)) = step.guests.filter(|_| step.size.rows >= self.fewest_rows) else { return Ok(()) };
        guests.borrow_mut().streamer.as_mut().map_or(Ok(()), |streamer| (self.act)(streamer, step, self.guest))
    }
}
