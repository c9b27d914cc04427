//! `castiron devices`, `compile` and `setup`

use std::path::PathBuf;

use castiron::{
    Options,
    cuda::{self, Nvrtc},
    hip,
};

use crate::{
    Result,
    check::Selection,
    loading::{self, TypeArgs},
    terminal,
};

pub fn devices() -> Result {
    for device in castiron::devices()? {
        let memory = device.memory.map(|bytes| format!(", {:.1} GiB", bytes as f64 / f64::from(1 << 30)));
        terminal::line(format_args!("{:<8}{}{}", device.id.to_string(), device.name, memory.unwrap_or_default()));
        if let Some(problem) = device.problem {
            terminal::line(format_args!("        {problem}"));
        }
    }
    match cuda::driver_version() {
        Some((major, minor)) => terminal::line(format_args!("\nNVIDIA driver for CUDA {major}.{minor}")),
        None => terminal::line("\nNo NVIDIA driver"),
    }
    Nvrtc::find().into_iter().for_each(describe);
    match hip::Runtime::find() {
        Ok(hip::Runtime { path, version: (major, minor) }) => {
            terminal::line(format_args!("HIP runtime {major}.{minor} at {}", path.display()));
        }
        Err(_) => terminal::line("No HIP runtime"),
    }
    if let Ok(path) = hip::find_hiprtc(None) {
        terminal::line(format_args!("hipRTC at {}", path.display()));
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct CompileArgs {
    /// A model, named as for `run` [default: the cases of `check`]
    #[arg(conflicts_with_all = ["filter", "share"])]
    model: Option<PathBuf>,
    /// GPU architectures: sm_75, sm_80, sm_89, sm_90a, sm_120, gfx942, gfx1100 and so on
    #[arg(long, required = true, value_name = "TARGET,..", value_delimiter = ',')]
    target: Vec<String>,
    #[command(flatten)]
    selection: Selection,
    /// A folder to ship, and to name in CASTIRON_KERNEL_CACHE there [default: the kernel cache]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Compile the kernels that this --gpu-tier would use
    #[arg(long, value_name = "TIER")]
    gpu_tier: Option<String>,
    #[command(flatten)]
    types: TypeArgs,
}

pub fn compile(args: CompileArgs) -> Result {
    let (kernel_cache, TypeArgs { quantize, cache_type }) = (args.out.or_else(cuda::kernel_cache), args.types);
    let options = Options { kernel_cache, gpu_tier: args.gpu_tier, quantize, ..Options::default() };
    let graphs = match args.model {
        Some(model) => vec![(castiron::load_graph(model, &options, loading::progress())?, cache_type)],
        None => castiron_bench::check::graphs(&args.selection.cases(false)?)?,
    };
    for target in args.target {
        let target = target.to_ascii_lowercase();
        let compile = if target.starts_with("gfx") { hip::compile } else { cuda::compile };
        let busy = terminal::spinner(format!("compiling for {target}"));
        let count = compile(&target, &graphs, &options)?;
        drop(busy);
        let folder = options.kernel_cache.clone().unwrap_or_default();
        terminal::line(format_args!("{count} kernels for {target} are in {}", folder.display()));
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct SetupArgs {
    /// Install it for this major version of CUDA, 12 or 13, whatever this machine has
    #[arg(long, value_name = "VERSION", value_parser = clap::value_parser!(u32).range(12..=13))]
    cuda: Option<u32>,
}

pub fn setup(args: SetupArgs) -> Result {
    let Some(version) = args.cuda.or(cuda::driver_version().map(|(major, _)| major)) else {
        terminal::line("No NVIDIA driver, so nothing to install. To compile for other machines, add --cuda 12 or 13.");
        return Ok(());
    };
    describe(match Nvrtc::find() {
        Ok(found) if args.cuda.is_none() => found,
        _ => {
            terminal::note(format_args!("installing NVIDIA's NVRTC for CUDA {version} with pip"));
            Nvrtc::install_with_progress(version, loading::progress())?
        }
    });
    Ok(())
}

fn describe(Nvrtc { path, version: (major, minor) }: Nvrtc) {
    terminal::line(format_args!("NVRTC {major}.{minor} at {}", path.display()));
}
