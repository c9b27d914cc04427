//! Decides what each step holds. It knows no device: steps go out and their results come back.
//!
//! A step is either one chunk of one prompt, or one row of every decoding sequence. The two kinds take turns.

mod job;
mod pages;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    time::Instant,
};

use castiron_graph::{Error, Limits, PAGE_POSITIONS, Result, Step, StepOutput};
pub(crate) use job::{Event, Goal, Job};
use pages::{Claim, Pool};

/// The next step is queued while the last one runs, so the device never waits for the host.
const STEPS_IN_FLIGHT: usize = 2;

/// What the library's handles ask of the scheduler.
pub(crate) enum Command {
    /// Starts a sequence of at most `capacity` positions, which the pool can hold.
    Open { sequence: u64, capacity: usize },
    /// Queues a job behind the sequence's others.
    Run { sequence: u64, job: Job },
    /// Drops a job, if it has not ended.
    Cancel { sequence: u64, job: u64 },
    /// Frees the sequence once its jobs have ended.
    Close { sequence: u64 },
}

struct Sequence {
    capacity: usize,
    /// Only a sequence that has been admitted holds pages.
    admitted: bool,
    pages: Vec<u32>,
    jobs: VecDeque<Job>,
    closed: bool,
}

/// Whose a span in flight is.
struct Ticket {
    sequence: u64,
    job: u64,
    has_outputs: bool,
    is_last: bool,
}

