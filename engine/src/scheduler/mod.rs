//! Decides what each step holds. It knows no device: steps go out and their results come back.
//!
//! A step is either one chunk of one prompt, or one row of every decoding job, with any guesses. Prompts get about a
//! whole chunk's time between steps of decoding. Only in a crowd, where no job is promised its solo bits, do several
//! share a step.
//!
//! A job brings all of its tokens, and computes those that the cache does not have. So nothing but running jobs has to
//! stay in the cache, and each of those is sure of its memory: of pages by the banker's algorithm, and of window pages
//! and a slot of state because [`sizing`](crate::sizing) provides them for as many jobs as may run.
//!
//! A job with no limit but the context may ask for the whole pool, though few ever come near it. So the banker plans for
//! half. If one outgrows that and all are stuck, the youngest gives up its memory, and later computes the same bits again.

mod cache;
mod guess;
mod history;
mod job;
mod order;
mod pool;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    time::Instant,
};

use cache::Cache;
pub(crate) use cache::common_len;
use castiron_graph::{EXACT_ROWS, Error, Limits, PAGE_POSITIONS, Readback, Result, Step, StepOutput};
use history::History;
pub(crate) use history::Layers;
use job::{Job, Mask};
pub(crate) use order::{Command, Generation, Goal, Marks, Order, Reuse, StopText};
use pool::{Claim, Lease};

use crate::{Finish, events::Event};

/// The next step is queued while the last one runs, so the device never waits for the host.
const STEPS_IN_FLIGHT: usize = 2;
/// With more jobs than this decoding, the few rows left for guesses are not worth a wait between steps.
const MOST_GUESSING: usize = EXACT_ROWS / 2;
/// A step with fewer rows takes about as long as one with these, since it reads the same weights.
const LEAST_PROMPT_COST: usize = 128;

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
    rows: usize,
    outputs: usize,
    /// Slots of state that its spans read and do not write.
    states_read: Vec<Lease>,
}

pub(crate) struct Scheduler {
    limits: Limits,
    layers: Layers,
    cache: Cache,
    /// By id, which is oldest first.
    waiting: BTreeMap<u64, Job>,
    /// In the order in which they began, and at most `limits.sequences`.
    running: Vec<Job>,
    in_flight: VecDeque<Vec<Ticket>>,
    /// The cost of the prompts since the last step of decoding, in rows.
    prompt_rows: usize,
    /// A job found no pages, so newcomers must not take those that come free.
    starved: bool,
    /// A waiting job whose pages do not fit until another ends, so that the cache is not searched for it at each step.
    turned_away: Option<u64>,
}

impl Scheduler {
    pub fn new(limits: Limits, layers: Layers) -> Self {
        Self {
            cache: Cache::new(&limits, layers),
            limits,
            layers,
            waiting: BTreeMap::new(),
            running: Vec::new(),
            in_flight: VecDeque::new(),
            prompt_rows: 0,
            starved: false,
            turned_away: None,
        }
    }

