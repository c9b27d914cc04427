//! What all attention kernels share: the cache's layout, which `kernels/cache.cuh` describes, and a step's work.

mod flash;

use castiron_graph::{
    Attention, CacheType, EXACT_ROWS, Error, Limits, PAGE_POSITIONS, Result,
    fusion::{AttentionStage, Keys},
};
pub use flash::{DecodeKernel, FlashAttention, PromptKernel};

use crate::{
    Context, Kernel, Launch, SpanInfo,
    args::{AttentionArgs, QueryBlock, Split},
    program::RopeShape,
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
    /// What its kernels do beside plain attention.
    pub extras: AttentionExtras,
}

/// The features that are constants of the kernels, so that a model pays only for its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AttentionExtras {
    shares_cache: bool,
    rope: RopeShape,
    /// Of queries, keys and values.
    norms: [bool; 3],
    sharpening: bool,
    soft_cap: bool,
    sinks: bool,
    gate: bool,
}

impl AttentionExtras {
    pub(crate) fn of(stage: &AttentionStage, rope: RopeShape) -> Self {
        Self {
            shares_cache: matches!(stage.keys, Keys::Shared(_)),
            rope,
            norms: stage.norms.each_ref().map(Option::is_some),
            sharpening: stage.shape.sharpening.is_some(),
            soft_cap: stage.shape.soft_cap.is_some(),
            sinks: stage.sinks.is_some(),
            gate: stage.gate.is_some(),
        }
    }
}

impl AttentionShape {
    /// With no extras.
    pub fn new(Attention { heads, kv_heads, head_dim, window, .. }: Attention, cache_type: CacheType) -> Self {
        Self { heads, kv_heads, head_dim, window, cache_type, extras: AttentionExtras::default() }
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

    /// The shared memory in which `split.cuh` stages so many queries, their gates, a key and a value.
    pub fn staged_bytes(&self, queries: usize) -> usize {
        let gates = if self.extras.gate { queries.min(self.group_heads()) * self.head_dim } else { 0 };
        (queries + 2) * self.padded_dim() * size_of::<u16>() + gates * size_of::<f32>()
    }

    /// A kernel with the constants of `cache.cuh` and `heads.cuh`.
    pub fn kernel(&self, file: &'static str) -> Kernel {
        let cache = match self.cache_type {
            CacheType::F16 => "FloatCache<f16x2>",
            CacheType::Bf16 => "FloatCache<bf16x2>",
            CacheType::Q8_0 => "Q8Cache",
        };
        let AttentionExtras { shares_cache, rope, norms, sharpening, soft_cap, sinks, gate } = self.extras;
        Kernel::new(file)
            .label(self.cache_type)
            .label(self.head_dim)
            .constant("HEADS", self.heads)
            .constant("KV_HEADS", self.kv_heads)
            .constant("HEAD_DIM", self.head_dim)
            .constant("PADDED_DIM", self.padded_dim())
            .constant("WINDOW", self.window.map_or(0, |window| window.min(i32::MAX as usize)))
            .constant("SHARES_CACHE", shares_cache.into())
            .constant("HAS_QUERY_NORM", norms[0].into())
            .constant("HAS_KEY_NORM", norms[1].into())
            .constant("HAS_VALUE_NORM", norms[2].into())
            .constant("HAS_SHARPENING", sharpening.into())
            .constant("HAS_SOFT_CAP", soft_cap.into())
            .constant("HAS_SINKS", sinks.into())
            .constant("HAS_GATE", gate.into())
            .line(format_args!("#define CACHE {cache}"))
            .line(format_args!("#define ROTARY {rope}"))
    }
}

/// The kernels of one shape of attention.
pub trait AttentionKernels: Send + Sync {
    /// Adds a span's splits or query blocks.
    fn divide(&self, span: SpanInfo, multiprocessors: usize, work: &mut AttentionWork);

    /// What a split needs of [`Context::scratch`].
    fn split_bytes(&self) -> usize;

    /// The launches of a step. If all its spans have one row, they may not depend on `work` in any other way.
    fn launches(&self, args: AttentionArgs, work: &AttentionWork, context: &Context) -> Vec<Launch>;
}

impl dyn AttentionKernels {
    /// The most splits in a step. Longer sequences never have fewer.
    pub(crate) fn most_splits(&self, limits: &Limits, multiprocessors: usize) -> usize {
        let (position, mut work) = (limits.context.next_multiple_of(PAGE_POSITIONS) - 1, AttentionWork::default());
        self.divide(SpanInfo { rows: 1, position, ..SpanInfo::default() }, multiprocessors, &mut work);
        limits.sequences.max(EXACT_ROWS).min(limits.rows) * work.splits.len()
    }
}

/// A step's attention, divided among blocks.
#[derive(Clone, Default)]
pub struct AttentionWork {
    /// Of the spans with one row.
    pub splits: Vec<Split>,
    /// Of the other spans.
    pub query_blocks: Vec<QueryBlock>,
    /// Whether some splits are of rows of a [stepwise](castiron_graph::Span::stepwise) span, and so read what the step
    /// itself stores.
    pub is_stepwise: bool,
}
