//! One request on a sequence, and how it is cut into spans.

use std::{sync::mpsc::Sender, time::Instant};

use castiron_graph::{Choice, Input, Limits, Readback, Result, Sampling, Span};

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

pub(crate) struct Job {
    pub(super) id: u64,
    /// The position of the first token.
    position: usize,
    /// The prompt, then the choices that have come back.
    tokens: Vec<u32>,
    prompt_len: usize,
    goal: Goal,
    events: Sender<Result<Event>>,
    /// Rows that steps have taken.
    submitted: usize,
    /// Where the newest choice is among those of its step.
    choice_index: usize,
}

impl Job {
    /// `tokens` is not empty.
    pub fn new(id: u64, position: usize, tokens: Vec<u32>, goal: Goal, events: Sender<Result<Event>>) -> Self {
        Self { id, position, prompt_len: tokens.len(), tokens, goal, events, submitted: 0, choice_index: 0 }
    }

    pub(super) fn is_all_submitted(&self) -> bool {
        self.submitted
            == match self.goal {
                Goal::Logits { .. } => self.prompt_len,
                Goal::Generate { count, .. } => self.prompt_len + count - 1,
            }
    }

    /// Whether the next span is one row that wants a token.
    pub(super) fn is_decoding(&self) -> bool {
        matches!(self.goal, Goal::Generate { .. }) && self.submitted + 1 >= self.prompt_len
    }

    pub(super) fn readback(&self) -> Readback {
        match self.goal {
            Goal::Logits { .. } => Readback::Values,
            Goal::Generate { .. } => Readback::Choices,
        }
    }

    /// The position after the next span. Cuts fall on multiples of the step's rows, whatever else is running.
    pub(super) fn next_end(&self, limits: &Limits) -> usize {
        let cut = (self.position + self.submitted + 1).next_multiple_of(limits.rows);
        let rows = self.prompt_len.max(self.submitted + 1).min(self.first_output() + limits.outputs);
        cut.min(self.position + rows)
    }

    /// Takes the rows before position `end`, as the span with this index in its step.
    pub(super) fn take_span(&mut self, end: usize, pages: Vec<u32>, index: usize) -> Span {
        let rows = self.submitted..end - self.position;
        let span = Span {
            // A token that has not come back is in the one step still in flight.
            input: self.tokens.get(rows.clone()).map_or(Input::Chosen(self.choice_index), |t| Input::Tokens(t.into())),
            position: self.position + rows.start,
            pages,
            window_pages: Vec::new(),
            state: Default::default(),
            long: false,
            outputs: rows.end.saturating_sub(self.first_output()),
            sampling: match self.goal {
                Goal::Logits { .. } => Sampling::default(),
                Goal::Generate { sampling, .. } => sampling,
            },
        };
        (self.submitted, self.choice_index) = (rows.end, index);
        span
    }

    /// Passes a choice on, and says whether it ends the job.
    pub(super) fn accept(&mut self, choice: Choice, time: Instant) -> bool {
        self.tokens.push(choice.token);
        self.send(Ok(Event::Token(choice, time)));
        choice.logprob.is_nan() || matches!(&self.goal, Goal::Generate { stop, .. } if stop.contains(&choice.token))
    }

    pub(super) fn send(&self, event: Result<Event>) {
        // An owner that has left has also sent a cancellation.
        let _ = self.events.send(event);
    }

    /// The first row not yet submitted whose result is wanted.
    fn first_output(&self) -> usize {
        let wanted = match self.goal {
            Goal::Logits { rows } => rows,
            Goal::Generate { .. } => 1,
        };
        self.submitted.max(self.prompt_len - wanted)
    }
}