pub(crate) struct Scheduler {
    limits: Limits,
    pool: Pool,
    /// By id, which is oldest first.
    sequences: BTreeMap<u64, Sequence>,
    /// The ids of at most `limits.sequences` of them.
    admitted: Vec<u64>,
    in_flight: VecDeque<Vec<Ticket>>,
    prompts_turn: bool,
    /// A sequence found no pages, so newcomers must not take those that come free.
    starved: bool,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            pool: Pool::new(limits.pages),
            limits,
            sequences: BTreeMap::new(),
            admitted: Vec::new(),
            in_flight: VecDeque::new(),
            prompts_turn: true,
            starved: false,
        }
    }

    pub fn handle(&mut self, command: Command) {
        match command {
            Command::Open { sequence, capacity } => {
                let (pages, jobs) = Default::default();
                self.sequences.insert(sequence, Sequence { capacity, admitted: false, pages, jobs, closed: false });
            }
            Command::Run { sequence, job } => self.change(sequence, |sequence| sequence.jobs.push_back(job)),
            Command::Cancel { sequence, job } => {
                self.change(sequence, |sequence| sequence.jobs.retain(|queued| queued.id != job));
            }
            Command::Close { sequence } => self.change(sequence, |sequence| sequence.closed = true),
        }
    }

    /// Whether a step awaits [`Self::finish`].
    pub fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// The step to submit now, if there is one and room for it.
    pub fn next_step(&mut self) -> Option<Step> {
        if self.in_flight.len() == STEPS_IN_FLIGHT {
            return None;
        }
        if !mem::take(&mut self.starved) || !self.is_busy() {
            self.admit();
        }
        let decode_first = !self.prompts_turn;
        self.gather(decode_first).or_else(|| self.gather(!decode_first))
    }

    /// Hands out the results of the oldest step in flight.
    pub fn finish(&mut self, result: Result<StepOutput>) {
        let tickets = self.in_flight.pop_front().unwrap_or_default();
        let StepOutput { mut values, choices } = match result {
            Ok(output) => output,
            Err(error) => return self.fail(tickets, &error),
        };
        let (mut choices, now) = (choices.into_iter(), Instant::now());
        for ticket in tickets {
            let choice = if ticket.has_outputs { choices.next() } else { None };
            self.advance(&ticket, |job| {
                if !values.is_empty() {
                    job.send(Ok(Event::Logits(mem::take(&mut values))));
                }
                let stopped = choice.is_some_and(|choice| job.accept(choice, now));
                (stopped || ticket.is_last).then_some(Ok(Event::Done { stopped }))
            });
        }
    }

    /// Takes back the newest step, which the device refused.
    pub fn refuse(&mut self, error: &Error) {
        let tickets = self.in_flight.pop_back().unwrap_or_default();
        self.fail(tickets, error);
    }

    fn fail(&mut self, tickets: Vec<Ticket>, error: &Error) {
        for ticket in tickets {
            self.advance(&ticket, |_| Some(Err(error.clone())));
        }
    }

    /// Shows `update` the ticket's job, unless that ended while its step ran. An event from it ends the job.
    fn advance(&mut self, ticket: &Ticket, update: impl FnOnce(&mut Job) -> Option<Result<Event>>) {
        self.change(ticket.sequence, |sequence| {
            if let Some(job) = sequence.jobs.front_mut().filter(|job| job.id == ticket.job)
                && let Some(last) = update(job)
            {
                job.send(last);
                sequence.jobs.pop_front();
            }
        });
    }

    /// Changes a sequence, and frees it if that was its end. Steps run in order, so its pages can be given out
    /// while a step that writes to them is still in flight.
    fn change(&mut self, id: u64, change: impl FnOnce(&mut Sequence)) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        change(sequence);
        if sequence.closed && sequence.jobs.is_empty() {
            self.pool.give_back(&sequence.pages);
            self.sequences.remove(&id);
            self.admitted.retain(|&other| other != id);
        }
    }

    fn admit(&mut self) {
        let room = self.limits.sequences - self.admitted.len();
        let waiting = self.sequences.iter_mut().filter(|(_, sequence)| !sequence.admitted && !sequence.jobs.is_empty());
        for (&id, sequence) in waiting.take(room) {
            sequence.admitted = true;
            self.admitted.push(id);
        }
    }

    /// A step of every decoding sequence, or else of the oldest prompt's next chunk.
    fn gather(&mut self, decoding: bool) -> Option<Step> {
        let (mut step, mut tickets) = (Step::default(), Vec::new());
        for index in 0..self.admitted.len() {
            let id = self.admitted[index];
            let job = self.sequences[&id].jobs.front();
            let Some(job) = job.filter(|job| !job.is_all_submitted() && job.is_decoding() == decoding) else {
                continue;
            };
            let end = job.next_end(&self.limits);
            let Some(pages) = self.pages_through(id, end) else {
                self.starved = true;
                continue;
            };
            let job = self.sequences.get_mut(&id)?.jobs.front_mut()?;
            let span = job.take_span(end, pages, step.spans.len());
            let (has_outputs, is_last) = (span.outputs > 0, job.is_all_submitted());
            tickets.push(Ticket { sequence: id, job: job.id, has_outputs, is_last });
            step.readback = job.readback();
            step.spans.push(span);
            if !decoding {
                break;
            }
        }
        if tickets.is_empty() {
            return None;
        }
        self.in_flight.push_back(tickets);
        self.prompts_turn = decoding;
        Some(step)
    }

    /// A sequence's pages for the positions before `end`, or `None` if it must wait for some.
    fn pages_through(&mut self, id: u64, end: usize) -> Option<Vec<u32>> {
        let wanted = end.div_ceil(PAGE_POSITIONS);
        let missing = wanted.saturating_sub(self.sequences[&id].pages.len());
        if missing > 0 {
            let claims = self.admitted.iter().map(|other| {
                let sequence = &self.sequences[other];
                let held = if *other == id { wanted } else { sequence.pages.len() };
                Claim { held, most: sequence.capacity.div_ceil(PAGE_POSITIONS) }
            });
            let pages = self.pool.take(missing, claims.collect())?;
            self.sequences.get_mut(&id)?.pages.extend(pages);
        }
        Some(self.sequences[&id].pages[..wanted].to_vec())
    }
}
