//! What all attention kernels share: the cache's layout, which `kernels/cache.cuh` describes, and a step's work.

use castiron_graph::{Attention, CacheType, Error, Limits, PAGE_POSITIONS, Result};

use crate::{
    Context, Kernel, KernelSet, Launch, SpanInfo,
    args::{AttentionArgs, QueryBlock, Split},
    kernels::Fixed,
};

const WIDEST_HEAD: usize = 1024;

/// All that selects attention's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionShape {
    /// Query heads.
    pub heads: usize,
    /// Key heads.
    pub kv_heads: usize,
    /// The width of a head.
    pub head_dim: usize,
    /// The most positions that a row sees.
    pub window: Option<usize>,
    /// How keys and values are stored.
    pub cache_type: CacheType,
}

impl AttentionShape {
    pub(crate) fn new(Attention { heads, kv_heads, head_dim, window, .. }: Attention, cache_type: CacheType) -> Self {
        Self { heads, kv_heads, head_dim, window, cache_type }
    }

    pub(crate) fn check(&self, scale: f32) -> Result<()> {
        if self.head_dim.is_multiple_of(2) && self.head_dim <= WIDEST_HEAD && self.heads < 1 << 16 && scale > 0.0 {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "attention has {} heads of {} and a scale of {scale}, but a GPU needs fewer than 65,536 heads, an even size \
             of at most {WIDEST_HEAD}, and a positive scale",
            self.heads, self.head_dim
        )))
    }

    /// Query heads for each key head.
    pub fn group_heads(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The width of a head in the cache.
    pub fn padded_dim(&self) -> usize {
        self.head_dim.next_power_of_two().max(64)
    }

    /// The size of one page of one layer.
    pub(crate) fn page_bytes(&self) -> usize {
        let elements = 2 * self.kv_heads * PAGE_POSITIONS * self.padded_dim();
        if self.cache_type == CacheType::Q8_0 { elements + elements / 16 } else { elements * 2 }
    }

    /// A kernel with the constants of `cache.cuh`.
    pub fn kernel(&self, file: &'static str) -> Kernel {
        let cache = match self.cache_type {
            CacheType::F16 => "FloatCache<f16x2>",
            CacheType::Bf16 => "FloatCache<bf16x2>",
            CacheType::Q8_0 => "Q8Cache",
        };
        Kernel::new(file)
            .label(self.cache_type)
            .label(self.head_dim)
            .constant("HEADS", self.heads)
            .constant("KV_HEADS", self.kv_heads)
            .constant("HEAD_DIM", self.head_dim)
            .constant("PADDED_DIM", self.padded_dim())
            .line(format_args!("#define CACHE {cache}"))
    }
}

/// The kernels of one shape of attention.
pub trait AttentionKernels: Send + Sync {
    /// Adds a span's splits or query blocks.
    fn divide(&self, _span: SpanInfo, _multiprocessors: usize, _work: &mut AttentionWork) {}

    /// What a split needs of [`Context::scratch`].
    fn split_bytes(&self) -> usize {
        0
    }

    /// The launches of a step. If all its spans have one row, they may not depend on `work` in any other way.
    fn launches(&self, args: AttentionArgs, work: &AttentionWork, context: &Context) -> Vec<Launch>;
}

impl dyn AttentionKernels {
    /// The most splits in a step. Longer sequences never have fewer.
    pub(crate) fn most_splits(&self, limits: &Limits, multiprocessors: usize) -> usize {
        let (position, mut work) = (limits.context.next_multiple_of(PAGE_POSITIONS) - 1, AttentionWork::default());
        self.divide(SpanInfo { rows: 1, position, ..SpanInfo::default() }, multiprocessors, &mut work);
        limits.sequences.min(limits.rows) * work.splits.len()
    }
}

/// A step's attention, divided among blocks.
#[derive(Clone, Default)]
pub struct AttentionWork {
    /// Of the spans with one row.
    pub splits: Vec<Split>,
    /// Of the other spans.
    pub query_blocks: Vec<QueryBlock>,
}

/// The kernel that stores keys and values ahead of attention.
pub struct CacheStore(Fixed);

impl CacheStore {
    /// It leaves out spans of fewer than `fewest_rows`.
    pub fn new(shape: AttentionShape, fewest_rows: usize, set: &mut KernelSet) -> Self {
        Self(Fixed::new(shape.kernel("cache_store").constant("FEWEST_ROWS", fewest_rows), 256, set))
    }

    /// Its launch for a step.
    pub fn launch(&self, args: AttentionArgs) -> Launch {
        self.0.launch([args.output.rows as usize, 1], args)
    }
}
