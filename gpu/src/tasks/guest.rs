//! A guest's part of a step. Few rows go to the guest; for many, its matrices come here.

use std::{collections::HashMap, sync::Arc};

use castiron_graph::{Guest, GuestPlan, Limits, Op, Part, Result, Value, Weight, fusion::GuestStage};

use super::{HostWork, Task};
use crate::{
    Driver, Event, Handle, HostMemory, Launch, Program, SPAN_COLUMNS,
    launches::Launches,
    program::{BufferId, Loan, Lowering},
    step_info::CHUNK_BYTES,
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

/// What the host does for those tasks.
struct Turn {
    guest: usize,
    fewest_rows: usize,
    act: Act,
}

enum Act {
    Borrow,
    /// Only those of so many experts that have rows. Even a long prompt leaves some out.
    BorrowPicked(usize),
    GiveBack,
}

/// See [`Loan::weights`].
fn weights_of(guest: &Guest) -> HashMap<usize, Option<usize>> {
    let (mut weights, address) = (HashMap::new(), |weight: &Arc<Weight>| Arc::as_ptr(weight).addr());
    for node in guest.outputs.iter().flat_map(|(_, graph)| graph.nodes()) {
        weights.extend(node.op.weights().into_iter().map(|weight| (address(weight), None)));
        if let Op::Experts(_, experts) = &node.op {
            for (index, expert) in experts.routed.iter().enumerate() {
                weights.extend(expert.matrices.iter().map(|weight| (address(weight), Some(index))));
            }
        }
    }
    weights
}

impl Lowering<'_> {
    /// Does nothing unless the experts are a guest's.
    pub(crate) fn borrow_picked_experts(&mut self, rows_of: BufferId, experts: usize) {
        if let Some(Loan { guest, fewest_rows, .. }) = self.loan {
            self.push(rows_of, Turn { guest, fewest_rows, act: Act::BorrowPicked(experts) });
        }
    }

    pub(crate) fn guest(&mut self, stage: &GuestStage) -> Result<()> {
        let (index, guest) = (stage.guest, &self.graph.guests()[stage.guest]);
        if let Some(fewest_rows) = guest.streamed_from {
            let (rows, turn) = (guest.rows(self.graph), |act| Box::new(Turn { guest: index, fewest_rows, act }));
            if guest.part != Part::Experts {
                self.tasks.push((rows, turn(Act::Borrow)));
            }
            let weights = weights_of(guest);
            self.loan = Some(Loan { guest: index, fewest_rows, weights, matrices: Vec::new(), bytes: 0 });
            let first = self.tasks.len();
            stage.stages.iter().try_for_each(|stage| self.stage(stage))?;
            for (rows, task) in self.tasks.split_off(first) {
                self.tasks.push((rows, Box::new(Streamed { fewest_rows, task })));
            }
            self.cargo.loans.extend(self.loan.take());
            self.tasks.push((rows, turn(Act::GiveBack)));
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

    fn host_work(&self) -> Option<&dyn HostWork> {
        self.task.host_work()
    }

    fn mailbox_bytes(&self, limits: &Limits) -> usize {
        self.task.mailbox_bytes(limits)
    }

    fn scratch_bytes(&self, limits: &Limits, multiprocessors: usize) -> usize {
        self.task.scratch_bytes(limits, multiprocessors)
    }

    fn counters(&self, limits: &Limits) -> usize {
        self.task.counters(limits)
    }
}

impl Turn {
    /// The size of the counts of the experts' rows.
    fn count_bytes(&self) -> usize {
        let Act::BorrowPicked(experts) = self.act else { return 0 };
        (experts * size_of::<u32>()).next_multiple_of(CHUNK_BYTES)
    }
}

impl Task for Turn {
    fn host_work(&self) -> Option<&dyn HostWork> {
        Some(self)
    }

    fn mailbox_bytes(&self, _: &Limits) -> usize {
        self.count_bytes()
    }
}

impl HostWork for Turn {
    fn run(&self, step: &Launches) -> Result<()> {
        let Some((_, guests)) = step.guests.filter(|_| step.size.rows >= self.fewest_rows) else { return Ok(()) };
        let Guests { streamer: Some(streamer), mailbox, posted, .. } = &mut *guests.borrow_mut() else { return Ok(()) };
        match self.act {
            Act::Borrow => streamer.borrow(step, self.guest, &[]),
            Act::BorrowPicked(experts) => {
                step.queue_copy(mailbox.at(0), step.context(0).counters.offset(0), self.count_bytes())?;
                step.driver.mark(step.stream, posted)?;
                step.driver.wait(posted)?;
                // SAFETY: the device has written these counts, and has no more work.
                streamer
                    .borrow(step, self.guest, unsafe { std::slice::from_raw_parts(mailbox.at(0).on_host(), experts) })
            }
            Act::GiveBack => streamer.give_back(step, self.guest),
        }
    }
}
