//! NVIDIA's side of a machine: its GPUs, and NVRTC, which compiles their kernels.

use std::{
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
};

pub use castiron_cuda::driver_version;
use castiron_gpu::{Driver, nccl::Nccl};
use castiron_graph::Graph;

pub use crate::environment::kernel_cache;
use crate::{
    CacheType, DeviceChoice, Error, Options, Result, environment,
    gpus::{self, Gpus},
};

/// An NVRTC library that loads and suits the driver.
#[derive(Clone, Debug)]
pub struct Nvrtc {
    /// Its file.
    pub path: PathBuf,
    /// Its CUDA version, as `(major, minor)`.
    pub version: (u32, u32),
}

impl Nvrtc {
    /// The one that would compile kernels here.
    pub fn find() -> Result<Self> {
        Self::first_of(environment::nvrtc_libraries())
    }

    /// Has pip install NVIDIA's package for CUDA 12 or 13 into castiron's own folder, where [`Self::find`] looks.
    pub fn install(cuda: u32) -> Result<Self> {
        let package = match cuda {
            ..12 => return Err(Error::Install(format!("CUDA {cuda} is too old; update the driver to 525 or later"))),
            12 => "nvidia-cuda-nvrtc-cu12",
            _ => "nvidia-cuda-nvrtc>=13,<14",
        };
        let folder = environment::packages_folder(cuda.min(13))
            .ok_or_else(|| Error::Install("there is no home folder; set XDG_DATA_HOME".into()))?;
        let python = if cfg!(windows) { "python" } else { "python3" };
        let pip = Command::new(python)
            .args(["-m", "pip", "install", "--quiet", "--upgrade", "--only-binary=:all:", "--no-deps", "--target"])
            .arg(&folder)
            .arg(package)
            .stdin(Stdio::null())
            .output()
            .map_err(|cause| {
                Error::Install(format!("{python}: {cause}; install Python with pip, or CUDA's toolkit"))
            })?;
        if !pip.status.success() {
            let log = String::from_utf8_lossy(&pip.stderr);
            let last = log.lines().rfind(|line| !line.is_empty() && !line.starts_with("[notice]"));
            return Err(Error::Install(format!("pip failed: {}", last.unwrap_or("it gave no reason"))));
        }
        Self::first_of(environment::nvrtc_in_packages(&folder))
    }

    fn first_of(nvrtc: Vec<PathBuf>) -> Result<Self> {
        let (path, version) = castiron_cuda::find_nvrtc(&castiron_cuda::Options { nvrtc, ..Default::default() })?;
        Ok(Self { path, version })
    }
}

/// Compiles the graphs' kernels for an architecture such as `sm_90a` into the kernel cache, with no GPU. Gives their
/// number. Where that cache is shipped, a driver is all that those graphs need.
pub fn compile(target: &str, graphs: &[(Graph, CacheType)], options: &Options) -> Result<usize> {
    gpus::require_cache(options)?;
    Ok(castiron_cuda::compile(target, graphs, &backend_options(options))?)
}

pub(crate) fn backend_options(options: &Options) -> castiron_cuda::Options {
    castiron_cuda::Options {
        nvrtc: environment::nvrtc_libraries(),
        cache: gpus::cache_folder(options),
        tier: options.gpu_tier.clone(),
    }
}

pub(crate) fn nccl() -> Result<Nccl> {
    let advice = "install it, as with `pip install nvidia-nccl-cu13` (or -cu12), or set CASTIRON_NCCL";
    Ok(Nccl::first_of(&environment::nccl_libraries(), "NCCL", advice)?)
}

/// It shares its context with every other driver of that GPU.
pub(crate) fn driver(index: usize, options: &Options) -> Result<Arc<dyn Driver>> {
    Ok(castiron_cuda::open(index, &backend_options(options))?.driver)
}

/// Nothing if there is no driver.
pub(crate) fn gpus() -> Option<Gpus> {
    driver_version()?;
    Some(Gpus { driver: "NVIDIA driver", id: DeviceChoice::Cuda, found: castiron_cuda::devices() })
}
