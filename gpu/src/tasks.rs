//! What a program runs. Each kind of task has a file, which lowers its stage and makes its launches.

mod all_reduce;
mod attention;
mod delta_net;
mod embed;
mod experts;
mod guest;
mod matmul;
mod norm_sum;
mod prepare;
mod rowwise;

use castiron_graph::{Limits, Result};
pub(crate) use guest::Guests;
pub(crate) use norm_sum::WIDEST_NORM_SUM;

use crate::{Launch, launches::Launches};

/// Threads in a block of a kernel that has no reason to choose otherwise.
pub(crate) const THREADS: usize = 256;

/// Something other than a launch that the host does in a step. The launch after it does not start early.
pub(crate) trait HostWork {
    fn run(&self, step: &Launches) -> Result<()>;
}

/// A stage, with offsets in place of addresses.
pub(crate) trait Task: Send + Sync {
    /// Its launches in a step where its value has rows. The first will have this `index` in the step.
    fn launches(&self, _step: &Launches, _index: usize) -> Vec<Launch> {
        Vec::new()
    }

    /// What follows them.
    fn host_work(&self) -> Option<&dyn HostWork> {
        None
    }

    /// What it needs of [`Context::scratch`](crate::Context::scratch).
    fn scratch_bytes(&self, _limits: &Limits, _multiprocessors: usize) -> usize {
        0
    }

    /// What it needs of [`Context::counters`](crate::Context::counters).
    fn counters(&self, _limits: &Limits) -> usize {
        0
    }

    /// What it needs of the pinned memory through which rows reach guests.
    fn mailbox_bytes(&self, _limits: &Limits) -> usize {
        0
    }

    /// Whether it is part of the graph's time.
    fn is_timed(&self) -> bool {
        true
    }
}
