//! What all delta-net kernels share.

use castiron_graph::{DeltaShape, Error, Result};

use crate::KernelSet;

/// The kernels of one shape of delta net.
pub trait DeltaKernels: Send + Sync {}

/// Kernels that any GPU can run.
pub fn portable(_shape: DeltaShape, _set: &mut KernelSet) -> Result<Box<dyn DeltaKernels>> {
    Err(Error::Unsupported("a GPU has no delta net".into()))
}

/// The arguments of these kernels.
pub mod args {
    /// These structs as C++.
    pub fn declarations() -> String {
        String::new()
    }
}
