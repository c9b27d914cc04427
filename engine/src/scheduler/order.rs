//! What the library's handles ask of the scheduler.

use std::sync::Arc;

use castiron_graph::{Sampling, Shaping};

use crate::events::Sender;

pub(crate) enum Command {
    /// Queues a job, whose positions the pool can hold.
    Run(Order),
    /// Gives a job that has a mask the one for its next token.
    Mask { job: u64, mask: Vec<u32> },
    /// Ends a job, if it has not ended.
    Cancel { job: u64 },
    /// Frees what the cache has of a sequence.
    Forget { owner: u64 },
}

/// A request, as its owner hands it over.
pub(crate) struct Order {
    pub id: u64,
    /// From position zero, and not empty.
    pub tokens: Vec<u32>,
    pub reuse: Reuse,
    pub goal: Goal,
    pub events: Sender,
}

/// Which of a job's tokens need not be computed if the cache has them, and for whom it leaves its own.
#[derive(Clone, Copy)]
pub(crate) enum Reuse {
    Nothing,
    /// The first `len`, as the sequence `owner` left them. Its jobs run one after another.
    Own {
        owner: u64,
        len: usize,
    },
    /// Whatever any other such job left.
    Any(Marks),
}

/// Positions in a prompt that later ones are likely to go on from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Marks {
    /// Other conversations may have the same tokens up to here, which is the end of a page.
    pub shared: usize,
    /// A prompt with the same tokens up to here is this conversation's next turn.
    pub turn: usize,
}

/// What a job makes of its tokens.
pub(crate) enum Goal {
    /// The logits of this many rows at the end.
    Logits {
        rows: usize,
    },
    Generate(Generation),
}

/// Is shown each token, and says whether the text has met a stop string.
pub(crate) type StopText = Box<dyn FnMut(u32) -> bool + Send>;

#[derive(Default)]
pub(crate) struct Generation {
    /// The most tokens, at least one.
    pub count: usize,
    pub sampling: Sampling,
    /// It counts the tokens that have come back. If it has a mask, each token waits for a new one.
    pub shaping: Option<Arc<Shaping>>,
    pub stop: Vec<u32>,
    pub stop_text: Option<StopText>,
    pub speculates: bool,
}
