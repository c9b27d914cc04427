//! Lays out launches of `attention_portable.cu`.

use super::Portable;
use crate::{
    AttentionKernels, AttentionShape, AttentionWork, CacheStore, Context, KernelSet, Launch, args::AttentionArgs,
    kernels::Fixed,
};

const THREADS: usize = 128;

impl Portable {
    /// See [`Kernels::attention`](crate::Kernels::attention).
    pub fn attention(shape: AttentionShape, set: &mut KernelSet) -> Box<dyn AttentionKernels> {
        let attend = Fixed::new(shape.kernel("attention_portable"), THREADS, set);
        Box::new(Attention { store: CacheStore::new(shape, 1, set), attend, heads: shape.heads })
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
