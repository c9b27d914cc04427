//! Runs steps on a device, up to two at a time.

use std::{cell::RefCell, collections::VecDeque, sync::Arc, time::Duration};

use castiron_graph::{
    Choice, Error, Limits, MOST_LIKELIEST, Plan, Readback, Result, Step, StepOutput, StepSize, host::Evaluate,
};

use crate::{
    AttentionWork, Driver, Event, Handle, HostMemory, Program, Recording, Stream,
    args::{self, Address},
    choice::rules,
    compile::Loaded,
    launches::{Ending, Launches},
    program::SOURCE,
    step_info::{CHUNK_BYTES, Description, Writer},
    tasks::Guests,
    workspace::Workspace,
};

const STEPS_IN_FLIGHT: usize = 2;

/// The host's side of one step in flight.
struct Mailbox {
    /// The step's description, then a word for `out_of_range`, then its choices.
    memory: Handle<HostMemory>,
    /// The shaping of its outputs, then their likeliest tokens.
    shaping: Handle<HostMemory>,
    done: Handle<Event>,
}

struct Pending {
    mailbox: usize,
    /// For each choice, how many of the likeliest tokens come with it.
    likeliest_counts: Vec<usize>,
    values: Vec<f32>,
}

pub(crate) struct GpuPlan {
    // First, so that it is waited for before anything else is freed.
    stream: Handle<Stream>,
    // Next, since streams of theirs write to the workspace.
    guests: Option<RefCell<Guests>>,
    driver: Arc<dyn Driver>,
    program: Program,
    functions: Vec<Loaded>,
    workspace: Workspace,
    limits: Limits,
    /// Steps in which each sequence adds one token and chooses the next, by their number of rows.
    recordings: Vec<(usize, Ending, Handle<Recording>)>,
    mailboxes: Vec<Mailbox>,
    description: Description,
    pending: VecDeque<Pending>,
    submitted: usize,
    /// The tokens that the step submitted last chooses.
    promised_choices: usize,
}

/// The row counts that are recorded. A step with fewer is filled up to the next.
fn buckets(most: usize) -> impl Iterator<Item = usize> {
    let next = |&rows: &usize| Some(rows + rows.min(if rows < 128 { 32 } else { rows.next_power_of_two() / 4 }));
    std::iter::successors(Some(1), next).take_while(move |rows| *rows < most).chain([most])
}

impl GpuPlan {
    pub(crate) fn new(
        driver: Arc<dyn Driver>,
        stream: Handle<Stream>,
        program: Program,
        functions: Vec<Loaded>,
        workspace: Workspace,
        guests: Option<Guests>,
        limits: &Limits,
    ) -> Result<Self> {
        let bytes = workspace.step_bytes + CHUNK_BYTES + limits.outputs * size_of::<args::Choice>();
        let likeliest_bytes = limits.shaped_outputs() * MOST_LIKELIEST * size_of::<args::Choice>();
        let mailbox = |_| {
            let shaping = driver.allocate_host(workspace.rules_bytes + likeliest_bytes)?;
            Ok(Mailbox { memory: driver.allocate_host(bytes)?, shaping, done: driver.event()? })
        };
        let mut plan = Self {
            mailboxes: (0..STEPS_IN_FLIGHT).map(mailbox).collect::<Result<_>>()?,
            stream,
            guests: guests.map(RefCell::new),
            driver,
            program,
            functions,
            workspace,
            limits: limits.clone(),
            recordings: Vec::new(),
            description: Description::default(),
            pending: VecDeque::new(),
            submitted: 0,
            promised_choices: 0,
        };
        let only_launches = plan.program.tasks.iter().all(|(_, task)| task.host_work().is_none());
        let can_record = only_launches || plan.guests.is_none() && plan.driver.records_library_calls();
        if plan.program.signature.vocabulary.is_some() && can_record {
            let work = AttentionWork { splits: vec![args::Split::default()], ..AttentionWork::default() };
            let work = vec![work; plan.program.attentions.len()];
            for rows in buckets(limits.sequences.min(limits.rows).min(limits.outputs)) {
                for ending in [Ending::Choices, Ending::ShapedChoices] {
                    let launches = Launches { work: &work, ..plan.launches(StepSize { rows, outputs: rows }) };
                    let mut queue = || launches.queue_step(ending);
                    let recording = plan.driver.record(&plan.stream, &mut queue)?;
                    plan.recordings.push((rows, ending, recording));
                }
            }
        }
        Ok(plan)
    }

