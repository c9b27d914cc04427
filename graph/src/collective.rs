//! What joins the ranks that each run one shard of a graph.

mod threads;

use std::fmt::Debug;

pub use threads::ranks_on_threads;

use crate::Result;

/// The ranks of a job, as one of them sees them.
///
/// All ranks must make the same sums and gathers in the same order. Each waits for the others for as long as it takes,
/// unless another thread [aborts](Self::abort) it.
pub trait Collective: Debug + Send + Sync {
    /// This rank, counted from zero.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Replaces each value with its sum over the ranks, which has the same bits on all of them.
    fn sum_on_host(&self, values: &mut [f32]) -> Result<()>;

    /// Queues the same on a GPU's stream, which may be being recorded. The arguments are the driver's own.
    ///
    /// # Safety
    /// Both addresses must hold `count` values until the stream has passed this point.
    unsafe fn sum_on_device(&self, stream: u64, from: u64, to: u64, count: usize) -> Result<()>;

    /// Every rank's message, in order. Their lengths may differ. No sum may be under way.
    fn gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Ends this rank's waits, on the host and on the device. All that follows fails with the first reason given.
    fn abort(&self, reason: &str);

    /// Fails if the job was aborted or is known to be broken. Sums that a device has made since are then meaningless.
    fn check(&self) -> Result<()>;
}
