//! The kernels that a backend chooses for itself, and what any launch may use.

use castiron_graph::{DeltaShape, Result};

use crate::{
    AttentionKernels, AttentionShape, Kernel, KernelId, KernelSet, Launch, MatmulKernels, MatmulShape,
    args::Address,
    delta_net::{self, DeltaKernels},
};

/// Chooses kernels. The choice may not depend on the device's size, so that a folder of them serves any such device.
pub trait Kernels: Send + Sync {
    /// Adds to `set` whatever a matmul needs at any number of rows.
    fn matmul(&self, shape: &MatmulShape, set: &mut KernelSet) -> Box<dyn MatmulKernels>;

    /// Adds to `set` whatever attention needs for any step.
    fn attention(&self, shape: AttentionShape, set: &mut KernelSet) -> Box<dyn AttentionKernels>;

    /// Adds to `set` whatever a delta net needs for any step.
    fn delta_net(&self, shape: DeltaShape, set: &mut KernelSet) -> Result<Box<dyn DeltaKernels>> {
        delta_net::portable(shape, set)
    }

    /// The kernel that measures the matrix rate.
    fn matrix_rate(&self) -> MatrixRate;
}

/// A kernel that takes `CopyArgs`, and runs with one block for each multiprocessor.
pub struct MatrixRate {
    /// The kernel.
    pub kernel: Kernel,
    /// Threads in a block.
    pub threads: usize,
    /// Multiplications and additions in a block.
    pub operations: f64,
}

/// What a launch may use beside its own inputs and outputs.
#[derive(Clone, Copy)]
pub struct Context {
    /// The device's SMs or compute units.
    pub multiprocessors: usize,
    /// Memory with any contents.
    pub scratch: Address<u8>,
    /// Zeros, to be left as zeros: [`Context::COUNTERS`] for each multiprocessor, or as many as its task asks for.
    pub counters: Address<u32>,
    /// A zero for each multiprocessor, to be left as zero. The next launch may watch them while both run.
    pub signals: Address<u32>,
    /// The signals of the launch before.
    pub previous_signals: Address<u32>,
}

impl Context {
    /// Counters for each multiprocessor.
    pub const COUNTERS: usize = 8;
}

/// A kernel whose blocks have a fixed number of threads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fixed {
    id: KernelId,
    threads: usize,
}

impl Fixed {
    /// Gives the kernel its constant `THREADS`.
    pub(crate) fn new(kernel: Kernel, threads: usize, set: &mut KernelSet) -> Self {
        Self { id: set.add(kernel.constant("THREADS", threads)), threads }
    }

    pub(crate) fn launch(self, blocks: [usize; 2], args: impl std::any::Any) -> Launch {
        Launch::new(self.id, blocks, self.threads, args)
    }

    /// Its place in its set.
    pub(crate) fn index(self) -> usize {
        self.id.0
    }

    pub(crate) fn threads(self) -> usize {
        self.threads
    }
}
