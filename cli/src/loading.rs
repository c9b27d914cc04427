//! The arguments of every command that opens a device or loads a model.

use std::{num::NonZeroUsize, path::Path};

use castiron::{CacheType, Device, DeviceChoice, InstructionSet, Model, Options, Progress, Stage, WeightType};

use crate::{
    Result,
    ranks::{self, RankArgs},
    terminal,
};

pub const MODEL_HELP: &str = "A GGUF file, a safetensors folder, or a hub id: owner/name or owner/name:QUANT";

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// auto, cpu, cuda[:N] or hip[:N]; or GPUs to spread a model over, such as cuda:0,cuda:1
    #[arg(long, default_value = "auto", value_delimiter = ',', action = clap::ArgAction::Set)]
    device: Vec<DeviceChoice>,
    /// The most memory to use of each GPU, such as 8G or 7500M; the rest of a model runs on the CPU
    #[arg(long, value_name = "SIZE", value_parser = size)]
    gpu_memory: Option<u64>,
    /// CPU threads [default: one for each physical core]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Use no more of the CPU than this instruction set: portable, neon, avx2, avx512 or amx
    #[arg(long, value_name = "TIER")]
    cpu_tier: Option<InstructionSet>,
    /// Use no more of the GPU than an older architecture has: sm_75, sm_80, sm_89 or portable
    #[arg(long, value_name = "TIER")]
    gpu_tier: Option<String>,
}

/// Units are powers of 1,024, as a card's memory is counted.
fn size(text: &str) -> std::result::Result<u64, String> {
    let size = parse_size::Config::new().with_binary().parse_size(text).ok();
    size.filter(|_| text.ends_with(char::is_alphabetic)).ok_or_else(|| "give a size with its unit, such as 8G".into())
}

impl DeviceArgs {
    pub fn open(&self) -> Result<Device> {
        if self.device.len() > 1 {
            return Err("this command runs on one device, not on a list".into());
        }
        let device = Device::open(&self.options())?;
        device.notice().into_iter().for_each(terminal::note);
        Ok(device)
    }

    fn options(&self) -> Options {
        let (threads, gpu_tier) = (self.threads.map(Into::into), self.gpu_tier.clone());
        let (device, more_devices, gpu_memory) = (self.device[0], self.device[1..].to_vec(), self.gpu_memory);
        Options { device, more_devices, gpu_memory, threads, cpu_tier: self.cpu_tier, gpu_tier, ..Options::default() }
    }
}

/// What decides a model's kernels.
#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct TypeArgs {
    /// Quantize float weights as they load: Q8_0, Q6_K, Q5_K_M, Q4_K_M, Q4_0 or IQ4_XS
    #[arg(long, value_name = "TYPE", value_parser = castiron::mix_named)]
    pub quantize: Option<WeightType>,
    /// How keys and values are stored: f16, bf16 or q8_0
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    pub cache_type: CacheType,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct LoadArgs {
    /// The most tokens in a sequence [default: the model's own; for perplexity 512; for bench what it needs]
    #[arg(short, long, value_name = "N")]
    pub context: Option<usize>,
    #[command(flatten)]
    types: TypeArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    pub ranks: RankArgs,
}

impl LoadArgs {
    pub fn options(&self) -> Options {
        let TypeArgs { quantize, cache_type } = self.types;
        let (context, ranks) = (self.context, ranks::of_this_process());
        Options { context, quantize, cache_type, ranks, max_sequences: 1, ..self.device.options() }
    }
}

pub fn load(model: &Path, options: &Options) -> Result<Model> {
    let model = Model::load_with_progress(model, options, progress())?;
    // Building a tokenizer leaves much freed memory, which glibc would keep.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only gives free pages back.
    unsafe {
        libc::malloc_trim(0);
    }
    model.device().notice().into_iter().for_each(terminal::note);
    if model.placement().shares.len() > 1 {
        terminal::note(model.placement());
    }
    Ok(model)
}

pub fn progress() -> impl Fn(Progress) + Send + Sync + 'static {
    let bar = terminal::bar("{bytes}/{total_bytes}");
    move |Progress { stage, done, total, .. }| {
        let doing = match stage {
            Stage::Download => "downloading",
            Stage::Quantize => "quantizing",
            _ => "loading",
        };
        terminal::advance(&bar, doing, done, total);
    }
}
