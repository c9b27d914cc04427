//! Which kernels a target runs.

#[cfg(test)]
mod tests;

use castiron_gpu::{
    AttentionKernels, AttentionShape, Context, Kernel, KernelSet, Kernels, Launch, MatmulKernels, MatmulShape,
    MatrixRate, Portable, Routing,
    args::{MatmulArgs, Preparation},
    delta_net::DeltaKernels,
};
use castiron_graph::{DeltaShape, EXACT_ROWS, Result};

use crate::{attention, stream::StreamMatmul, target::Target, tiled::TiledMatmul};

/// A bound on the shared memory that kernels declare for barriers and sums.
pub(crate) const DECLARED_SHARED_BYTES: usize = 1 << 10;

/// Warps beside those that multiply. Registers move between whole warpgroups.
pub(crate) const COPYING_WARPS: usize = 4;

impl Kernels for Target {
    fn matmul(&self, shape: &MatmulShape, set: &mut KernelSet) -> Box<dyn MatmulKernels> {
        if self.portable {
            return Portable::matmul(shape, set);
        }
        Box::new(Matmul { stream: StreamMatmul::new(*self, shape, set), tiled: TiledMatmul::new(*self, shape, set) })
    }

    fn attention(&self, shape: AttentionShape, set: &mut KernelSet) -> Box<dyn AttentionKernels> {
        match attention::on_tensor_cores(*self, shape, set) {
            Some(attention) => Box::new(attention),
            None => Portable::attention(shape, set),
        }
    }

    fn delta_net(&self, shape: DeltaShape, set: &mut KernelSet) -> Result<Box<dyn DeltaKernels>> {
        crate::delta_net::kernels(*self, shape, set)
    }

    fn matrix_rate(&self) -> MatrixRate {
        let (threads, rounds, columns) = (256, 1000, 256);
        let kernel = Kernel::new("matrix_rate")
            .constant("THREADS", threads)
            .constant("ROUNDS", rounds)
            .constant("COLUMNS", columns);
        MatrixRate { kernel, threads, operations: (threads / 32 * rounds) as f64 * (2 * 16 * 64 * columns) as f64 }
    }
}

struct Matmul {
    stream: StreamMatmul,
    tiled: TiledMatmul,
}

impl MatmulKernels for Matmul {
    fn prepares(&self, rows: usize) -> bool {
        rows == 1 && self.stream.prepares()
    }

    fn group_clocks(&self, rows: usize) -> Option<usize> {
        if rows <= Routing::FEWEST_GROUP_ROWS {
            Some(self.stream.group_clocks())
        } else {
            self.tiled.group_clocks(rows)
        }
    }

    fn picks(&self) -> bool {
        true
    }

    fn scratch_bytes(&self, multiprocessors: usize) -> usize {
        self.tiled.scratch_bytes(multiprocessors)
    }

    fn launch(&self, args: MatmulArgs, prepare: Option<Preparation>, context: &Context) -> Launch {
        if args.problem_rows() <= EXACT_ROWS {
            self.stream.launch(args, prepare, context)
        } else {
            self.tiled.launch(args, context)
        }
    }
}
