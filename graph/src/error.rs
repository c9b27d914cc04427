//! Errors of graphs and backends.

use crate::CacheType;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a graph could not be built, compiled or run.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Shapes that do not fit together.
    #[error("{0}")]
    Shape(String),
    /// A step that the plan's graph or limits do not allow.
    #[error("invalid step: {0}")]
    Step(String),
    /// Something that this backend cannot run.
    #[error("{0}")]
    Unsupported(String),
    /// Weights that cannot be converted or quantized.
    #[error("{0}")]
    Weights(String),
    /// The plan does not fit in the device's memory.
    #[error("needs {needed} bytes of device memory, but {free} are free; use a shorter context or a smaller model")]
    OutOfMemory {
        /// Bytes that the plan needs.
        needed: u64,
        /// Bytes that the device has free.
        free: u64,
    },
    /// A key, value or query that the cache's type cannot hold.
    #[error("an attention value is NaN or beyond the range of the {0} cache; if the file is sound, use a bf16 cache")]
    CacheRange(CacheType),
    /// The device, its driver or its compiler is absent or failed.
    #[error("{0}")]
    Device(String),
    /// A rank of a tensor-parallel job is lost or differs from the others, which ends the job.
    #[error("{0}")]
    Ranks(String),
}
