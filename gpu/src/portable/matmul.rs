//! Lays out launches of `matmul_portable.cu`.

use super::Portable;
use crate::{
    Context, Kernel, KernelSet, Launch, MatmulKernels, MatmulShape,
    args::{MatmulArgs, Preparation},
    kernels::Fixed,
};

const THREADS: usize = 128;
const MATMUL_ROWS: usize = 8;

impl Portable {
    /// See [`Kernels::matmul`](crate::Kernels::matmul).
    pub fn matmul(shape: &MatmulShape, set: &mut KernelSet) -> Box<dyn MatmulKernels> {
        let kernel =
            Fixed::new(shape.skeleton(Kernel::new("matmul_portable")).constant("ROWS", MATMUL_ROWS), THREADS, set);
        Box::new(Matmul(kernel))
    }
}

struct Matmul(Fixed);

impl MatmulKernels for Matmul {
    fn group_clocks(&self, rows: usize) -> Option<usize> {
        (rows <= MATMUL_ROWS).then_some(1)
    }

    fn launch(&self, mut args: MatmulArgs, _: Option<Preparation>, _: &Context) -> Launch {
        if args.groups.most > 0 {
            return self.0.launch([args.groups.most as usize, args.groups.most_strips as usize], args);
        }
        let strips = args.assign_units(args.parts.map(|part| part.matrix.strips as usize));
        self.0.launch([strips, (args.x.rows as usize).div_ceil(MATMUL_ROWS)], args)
    }
}
