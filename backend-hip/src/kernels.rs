//! Which kernels a target runs.

use castiron_gpu::{
    AttentionKernels, AttentionShape, Kernel, KernelSet, Kernels, MatmulKernels, MatmulShape, MatrixRate, Portable,
};

use crate::target::Target;

impl Kernels for Target {
    fn matmul(&self, shape: &MatmulShape, set: &mut KernelSet) -> Box<dyn MatmulKernels> {
        Portable::matmul(shape, set)
    }

    fn attention(&self, shape: AttentionShape, set: &mut KernelSet) -> Box<dyn AttentionKernels> {
        Portable::attention(shape, set)
    }

    fn matrix_rate(&self) -> MatrixRate {
        let (threads, rounds, chains, terms) = (512, 1024, 4, 32);
        let kernel = Kernel::new("matrix_rate")
            .constant("THREADS", threads)
            .constant("ROUNDS", rounds)
            .constant("CHAINS", chains)
            .constant("TERMS", terms);
        let blocks = threads / self.wave() * rounds * chains;
        MatrixRate { kernel, threads, operations: blocks as f64 * (2 * 16 * 16 * terms) as f64 }
    }
}