    fn launches(&self, size: StepSize) -> Launches<'_> {
        let (program, workspace) = (&self.program, &self.workspace);
        Launches {
            driver: &*self.driver,
            stream: &self.stream,
            functions: &self.functions,
            program,
            workspace,
            limits: &self.limits,
            size,
            long_spans: &self.description.long_spans,
            work: &self.description.work,
            guests: None,
        }
    }

    /// Where a step's choices and its `out_of_range` go.
    fn results(&self, mailbox: usize) -> (Address<args::Choice>, Address<u32>) {
        let out_of_range = self.mailboxes[mailbox].memory.at(self.workspace.step_bytes);
        (out_of_range.offset(CHUNK_BYTES), out_of_range)
    }

    fn send_description(&self, mailbox: usize) -> Result<()> {
        let (memory, results, to) = (&self.mailboxes[mailbox].memory, self.results(mailbox), self.workspace.step());
        // SAFETY: the mailbox has room for both, and the step that last used it has been awaited.
        let bytes = unsafe {
            results.1.on_host().write(0);
            self.description.write(memory, self.workspace.step_bytes, to, results)
        };
        self.send(to, memory, bytes)
    }

    fn likeliest(&self, mailbox: usize) -> Address<args::Choice> {
        self.mailboxes[mailbox].shaping.at(self.workspace.rules_bytes)
    }

    fn send_rules(&self, mailbox: usize, step: &Step, outputs: usize) -> Result<()> {
        let (memory, to) = (&self.mailboxes[mailbox].shaping, self.workspace.rules());
        // SAFETY: as for the description.
        let writer = unsafe { Writer::new(memory.at(0), self.workspace.rules_bytes, to) };
        let width = self.program.signature.result_width;
        self.send(to, memory, rules::write(step, outputs, width, self.likeliest(mailbox), writer))
    }

    fn send(&self, to: Address<u8>, memory: &Handle<HostMemory>, bytes: usize) -> Result<()> {
        self.launches(StepSize::default()).queue_copy(to, memory.at(0), bytes)
    }

    fn send_rows(&self, step: &Step) -> Result<()> {
        let buffer = &self.program.buffers[SOURCE];
        let mut padded = Vec::new();
        for row in step.spans.iter().flat_map(|span| span.input.values().chunks(buffer.width)) {
            padded.extend_from_slice(row);
            padded.resize(padded.len().next_multiple_of(buffer.stride()), f32::NAN);
        }
        let (to, from) = (self.workspace.buffer(SOURCE), Address::of_host(padded.as_ptr().cast()));
        // SAFETY: the buffer holds as many rows as the limits allow, and `padded` is read before this returns.
        unsafe { self.driver.copy(&self.stream, to, from, size_of_val(&padded[..])) }
    }

    /// Waits for the step, since the next would overwrite its rows.
    fn fetch_rows(&self, size: StepSize) -> Result<Vec<f32>> {
        let buffer = &self.program.buffers[self.program.result];
        let (width, stride) = (buffer.width, buffer.stride());
        let mut values = vec![0f32; size.outputs * stride];
        let (to, from) =
            (Address::of_host(values.as_mut_ptr().cast()), self.launches(size).values(self.program.result));
        // SAFETY: both hold that many padded rows, and `values` is written before this returns.
        unsafe { self.driver.copy(&self.stream, to, from.offset(0), size_of_val(&values[..])) }?;
        if width < stride {
            (1..size.outputs).for_each(|row| values.copy_within(row * stride..row * stride + width, row * width));
            values.truncate(size.outputs * width);
        }
        Ok(values)
    }

    fn queue(&mut self, step: &Step, size: StepSize, replay: bool) -> Result<()> {
        let ending = match step.readback {
            Readback::Values => Ending::Values,
            _ if step.spans.iter().any(|span| span.outputs > 0 && span.shaping.is_some()) => Ending::ShapedChoices,
            Readback::Choices => Ending::Choices,
        };
        let decodes = replay && [size.rows, size.outputs] == [step.spans.len(); 2];
        let recording = self.recordings.iter().find(|(rows, its, _)| decodes && *its == ending && *rows >= size.rows);
        let padded = recording.map_or(size, |&(rows, ..)| StepSize { rows, outputs: rows });
        self.description.fill(step, padded, &self.program, self.workspace.multiprocessors);

        let mailbox = self.submitted % STEPS_IN_FLIGHT;
        if self.limits.guarded {
            self.workspace.poison(&*self.driver, &self.stream)?;
        }
        if self.program.signature.vocabulary.is_none() {
            self.send_rows(step)?;
        }
        self.send_description(mailbox)?;
        if ending == Ending::ShapedChoices {
            self.send_rules(mailbox, step, padded.outputs)?;
        }
        match recording {
            // SAFETY: it was recorded from this plan's launches, for a step of the size that was just described.
            Some((.., recording)) => unsafe { self.driver.replay(&self.stream, recording) }?,
            None => Launches { guests: self.guests.as_ref().map(|guests| (step, guests)), ..self.launches(size) }
                .queue_step(ending)?,
        }
        let (choices, values) = match step.readback {
            Readback::Choices => (size.outputs, Vec::new()),
            Readback::Values => (0, self.fetch_rows(size)?),
        };
        if self.limits.guarded {
            self.workspace.check_guards(&*self.driver, &self.stream)?;
        }
        self.driver.mark(&self.stream, &self.mailboxes[mailbox].done)?;
        let width = self.program.signature.result_width;
        let counts = step.spans.iter().flat_map(|span| {
            std::iter::repeat_n(span.shaping.as_ref().map_or(0, |shaping| shaping.likeliest.min(width)), span.outputs)
        });
        self.pending.push_back(Pending { mailbox, likeliest_counts: counts.take(choices).collect(), values });
        (self.submitted, self.promised_choices) = (self.submitted + 1, choices);
        Ok(())
    }

    fn check(&self, step: &Step, most_waiting: usize) -> Result<StepSize> {
        if self.pending.len() > most_waiting {
            return Err(Error::Step(format!("{} steps are waiting already", self.pending.len())));
        }
        self.program.signature.check(step, &self.limits, self.promised_choices)
    }
}

