//! What rank 0 tells the others.

use std::time::Duration;

use castiron_graph::{Choice, Input, Readback, Span, StateSlots, Step};
use serde::{Deserialize, Serialize};

/// A rank that waits within NCCL keeps its GPU and a core busy, so between requests the ranks mostly sleep.
pub(super) const REST: Duration = Duration::from_millis(10);

/// A rank takes an order only when it has run the last step without fault, so each also confirms that step's results.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Run(SharedStep),
    /// Nothing more than that.
    Confirm,
    /// Sleep for [`REST`].
    Rest,
    End,
}

/// A step without all that concerns the choice of tokens.
#[derive(Serialize, Deserialize)]
pub(super) struct SharedStep {
    spans: Vec<SharedSpan>,
    /// A GPU pads only steps that choose, and every rank must sum as many rows.
    chooses: bool,
}

#[derive(Serialize, Deserialize)]
struct SharedSpan {
    tokens: Vec<u32>,
    position: usize,
    pages: Vec<u32>,
    window_pages: Vec<u32>,
    state: [u32; 2],
    long: bool,
    stepwise: bool,
    outputs: usize,
}

impl SharedStep {
    /// For a step that has been checked. `choices` are those of the step before it.
    pub fn of(step: &Step, choices: &[Choice]) -> Self {
        let share = |span: &Span| {
            let Span { input, position, pages, window_pages, state, long, stepwise, outputs, sampling: _, shaping: _ } =
                span.clone();
            let tokens = if let Input::Chosen(at) = input { vec![choices[at].token] } else { input.tokens().to_vec() };
            SharedSpan {
                tokens,
                position,
                pages,
                window_pages,
                state: [state.read, state.write],
                long,
                stepwise,
                outputs,
            }
        };
        Self { spans: step.spans.iter().map(share).collect(), chooses: step.readback == Readback::Choices }
    }
}

impl From<SharedStep> for Step {
    fn from(SharedStep { spans, chooses }: SharedStep) -> Self {
        let span = |SharedSpan { tokens, position, pages, window_pages, state, long, stepwise, outputs }| Span {
            window_pages,
            state: StateSlots { read: state[0], write: state[1] },
            long,
            stepwise,
            ..Span::new(Input::Tokens(tokens), position, pages, outputs)
        };
        let readback = if chooses { Readback::Choices } else { Readback::Values };
        Self { spans: spans.into_iter().map(span).collect(), readback }
    }
}
