//! Which kernels a target runs.

use castiron_gpu::{
    AttentionKernels, AttentionShape, Kernel, KernelSet, Kernels, MatmulKernels, MatmulShape, MatrixRate, Portable,
};

use crate::target::{Matrix, Target};

impl Kernels for Target {
    fn matmul(&self, shape: &MatmulShape, set: &mut KernelSet) -> Box<dyn MatmulKernels> {
        Portable::matmul(shape, set)
    }

    fn attention(&self, shape: AttentionShape, set: &mut KernelSet) -> Box<dyn AttentionKernels> {
        Portable::attention(shape, set)
    }

    fn matrix_rate(&self) -> MatrixRate {
        let (threads, rounds, chains) = (512, 4096, 8);
        let kernel = Kernel::new("matrix_rate")
            .constant("THREADS", threads)
            .constant("ROUNDS", rounds)
            .constant("CHAINS", chains);
        let products = if self.matrix == Matrix::None { threads * 2 } else { threads / self.wave() * 16 * 16 * 16 };
        MatrixRate { kernel, threads, operations: (2 * products * chains) as f64 * rounds as f64 }
    }
}