impl Plan for GpuPlan {
    fn submit(&mut self, step: &Step) -> Result<()> {
        let size = self.check(step, STEPS_IN_FLIGHT - 1)?;
        // What a failed step has launched must not read its mailbox while the next step writes there.
        self.queue(step, size, true).inspect_err(|_| _ = self.driver.finish(&self.stream))
    }

    fn wait(&mut self) -> Result<StepOutput> {
        let Pending { mailbox, likeliest_counts, values } =
            self.pending.pop_front().ok_or_else(|| Error::Step("none was submitted".into()))?;
        self.driver.wait(&self.mailboxes[mailbox].done)?;
        let (first, out_of_range) = self.results(mailbox);
        // SAFETY: the step has ended, and the word is in the mailbox.
        if unsafe { out_of_range.on_host().read() } != 0 {
            return Err(Error::CacheRange(self.limits.cache_type));
        }
        let read = |first: Address<args::Choice>, start: usize, count: usize| {
            // SAFETY: the step has ended, having written these choices to the mailbox.
            let choices = (start..start + count).map(|index| unsafe { first.on_host().add(index).read() });
            choices.map(|args::Choice { token, logprob }| Choice { token, logprob }).collect::<Vec<_>>()
        };
        let likeliest = likeliest_counts.iter().enumerate();
        let likeliest = likeliest.map(|(row, &count)| read(self.likeliest(mailbox), row * MOST_LIKELIEST, count));
        Ok(StepOutput { values, choices: read(first, 0, likeliest_counts.len()), likeliest: likeliest.collect() })
    }

    fn time(&mut self, step: &Step, repeats: usize) -> Result<Duration> {
        let (size, repeats) = (self.check(step, 0)?, repeats.max(1));
        self.queue(step, size, false)?;
        self.wait()?;
        let mut queue = || self.launches(size).queue_ops(repeats);
        let recording = self.driver.record(&self.stream, &mut queue)?;
        // SAFETY: these are launches of the step that just ran, whose description is still on the device.
        let time = self.driver.time(&self.stream, || unsafe { self.driver.replay(&self.stream, &recording) })?;
        Ok(time.div_f64(repeats as f64))
    }
}

/// With guests the host takes part in each step, which therefore runs when it is awaited.
impl Evaluate for GpuPlan {
    fn evaluate(&mut self, step: &Step, _: StepSize) -> Result<StepOutput> {
        self.run(step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_end_at_the_limit_and_keep_sixteen_rows_apart_from_more() {
        assert_eq!(buckets(1).collect::<Vec<_>>(), [1]);
        assert_eq!(buckets(20).collect::<Vec<_>>(), [1, 2, 4, 8, 16, 20]);
        assert_eq!(buckets(256).collect::<Vec<_>>(), [1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 224, 256]);
    }
}
