//! What joins the ranks that each run one shard of a graph.

use std::fmt::Debug;

use crate::Result;

/// The ranks of a job, as one of them sees them.
pub trait Collective: Debug + Send + Sync {
    /// Replaces each value with its sum over the ranks.
    fn sum_on_host(&self, values: &mut [f32]) -> Result<()>;

    /// Queues the same on a GPU's stream, which may be being recorded. The arguments are the driver's own.
    ///
    /// # Safety
    /// Both addresses must hold `count` values until the stream has passed this point.
    unsafe fn sum_on_device(&self, stream: u64, from: u64, to: u64, count: usize) -> Result<()>;
}
