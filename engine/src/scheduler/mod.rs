//! Decides what each step holds. It knows no device: steps go out and their results come back.
//!
//! A step is either one chunk of one prompt, or one row of every decoding job. The two kinds take turns.
//!
//! A job brings all of its tokens, and computes those that the cache does not have. So nothing but running jobs has to
//! stay in the cache, and each of those is sure of its memory: of pages by the banker's algorithm, and of window pages
//! and a slot of state because [`sizing`](crate::sizing) provides them for as many jobs as may run.

mod cache;
mod history;
mod job;
mod pool;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, mem, time::Instant};

use cache::Cache;
use castiron_graph::{Error, Limits, Result, Step, StepOutput};
use history::History;
pub(crate) use history::Layers;
use job::Job;
pub(crate) use job::{Event, Goal, Order, Reuse};
use pool::Claim;

/// The next step is queued while the last one runs, so the device never waits for the host.
const STEPS_IN_FLIGHT: usize = 2;

/// What the library's handles ask of the scheduler.
pub(crate) enum Command {
    /// Queues a job, whose positions the pool can hold.
    Run(Order),
    /// Drops a job, if it has not ended.
    Cancel { job: u64 },
    /// Frees what the cache has of a sequence.
    Forget { owner: u64 },
}

/// Whose a span in flight is.
struct Ticket {
    job: u64,
    has_outputs: bool,
    is_last: bool,
}

pub(crate) struct Scheduler {
    limits: Limits,
    layers: Layers,
    cache: Cache,
    /// Oldest first.
    waiting: VecDeque<Job>,
    /// Oldest first, and at most `limits.sequences`.
    running: Vec<Job>,
    in_flight: VecDeque<Vec<Ticket>>,
    prompts_turn: bool,
    /// A job found no pages, so newcomers must not take those that come free.
    starved: bool,
}

impl Scheduler {
    pub fn new(limits: Limits, layers: Layers) -> Self {
        Self {
            cache: Cache::new(&limits, layers),
            limits,
            layers,
            waiting: VecDeque::new(),
            running: Vec::new(),
            in_flight: VecDeque::new(),
            prompts_turn: true,
            starved: false,
        }
    }

    pub fn handle(&mut self, command: Command) {
        match command {
            Command::Run(order) => self.waiting.push_back(Job::new(order)),
            Command::Cancel { job } => {
                self.waiting.retain(|waiting| waiting.id() != job);
                self.retire(job);
            }
            Command::Forget { owner } => self.cache.forget(Some(owner)),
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
        for job in &mut self.running {
            if job.outgrows_rope(&self.layers) && job.tokens().len() > job.history.len {
                job.history = History { long: true, ..History::default() };
            }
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
        let StepOutput { mut values, choices, .. } = match result {
            Ok(output) => output,
            Err(error) => return self.fail(&tickets, &error),
        };
        let (mut choices, now) = (choices.into_iter(), Instant::now());
        for ticket in tickets {
            let choice = if ticket.has_outputs { choices.next() } else { None };
            // The job may have ended while its step ran.
            let Some(job) = self.running.iter_mut().find(|job| job.id() == ticket.job) else { continue };
            if !values.is_empty() {
                job.send(Ok(Event::Logits(mem::take(&mut values))));
            }
            let stopped = choice.is_some_and(|choice| job.accept(choice, now));
            if stopped || ticket.is_last {
                job.send(Ok(Event::Done { stopped }));
                self.retire(ticket.job);
            }
        }
    }

    /// Takes back the newest step, which the device refused.
    pub fn refuse(&mut self, error: &Error) {
        let tickets = self.in_flight.pop_back().unwrap_or_default();
        self.fail(&tickets, error);
    }

    /// A job that was cancelled may have left what the step should have written, so nothing kept is trusted.
    fn fail(&mut self, tickets: &[Ticket], error: &Error) {
        let failed = self.running.extract_if(.., |job| tickets.iter().any(|ticket| ticket.job == job.id()));
        failed.for_each(|job| job.send(Err(error.clone())));
        self.cache.clear();
    }

    fn retire(&mut self, id: u64) {
        if let Some(index) = self.running.iter().position(|job| job.id() == id) {
            let job = self.running.remove(index);
            self.cache.keep(&job, job.worth_keeping());
        }
    }

    /// Starts waiting jobs, as far as the first with a prompt to read: the next may find that prompt in the cache.
    fn admit(&mut self) {
        let is_reading = |job: &Job| !job.is_decoding() && !job.is_all_submitted();
        while self.running.len() < self.limits.sequences && !self.running.iter().any(is_reading) {
            let is_free = |job: &Job| job.owner().is_none() || self.running.iter().all(|j| j.owner() != job.owner());
            let Some(index) = self.waiting.iter().position(is_free) else { return };
            let history = self.cache.find(&self.waiting[index]);
            if !self.can_hold(&self.waiting[index], history.len) {
                return;
            }
            let Some(mut job) = self.waiting.remove(index) else { return };
            self.cache.claim(&history);
            job.history = history;
            if job.is_all_submitted() {
                job.send(Ok(Event::Done { stopped: false }));
            } else {
                self.running.push(job);
            }
        }
    }

    /// Whether every job could still end if this one held `positions`. A shared page counts for each that holds it.
    fn can_hold(&self, job: &Job, positions: usize) -> bool {
        let claim = |job: &Job, held| Claim { held, most: self.cache.pages_for(job.most_positions()) };
        let others = self.running.iter().filter(|other| other.id() != job.id());
        let claims = others.map(|other| claim(other, other.history.pages.held.len()));
        pool::is_safe(self.limits.pages, claims.chain([claim(job, self.cache.pages_for(positions))]).collect())
    }

    /// A step of every decoding job, or else of the oldest prompt's next chunk.
    fn gather(&mut self, decoding: bool) -> Option<Step> {
        let (mut step, mut tickets, mut states_read) = (Step::default(), Vec::new(), Vec::new());
        for index in 0..self.running.len() {
            let job = &self.running[index];
            if job.is_all_submitted() || job.is_decoding() != decoding || job.outgrows_rope(&self.layers) {
                continue;
            }
            let (end, owner) = (job.next_end(&self.limits), job.owner());
            let may_grow = self.cache.pages_for(end) <= job.history.pages.held.len() || self.can_hold(job, end);
            let job = &mut self.running[index];
            let state = may_grow.then(|| self.cache.grow(&mut job.history, end, owner, &mut states_read));
            let Some(state) = state.flatten() else {
                self.starved = true;
                continue;
            };
            let span = job.take_span(end, state, step.spans.len());
            tickets.push(Ticket { job: job.id(), has_outputs: span.outputs > 0, is_last: job.is_all_submitted() });
            step.readback = job.readback();
            step.spans.push(span);
            if !decoding {
                break;
            }
        }
        if tickets.is_empty() {
            return None;
        }
        // Only now, as a page that one span still reads must not go to another in the same step.
        self.running.iter_mut().for_each(|job| job.history.slide(job.history.len, &self.layers));
        self.in_flight.push_back(tickets);
        self.prompts_turn = decoding;
        Some(step)
    }
}
