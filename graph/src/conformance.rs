//! One table of cases that checks any backend against the [reference](crate::reference).
//!
//! A case is a small graph, guarded limits and some steps. Its name is a path, such as `matmul/Q4_K/rows`, so that a
//! substring selects a family. The builders of its inputs are public, so that benchmarks time what is checked.
//!
//! ```
//! use castiron_graph::{conformance, reference::Reference};
//!
//! for case in conformance::cases().iter().filter(|case| case.name().starts_with("op/")) {
//!     let outcome = case.run(&Reference);
//!     assert!(outcome.passed(), "{}: {outcome}", case.name());
//! }
//! ```

mod cases;
mod graphs;
mod inputs;
mod judge;
#[cfg(test)]
mod tests;

use std::fmt;

pub use graphs::{ATTENTION_INPUTS, Transformer, attention_graph, attention_shape, matmul_graph, rope};
#[cfg(test)]
pub(crate) use graphs::{add_bias, feed_forward, graph_on, project};
pub use inputs::{attention_history, attention_rows, random_rows, random_weight, span};
pub use judge::row_error;

use crate::{Backend, CacheType, Error, Graph, Limits, PAGE_POSITIONS, Result, Signature, Step};

/// The table.
pub fn cases() -> Vec<Case> {
    cases::ordinary()
}

/// Cases whose indices pass 32 bits. Each needs some gigabytes of memory, and many seconds.
pub fn large_cases() -> Vec<Case> {
    cases::large()
}

/// A named [`Trial`], built only when it is wanted.
pub struct Case {
    name: String,
    build: Box<dyn Fn() -> Result<Trial> + Send + Sync>,
}

impl Case {
    /// Its place in the table, such as `attention/f16/mixed`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its graph, limits and steps. This needs no device.
    pub fn build(&self) -> Result<Trial> {
        (self.build)()
    }

    /// Builds it and runs it.
    pub fn run(&self, backend: &dyn Backend) -> Outcome {
        self.build().map_or_else(Outcome::from, |trial| trial.run(backend))
    }
}

/// Steps to run on one plan.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The graph to compile.
    pub graph: Graph,
    /// The limits to compile it with, the cache's type among them.
    pub limits: Limits,
    /// The steps, in order. One that takes a chosen token is submitted before the last is awaited.
    pub steps: Vec<Step>,
    /// Steps whose first output rows must have the same bits.
    pub same_bits: Vec<usize>,
    /// A step whose values the cache cannot hold, which must end in [`Error::CacheRange`] unless they come out right.
    pub overflows: Option<usize>,
}

impl Trial {
    /// The steps under the tightest limits that allow them, guarded.
    pub fn new(graph: Graph, cache_type: CacheType, steps: Vec<Step>) -> Result<Self> {
        let width = Signature::of(&graph)?.input_width;
        let mut limits = Limits { pages: 0, window_pages: 0, cache_type, guarded: true, ..Limits::for_rows(1) };
        for step in &steps {
            limits.rows = limits.rows.max(step.rows(width).count());
            limits.outputs = limits.outputs.max(step.spans.iter().map(|span| span.outputs).sum());
            limits.sequences = limits.sequences.max(step.spans.len());
            for span in &step.spans {
                let paged =
                    (span.pages.len().max(span.window_pages.len()) * PAGE_POSITIONS).saturating_sub(PAGE_POSITIONS - 1);
                limits.context = limits.context.max(span.position.saturating_add(span.input.rows(width))).max(paged);
                let hold =
                    |count: usize, used: &[u32]| used.iter().fold(count, |count, &index| count.max(index as usize + 1));
                limits.pages = hold(limits.pages, &span.pages);
                limits.window_pages = hold(limits.window_pages, &span.window_pages);
                limits.states = hold(limits.states, &[span.state.read, span.state.write]);
            }
        }
        Ok(Self { graph, limits, steps, same_bits: Vec::new(), overflows: None })
    }

    /// Runs the steps on the backend and on the reference, and compares every output row.
    pub fn run(&self, backend: &dyn Backend) -> Outcome {
        judge::judge(self, backend).unwrap_or_else(Outcome::from)
    }
}

/// How a backend fared.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// Every step ran, and its rows were compared.
    Compared(Comparison),
    /// The backend declined the case, or lacks the memory for it.
    Unsupported(String),
    /// A step ended in an error, or broke a rule that has no tolerance.
    Failed(String),
}

/// The worst row of a trial.
#[derive(Clone, Copy, Debug, Default)]
pub struct Comparison {
    /// Its relative rms error: see [`row_error`].
    pub error: f64,
    /// The most that the backend allows itself.
    pub tolerance: f64,
    /// The index of its step.
    pub step: usize,
    /// Its index among that step's outputs.
    pub row: usize,
}

impl Outcome {
    /// Whether the case ran, and every row was within the tolerance.
    pub fn passed(&self) -> bool {
        matches!(self, Self::Compared(worst) if worst.error <= worst.tolerance)
    }

    /// Whether the backend did something wrong. An unsupported case has neither passed nor failed.
    pub fn failed(&self) -> bool {
        !self.passed() && !matches!(self, Self::Unsupported(_))
    }
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        match error {
            Error::Unsupported(_) | Error::OutOfMemory { .. } => Self::Unsupported(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Compared(Comparison { error, tolerance, .. }) if self.passed() => {
                write!(f, "ok: error {error:.1e} is within {tolerance:.1e}")
            }
            Self::Compared(Comparison { error, tolerance, step, row }) => {
                write!(f, "FAILED: error {error:.1e} is beyond {tolerance:.1e}, in row {row} of step {step}")
            }
            Self::Unsupported(reason) => write!(f, "unsupported: {reason}"),
            Self::Failed(reason) => write!(f, "FAILED: {reason}"),
        }
    }
}
