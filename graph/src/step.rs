//! One pass through a plan: what goes in and what comes back.

mod check;
mod shaping;

use std::sync::Arc;

pub use check::{Signature, StepSize};
pub use shaping::{MOST_BIASES, MOST_LIKELIEST, Shaping};

use crate::{Attention, PAGE_POSITIONS};

/// The rows of one pass, grouped by sequence.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// One for each sequence. Rows and results follow this order.
    pub spans: Vec<Span>,
    /// What comes back for each output row.
    pub readback: Readback,
}

impl Step {
    /// One sequence from position zero, on the first pages, all of whose rows come back.
    pub fn from_rows(values: Vec<f32>, width: usize) -> Self {
        let input = Input::Values(values);
        let outputs = input.rows(width);
        let span = Span::new(input, 0, (0..outputs.div_ceil(PAGE_POSITIONS) as u32).collect(), outputs);
        Self { spans: vec![span], readback: Readback::Values }
    }

    /// Every row, in order. `width` is that of the graph's first node.
    pub fn rows(&self, width: usize) -> impl Iterator<Item = Row<'_>> {
        self.spans.iter().flat_map(move |span| {
            let rows = span.input.rows(width);
            (0..rows).map(move |row| Row { span, position: span.position + row, is_output: rows - row <= span.outputs })
        })
    }
}

/// One row of a step.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    /// The span that it is in.
    pub span: &'a Span,
    /// Its position in its sequence.
    pub position: usize,
    /// Whether its result is wanted.
    pub is_output: bool,
}

/// Consecutive positions of one sequence.
#[derive(Clone, Debug)]
pub struct Span {
    /// Its rows.
    pub input: Input,
    /// The position of the first row. The cache holds every earlier one.
    pub position: usize,
    /// The sequence's cache pages in order, through the last row's. Empty if no attention is without a window.
    pub pages: Vec<u32>,
    /// The same for attention with a window, from a pool of its own. A page that lies wholly before the first row's window
    /// is never used, so any page may stand in its place.
    pub window_pages: Vec<u32>,
    /// Where the sequence's recurrent state is.
    pub state: StateSlots,
    /// Whether RoPE takes its [long](crate::LongRope) frequencies. A sequence that becomes long is run again from its start.
    pub long: bool,
    /// Whether each row gets the bits that it would have as a span of its own in steps one after another. The step then has
    /// at most [`EXACT_ROWS`](crate::EXACT_ROWS) rows.
    pub stepwise: bool,
    /// How many rows, counted from the end, are outputs.
    pub outputs: usize,
    /// How tokens are chosen for those rows.
    pub sampling: Sampling,
    /// What is done to their logits first. A step that has any has at most [`Limits::shaped_outputs`](crate::Limits::shaped_outputs).
    pub shaping: Option<Arc<Shaping>>,
}

/// The recurrent state of a span. Writing to another slot leaves the first as a point to go back to.
///
/// No other span of the step may read or write the slot that this one writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateSlots {
    /// The state before the first row. A span at position zero ignores it.
    pub read: u32,
    /// Takes the state after the last row.
    pub write: u32,
}

impl Span {
    /// A greedy span, with the same pages in both pools and the first slot of state.
    pub fn new(input: Input, position: usize, pages: Vec<u32>, outputs: usize) -> Self {
        let (state, sampling) = Default::default();
        Self {
            input,
            position,
            window_pages: pages.clone(),
            pages,
            state,
            long: false,
            stepwise: false,
            outputs,
            sampling,
            shaping: None,
        }
    }

    /// Its pages in the cache of this attention.
    pub fn pages_of(&self, attention: &Attention) -> &[u32] {
        if attention.window.is_some() { &self.window_pages } else { &self.pages }
    }

    /// Where a position is cached, counted in positions from the start of page zero.
    ///
    /// # Panics
    /// If the span has no page for it, which [`Step::check`] rules out through the span's last row.
    pub fn slot(&self, attention: &Attention, position: usize) -> usize {
        self.pages_of(attention)[position / PAGE_POSITIONS] as usize * PAGE_POSITIONS + position % PAGE_POSITIONS
    }
}

/// The rows of a span.
#[derive(Clone, Debug)]
pub enum Input {
    /// Token ids, for a graph that starts with an embedding.
    Tokens(Vec<u32>),
    /// One token: the choice with this index in the step submitted just before, which need not have been awaited.
    Chosen(usize),
    /// Whole rows, for a graph that starts with an input.
    Values(Vec<f32>),
}

impl Input {
    /// The number of whole rows. `width` is that of the graph's first node, and matters only for values.
    pub fn rows(&self, width: usize) -> usize {
        match self {
            Self::Tokens(tokens) => tokens.len(),
            Self::Chosen(_) => 1,
            Self::Values(values) => values.len().checked_div(width).unwrap_or(0),
        }
    }

    /// The token ids, which are none unless this is [`Input::Tokens`].
    pub fn tokens(&self) -> &[u32] {
        if let Self::Tokens(tokens) = self { tokens } else { &[] }
    }

    /// The rows, which are none unless this is [`Input::Values`].
    pub fn values(&self) -> &[f32] {
        if let Self::Values(values) = self { values } else { &[] }
    }
}

/// What comes back for each output row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Readback {
    /// The row itself.
    #[default]
    Values,
    /// A token, chosen on the device from the row as logits.
    Choices,
}

/// How a token is chosen: the largest of `logit / temperature + noise`, the lowest id winning a tie.
///
/// The noise is Gumbel, so the choice follows the softmax. It depends on the seed, the row's position and the token
/// alone: with `key = mix(seed + (position + 1) * G)` and `G = 0x9e3779b97f4a7c15`, it is `-ln(-ln(1 - u))` for
/// `u = ((mix(key + (token + 1) * G) >> 41) + 0.5) / 2^23`, where `mix` is the SplitMix64 finalizer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampling {
    /// Zero takes the largest logit.
    pub temperature: f32,
    /// Selects the noise.
    pub seed: u64,
}

/// A chosen token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// Its id, which is within the row even if the logits were not finite.
    pub token: u32,
    /// Its natural log-probability at temperature 1, before any [`Shaping`]. NaN if any logit was NaN or infinite.
    pub logprob: f32,
}

/// The results of a step. What its [`Readback`] does not ask for is empty.
#[derive(Clone, Debug, Default)]
pub struct StepOutput {
    /// The output rows, one after another.
    pub values: Vec<f32>,
    /// One for each output row.
    pub choices: Vec<Choice>,
    /// For each choice, as many tokens as [`Shaping::likeliest`] asks for: those with the largest logits before any
    /// shaping, in order. The lower id wins a tie.
    pub likeliest: Vec<Vec<Choice>>,
}
