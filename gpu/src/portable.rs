//! Matmul and attention that any GPU can run.

use crate::{
    AttentionKernels, AttentionShape, AttentionWork, CacheStore, Context, Kernel, KernelSet, Launch, MatmulKernels,
    MatmulShape,
    args::{AttentionArgs, MatmulArgs, Preparation},
    kernels::Fixed,
};

const THREADS: usize = 128;
const MATMUL_ROWS: usize = 8;

/// Kernels with no matrix instruction and no wave size assumed.
pub struct Portable;

impl Portable {
    /// See [`Kernels::matmul`](crate::Kernels::matmul).
    pub fn matmul(shape: &MatmulShape, set: &mut KernelSet) -> Box<dyn MatmulKernels> {
        let kernel =
            Fixed::new(shape.skeleton(Kernel::new("matmul_portable")).constant("ROWS", MATMUL_ROWS), THREADS, set);
        Box::new(Matmul(kernel))
    }

    /// See [`Kernels::attention`](crate::Kernels::attention).
    pub fn attention(shape: AttentionShape, set: &mut KernelSet) -> Box<dyn AttentionKernels> {
        let attend = Fixed::new(shape.kernel("attention_portable"), THREADS, set);
        Box::new(Attention { store: CacheStore::new(shape, 1, set), attend, heads: shape.heads })
    }
}

struct Matmul(Fixed);

impl MatmulKernels for Matmul {
    fn launch(&self, mut args: MatmulArgs, _: Option<Preparation>, _: &Context) -> Launch {
        let strips = args.assign_units(args.parts.map(|part| part.matrix.strips as usize));
        self.0.launch([strips, (args.x.rows as usize).div_ceil(MATMUL_ROWS)], args)
    }
}

struct Attention {
    store: CacheStore,
    attend: Fixed,
    heads: usize,
}

impl AttentionKernels for Attention {
    fn launches(&self, args: AttentionArgs, _: &AttentionWork, _: &Context) -> Vec<Launch> {
        vec![self.store.launch(args), self.attend.launch([args.output.rows as usize, self.heads], args)]
    }
}
