//! Decides what each step holds. It knows no device: steps go out and their results come back.
//!
//! A step is either one chunk of one prompt, or one row of every decoding job, with any guesses. The two kinds take turns.
//!
//! A job brings all of its tokens, and computes those that the cache does not have. So nothing but running jobs has to
//! stay in the cache, and each of those is sure of its memory: of pages by the banker's algorithm, and of window pages
//! and a slot of state because [`sizing`](crate::sizing) provides them for as many jobs as may run.

mod cache;
mod guess;
mod history;
mod job;
mod order;
mod pool;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, mem, time::Instant};

use cache::Cache;
pub(crate) use cache::common_len;
use castiron_graph::{EXACT_ROWS, Error, Limits, Result, Step, StepOutput};
pub(crate) use history::Layers;
use job::{Job, Mask};
pub(crate) use order::{Command, Generation, Goal, Marks, Order, Reuse};
use pool::{Claim, Lease};

use crate::{Finish, events::Event};

/// The next step is queued while the last one runs, so the device never waits for the host.
const STEPS_IN_FLIGHT: usize = 2;
/// With more jobs than this decoding, the few rows left for guesses are not worth a wait between steps.
const MOST_GUESSING: usize = EXACT_ROWS / 2;

/// Whose a span in flight is.
struct Ticket {
    job: u64,
    outputs: usize,
    is_last: bool,
}

