//! Matmul and attention that any GPU can run.

mod attention;
mod matmul;

/// Kernels that assume no vendor and no wave size.
pub struct Portable;
