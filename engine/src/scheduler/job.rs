//! One request, and how it is cut into spans.

use std::{sync::mpsc::Sender, time::Instant};

use castiron_graph::{Choice, Input, Limits, Readback, Result, Sampling, Span, StateSlots};

use super::history::{History, Layers};

/// A request, as its owner hands it over.
pub(crate) struct Order {
    pub id: u64,
    /// From position zero, and not empty.
    pub tokens: Vec<u32>,
    pub reuse: Reuse,
    pub goal: Goal,
    pub events: Sender<Result<Event>>,
}

/// Which of a job's tokens need not be computed if the cache has them.
pub(crate) enum Reuse {
    Nothing,
    /// The first `len`, as the sequence `owner` left them. Its jobs run one after another.
    Own {
        owner: u64,
        len: usize,
    },
}

/// What a job makes of its tokens.
pub(crate) enum Goal {
    /// The logits of this many rows at the end.
    Logits { rows: usize },
    /// Up to `count` more tokens, at least one.
    Generate { count: usize, sampling: Sampling, stop: Vec<u32> },
}

/// What a job's owner hears. `Done` or an error comes last.
#[derive(Debug)]
pub(crate) enum Event {
    Token(Choice, Instant),
    Logits(Vec<f32>),
    /// `stopped` is whether the last token ended the job, not the job's limit.
    Done {
        stopped: bool,
    },
}

pub(super) struct Job {
    /// Its tokens are the prompt, then the choices that have come back.
    order: Order,
    prompt_len: usize,
    /// Its length is the rows that steps have taken.
    pub history: History,
    /// Where the newest choice is among those of its step.
    choice_index: usize,
}

impl Job {
    pub fn new(order: Order) -> Self {
        Self { prompt_len: order.tokens.len(), order, history: History::default(), choice_index: 0 }
    }

    pub fn id(&self) -> u64 {
        self.order.id
    }

    pub fn tokens(&self) -> &[u32] {
        &self.order.tokens
    }

    pub fn owner(&self) -> Option<u64> {
        if let Reuse::Own { owner, .. } = self.order.reuse { Some(owner) } else { None }
    }

    /// The tokens that may come from the cache.
    pub fn reusable(&self) -> &[u32] {
        let len = match self.order.reuse {
            Reuse::Nothing => 0,
            Reuse::Own { len, .. } => len,
        };
        &self.tokens()[..len.min(self.first_output())]
    }

    /// How many of its tokens are worth keeping when it ends. A sequence does not take on what it generates from.
    pub fn worth_keeping(&self) -> usize {
        match (&self.order.reuse, &self.order.goal) {
            (Reuse::Nothing, _) => 0,
            (Reuse::Own { .. }, Goal::Logits { .. }) => self.history.len,
            (&Reuse::Own { len, .. }, Goal::Generate { .. }) => len,
        }
    }

    /// The positions that it takes if nothing stops it.
    pub fn most_positions(&self) -> usize {
        match self.order.goal {
            Goal::Logits { .. } => self.prompt_len,
            Goal::Generate { count, .. } => self.prompt_len + count - 1,
        }
    }

    pub fn is_all_submitted(&self) -> bool {
        self.history.len == self.most_positions()
    }

    /// Whether the next span is one row that wants a token.
    pub fn is_decoding(&self) -> bool {
        matches!(self.order.goal, Goal::Generate { .. }) && self.history.len + 1 >= self.tokens().len()
    }

    /// Whether its next row would be the first to make it long, so that all before it must be computed again.
    pub fn outgrows_rope(&self, layers: &Layers) -> bool {
        !self.history.long && !self.is_all_submitted() && layers.is_long(self.history.len + 1)
    }

    pub fn readback(&self) -> Readback {
        match self.order.goal {
            Goal::Logits { .. } => Readback::Values,
            Goal::Generate { .. } => Readback::Choices,
        }
    }

    /// The position after the next span. Cuts fall on multiples of the step's rows, whatever else is running.
    pub fn next_end(&self, limits: &Limits) -> usize {
        let next = self.history.len + 1;
        let cut = next.next_multiple_of(limits.rows);
        cut.min(self.tokens().len().max(next)).min(self.first_output().max(self.history.len) + limits.outputs)
    }

    /// Takes the rows before position `end`, as the span with this index in its step.
    pub fn take_span(&mut self, end: usize, state: StateSlots, index: usize) -> Span {
        let position = self.history.len;
        // A token that has not come back is in the one step still in flight.
        let tokens = self.tokens().get(position..end);
        let span = Span {
            input: tokens.map_or(Input::Chosen(self.choice_index), |tokens| Input::Tokens(tokens.into())),
            position,
            pages: self.history.pages.table(),
            window_pages: self.history.window_pages.table(),
            state,
            long: self.history.long,
            outputs: end.saturating_sub(self.first_output().max(position)),
            sampling: match self.order.goal {
                Goal::Logits { .. } => Sampling::default(),
                Goal::Generate { sampling, .. } => sampling,
            },
            shaping: None,
        };
        (self.history.len, self.choice_index) = (end, index);
        span
    }

    /// Passes a choice on, and says whether it ends the job.
    pub fn accept(&mut self, choice: Choice, time: Instant) -> bool {
        self.order.tokens.push(choice.token);
        self.send(Ok(Event::Token(choice, time)));
        let is_stop = matches!(&self.order.goal, Goal::Generate { stop, .. } if stop.contains(&choice.token));
        is_stop || choice.logprob.is_nan()
    }

    pub fn send(&self, event: Result<Event>) {
        // An owner that has left has also sent a cancellation.
        let _ = self.order.events.send(event);
    }

    /// The first row whose result is wanted and has not come back.
    fn first_output(&self) -> usize {
        match self.order.goal {
            Goal::Logits { rows } => self.prompt_len - rows,
            Goal::Generate { .. } => self.tokens().len() - 1,
        }
    }
}