    pub fn handle(&mut self, command: Command) {
        match command {
            Command::Run(order) => _ = self.waiting.insert(order.id, Job::new(order)),
            Command::Mask { job, mask } => self.job_mut(job).map_or((), |job| job.set_mask(mask)),
            Command::Cancel { job: id } => {
                let done = Event::Done(Some(Finish::Cancelled));
                match self.waiting.remove(&id) {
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
        let decode_first = self.prompt_rows >= self.limits.rows;
        loop {
            let step = self.gather(decode_first).or_else(|| self.gather(!decode_first));
            if step.is_some() || !self.is_stuck() {
                return step;
            }
            self.set_youngest_aside()?;
        }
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
        self.turned_away = None;
    }

    fn job_mut(&mut self, id: u64) -> Option<&mut Job> {
        self.running.iter_mut().find(|job| job.id() == id)
    }

    fn retire(&mut self, id: u64, ending: Event) {
        if let Some(index) = self.running.iter().position(|job| job.id() == id) {
            let job = self.running.remove(index);
            tracing::debug!(request = id, tokens = job.tokens().len(), ?ending, "ended");
            self.cache.keep(&job, job.worth_keeping());
            self.turned_away = None;
            job.send(Ok(ending));
        }
    }

    /// Starts waiting jobs as late as it can, since each may find an earlier one's prompt in the cache.
    fn admit(&mut self) {
        while self.running.len() < self.limits.sequences {
            let is_free = |job: &Job| job.owner().is_none() || self.running.iter().all(|j| j.owner() != job.owner());
            let Some(next) = self.waiting.values().find(|job| is_free(job)) else { return };
            if self.turned_away == Some(next.id()) || !self.is_due(next) {
                return;
            }
            let found = self.cache.find(next, &self.running);
            if !self.can_hold(next, &found.history, 0) {
                self.turned_away = Some(next.id());
                return;
            }
            let Some(mut job) = self.waiting.remove(&next.id()) else { return };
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

    /// Whether the next step of prompts has room for more, and will not compute a page that this job could use.
    fn is_due(&self, job: &Job) -> bool {
        let mut reading = self.running.iter().filter(|other| !other.is_decoding() && !other.is_all_submitted());
        let mut rows = 0;
        reading.all(|other| {
            rows += other.tokens().len() - other.history.len;
            let is_alike = common_len(job.reusable(), other.tokens()) >= other.history.len + PAGE_POSITIONS;
            self.is_crowded() && rows < self.limits.rows && !is_alike
        })
    }

    /// Whether every job could still end if this one held `history`, grown to `positions`.
    fn can_hold(&self, job: &Job, history: &History, positions: usize) -> bool {
        let others = self.running.iter().filter(|other| other.id() != job.id()).map(|other| (other, &other.history, 0));
        let claims = others.chain([(job, history, positions)]).map(|(job, history, positions)| {
            let may_start_again = !history.long && self.layers.is_long(job.most_positions());
            Claim {
                lasting: if may_start_again { &[] } else { &history.pages.held },
                held: history.pages.held.len().max(self.cache.pages_for(positions)),
                most: self.planned_pages(job),
            }
        });
        pool::is_safe(self.limits.pages, claims.collect())
    }

    fn planned_pages(&self, job: &Job) -> usize {
        let (pool, known) = (self.limits.pages, self.cache.pages_for(job.tokens().len()));
        self.cache.pages_for(job.most_positions()).min((pool / 2).max(known + pool / 8 + 1))
    }

    /// After no step could be made: whether that is for lack of memory, and nothing on its way will change it.
    fn is_stuck(&self) -> bool {
        self.starved && !self.is_busy() && self.running.iter().all(|job| job.mask == Mask::Ready)
    }

    /// Sends it back to wait until another has ended. One that gives logits would give them twice, so it stays.
    fn set_youngest_aside(&mut self) -> Option<()> {
        let has_pages = |job: &Job| job.readback() == Readback::Choices && !job.history.pages.held.is_empty();
        let (index, _) =
            self.running.iter().enumerate().filter(|(_, job)| has_pages(job)).max_by_key(|(_, job)| job.id())?;
        let mut job = self.running.remove(index);
        tracing::debug!(request = job.id(), tokens = job.tokens().len(), "set aside");
        job.give_up_memory(&self.layers);
        self.turned_away = Some(job.id());
        self.waiting.insert(job.id(), job);
        Some(())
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
            self.read_prompts(&ready, &mut batch);
        }
        if batch.tickets.is_empty() {
            return None;
        }
        // Only now, as a page that one span still reads must not go to another in the same step.
        self.running.iter_mut().for_each(|job| job.history.slide(job.settled(), &self.layers));
        self.in_flight.push_back(batch.tickets);
        self.prompt_rows =
            if decoding { 0 } else { self.prompt_rows.saturating_add(batch.rows.max(LEAST_PROMPT_COST)) };
        Some(batch.step)
    }

    fn read_prompts(&mut self, ready: &[usize], batch: &mut Batch) {
        for &index in ready {
            let job = &self.running[index];
            let end = job.chunk_end(&self.limits, &self.layers);
            let may_join = self.is_crowded() && [batch.step.readback, job.readback()] == [Readback::Choices; 2];
            if batch.rows > 0 && !(may_join && batch.rows + end - job.history.len <= self.limits.rows) {
                return;
            }
            self.add_span(index, end, batch);
        }
    }

    fn is_crowded(&self) -> bool {
        (self.running.len() + self.waiting.len()).min(self.limits.sequences) > EXACT_ROWS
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
        let may_grow =
            self.cache.pages_for(end) <= job.history.pages.held.len() || self.can_hold(job, &job.history, end);
        let (owner, job) = (job.owner(), &mut self.running[index]);
        let state = may_grow.then(|| self.cache.grow(&mut job.history, end, owner, &mut batch.states_read));
        let Some(state) = state.flatten() else {
            self.starved = true;
            return false;
        };
        let span = job.take_span(end, state, batch.outputs);
        job.marks_in(span.position..end).for_each(|mark| self.cache.keep(job, mark));
        batch.tickets.push(Ticket { job: job.id(), outputs: span.outputs, is_last: job.is_all_submitted() });
        batch.rows += end - span.position;
        batch.outputs += span.outputs;
        batch.step.readback = job.readback();
        batch.step.spans.push(span);
        true
    }
}
