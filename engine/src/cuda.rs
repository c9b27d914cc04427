//! NVIDIA's side of a machine: its GPUs, and NVRTC, which compiles their kernels.

use std::{path::PathBuf, sync::Arc};

pub use castiron_cuda::driver_version;
use castiron_gpu::{Driver, nccl::Nccl};
use castiron_graph::Graph;

pub use crate::environment::kernel_cache;
use crate::{
    CacheType, DeviceChoice, Options, Result, environment,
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
        let (path, version) = castiron_cuda::find_nvrtc(&backend_options(&Options::default()))?;
        Ok(Self { path, version })
    }

    /// Has pip install NVIDIA's package for CUDA 12 or 13 into castiron's own folder, where [`Self::find`] looks.
    pub fn install(cuda: u32) -> Result<Self> {
        Self::install_with_progress(cuda, |_| {})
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
