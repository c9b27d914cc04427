//! How a model is loaded.

use std::path::PathBuf;

use crate::{CacheType, DeviceChoice, InstructionSet, Ranks, WeightType};

/// How a model is loaded. Write `Options { context, ..Options::default() }`, as more fields will come.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where it runs. What a GPU has no room for runs on the CPU, or with `Auto` first on that vendor's other GPUs.
    pub device: DeviceChoice,
    /// Further GPUs to spread the layers over.
    pub more_devices: Vec<DeviceChoice>,
    /// The most bytes that the model takes of each GPU, the driver's own share included. By default, all that is free.
    pub gpu_memory: Option<u64>,
    /// Cuts every layer among the ranks of a job, each with one GPU. Ranks other than 0 [`follow`](crate::follow).
    pub ranks: Option<Ranks>,
    /// Threads of the CPU backend. By default, one for each physical core.
    pub threads: Option<usize>,
    /// Uses no more of the CPU than this instruction set. By default, the best that it has.
    pub cpu_tier: Option<InstructionSet>,
    /// Uses no more of the GPU than an older architecture has, such as `sm_80`, or with `portable` only the kernels
    /// that any GPU can run.
    pub gpu_tier: Option<String>,
    /// The folder of compiled kernels. By default `CASTIRON_KERNEL_CACHE`, or one in the user's cache folder.
    pub kernel_cache: Option<PathBuf>,
    /// Quantizes float weights as they load, in the mix that is named after this type: see [`mix_named`](crate::mix_named).
    pub quantize: Option<WeightType>,
    /// The most positions in one sequence. By default what the model was trained on, or as few as 4,096 if memory
    /// is short.
    pub context: Option<usize>,
    /// The most sequences that run at once; others wait. Up to 16, each gives the same bits as it would alone.
    /// Fewer run if the cache has no room for so many windows or recurrent states.
    pub max_sequences: usize,
    /// The size of the cache that they share, recurrent states included. By default half of the memory that the
    /// weights leave, and never more than they could use.
    pub cache_bytes: Option<u64>,
    /// How the cache stores keys and values.
    pub cache_type: CacheType,
    /// The most prompt tokens in a step. By default 2,048 on a GPU, or 4,096 for a model with experts, and 512 on the
    /// CPU, or 192 for weights under 256 MiB.
    pub batch: Option<usize>,
    /// Rows of logits to make room for, so that [`Sequence::logits`](crate::Sequence::logits) gets that many from
    /// each step. There is always room for `max_sequences`, and for 16.
    pub logit_rows: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: DeviceChoice::Auto,
            more_devices: Vec::new(),
            gpu_memory: None,
            ranks: None,
            threads: None,
            cpu_tier: None,
            gpu_tier: None,
            kernel_cache: None,
            quantize: None,
            context: None,
            max_sequences: 16,
            cache_bytes: None,
            cache_type: CacheType::default(),
            batch: None,
            logit_rows: 0,
        }
    }
}