/// A step in the making.
#[derive(Default)]
struct Batch {
    step: Step,
    tickets: Vec<Ticket>,
    outputs: usize,
    /// Slots of state that its spans read and do not write.
    states_read: Vec<Lease>,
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
            Command::Mask { job, mask } => self.job_mut(job).map_or((), |job| job.set_mask(mask)),
            Command::Cancel { job: id } => {
                let done = Event::Done(Some(Finish::Cancelled));
                match self.waiting.iter().position(|job| job.id() == id).and_then(|at| self.waiting.remove(at)) {
                    Some(job) => job.send(Ok(done)),
                    None => self.retire(id, done),
                }
            }
            Command::Forget { owner } => self.cache.forget(Some(owner)),
        }
    }

    /// Whether a step awaits [`Self::finish`].
    pub fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Whether the next step of decoding would leave out a job whose mask is on its way.
    pub fn expects_mask(&self) -> bool {
        self.running.iter().any(|job| job.mask == Mask::Expected)
    }

    /// Stops expecting the masks that have not come.
    pub fn go_on_without_masks(&mut self) {
        self.running.iter_mut().filter(|job| job.mask == Mask::Expected).for_each(|job| job.mask = Mask::Late);
    }

    /// The step to submit now, if there is one and room for it.
    pub fn next_step(&mut self) -> Option<Step> {
        if self.in_flight.len() == STEPS_IN_FLIGHT {
            return None;
        }
        for job in &mut self.running {
            if job.outgrows_rope(&self.layers) && !job.awaits_token() {
                job.start_again_as_long();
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
        let StepOutput { mut values, choices, likeliest } = match result {
            Ok(output) => output,
            Err(error) => return self.fail(&tickets, &error),
        };
        let (mut results, now, layers) = (choices.into_iter().zip(likeliest), Instant::now(), self.layers);
        for ticket in tickets {
            let results: Vec<_> = results.by_ref().take(ticket.outputs).collect();
            // The job may have ended while its step ran.
            let Some(job) = self.job_mut(ticket.job) else { continue };
            job.is_borrowing = false;
            if !values.is_empty() {
                job.send(Ok(Event::Logits(mem::take(&mut values))));
            }
            let ending = match results.is_empty() {
                true => ticket.is_last.then_some(Event::Done(None)),
                false => job.accept(results, now, &layers),
            };
            ending.into_iter().for_each(|ending| self.retire(ticket.job, ending));
        }
    }

    /// Takes back the newest step, which the device refused.
    pub fn refuse(&mut self, error: &Error) {
        let tickets = self.in_flight.pop_back().unwrap_or_default();
        self.fail(&tickets, error);
    }

    /// What the step should have written may be in the cache already, or have gone from there to a job.
    fn fail(&mut self, tickets: &[Ticket], error: &Error) {
        tracing::warn!(%error, "a step failed");
        let is_hit = |job: &mut Job| job.is_borrowing || tickets.iter().any(|ticket| ticket.job == job.id());
        self.running.extract_if(.., is_hit).for_each(|job| job.send(Err(error.clone().into())));
        self.cache.clear();
    }

    fn job_mut(&mut self, id: u64) -> Option<&mut Job> {
        self.running.iter_mut().find(|job| job.id() == id)
    }

    fn retire(&mut self, id: u64, ending: Event) {
        if let Some(index) = self.running.iter().position(|job| job.id() == id) {
            let job = self.running.remove(index);
            tracing::debug!(request = id, tokens = job.tokens().len(), ?ending, "ended");
            self.cache.keep(&job, job.worth_keeping());
            job.send(Ok(ending));
        }
    }

    /// Starts waiting jobs, as far as the first with a prompt to read: the next may find that prompt in the cache.
    fn admit(&mut self) {
        let is_reading = |job: &Job| !job.is_decoding() && !job.is_all_submitted();
        while self.running.len() < self.limits.sequences && !self.running.iter().any(is_reading) {
            let is_free = |job: &Job| job.owner().is_none() || self.running.iter().all(|j| j.owner() != job.owner());
            let Some(index) = self.waiting.iter().position(is_free) else { return };
            let found = self.cache.find(&self.waiting[index], &self.running);
            if !self.can_hold(&self.waiting[index], found.history.len) {
                return;
            }
            let Some(mut job) = self.waiting.remove(index) else { return };
            tracing::debug!(request = job.id(), tokens = job.tokens().len(), reused = found.history.len, "started");
            self.cache.claim(&found);
            job.begin(found.history, found.fork);
            if job.is_all_submitted() {
                job.send(Ok(Event::Done(None)));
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
        let is_ready = |job: &Job| {
            let can_go_on = job.mask == Mask::Ready && !job.is_all_submitted() && !job.outgrows_rope(&self.layers);
            can_go_on && job.is_decoding() == decoding
        };
        let ready: Vec<_> = (0..self.running.len()).filter(|&index| is_ready(&self.running[index])).collect();
        let mut batch = Batch::default();
        if decoding {
            self.decode(&ready, &mut batch);
        } else {
            ready.into_iter().any(|index| {
                let end = self.running[index].chunk_end(&self.limits, &self.layers);
                self.add_span(index, end, &mut batch)
            });
        }
        if batch.tickets.is_empty() {
            return None;
        }
        // Only now, as a page that one span still reads must not go to another in the same step.
        self.running.iter_mut().for_each(|job| job.history.slide(job.settled(), &self.layers));
        self.in_flight.push_back(batch.tickets);
        self.prompts_turn = decoding;
        Some(batch.step)
    }

    /// If one job needs the host to see its last token, all wait for that, lest they part into steps that take turns.
    fn decode(&mut self, ready: &[usize], batch: &mut Batch) {
        let mut spare = EXACT_ROWS.min(self.limits.rows).min(self.limits.outputs).saturating_sub(ready.len());
        // A guess leaves the state before it in a slot of its own.
        let mut slots = if self.layers.recurrent { self.limits.states - self.running.len() } else { usize::MAX };
        let may_guess = ready.len() <= MOST_GUESSING && spare > 0 && slots > 0;
        let guessing = || ready.iter().map(|&index| &self.running[index]).filter(|job| may_guess && job.has_guesses());
        if self.running.iter().any(Job::needs_results) || guessing().any(Job::awaits_token) {
            return;
        }
        let share = spare.div_ceil(guessing().count().max(1));
        for &index in ready {
            let job = &mut self.running[index];
            let (start, end) =
                (job.history.len, job.decoding_end(share.min(spare), may_guess && slots > 0, &self.layers));
            if job.guesses_before(end) {
                job.begin_trial(end);
                slots -= 1;
            }
            spare -= end - start - 1;
            if !self.add_span(index, end, batch) {
                self.running[index].abandon_trial();
                // Without its guesses it may need no more memory.
                _ = end > start + 1 && self.add_span(index, start + 1, batch);
            }
        }
    }

    /// Adds a job's rows before position `end`, unless it must wait for memory.
    fn add_span(&mut self, index: usize, end: usize, batch: &mut Batch) -> bool {
        let job = &self.running[index];
        let may_grow = self.cache.pages_for(end) <= job.history.pages.held.len() || self.can_hold(job, end);
        let (owner, job) = (job.owner(), &mut self.running[index]);
        let state = may_grow.then(|| self.cache.grow(&mut job.history, end, owner, &mut batch.states_read));
        let Some(state) = state.flatten() else {
            self.starved = true;
            return false;
        };
        let span = job.take_span(end, state, batch.outputs);
        job.marks_in(span.position..end).for_each(|mark| self.cache.keep(job, mark));
        batch.tickets.push(Ticket { job: job.id(), outputs: span.outputs, is_last: job.is_all_submitted() });
        batch.outputs += span.outputs;
        batch.step.readback = job.readback();
        batch.step.spans.push(span);
        true
    }
}
