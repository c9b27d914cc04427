//! The NVIDIA backend: the driver, NVRTC, and the kernels that only NVIDIA can run.

mod args;
mod attention;
mod delta_net;
mod devices;
mod driver;
mod kernels;
mod nvrtc;
mod stream;
mod target;
mod tiled;

use std::{path::PathBuf, sync::Arc};

pub use castiron_gpu::DeviceInfo as Device;
use castiron_gpu::{GpuBackend, KernelCache, Sources};
use castiron_graph::{CacheType, Graph, Result};
pub use devices::{devices, driver_version};
use include_dir::{Dir, include_dir};

use crate::{driver::CudaDriver, nvrtc::NvrtcCompiler, target::Target};

static KERNEL_FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/kernels");

/// Where kernels come from, and which of them may be used.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// NVRTC libraries, best first. The first that loads and suits the driver is used, and only for kernels that are
    /// not in the cache. If none does, compiling a plan fails with an error, which says so.
    pub nvrtc: Vec<PathBuf>,
    /// The folder of compiled kernels. It may be read-only.
    pub cache: Option<PathBuf>,
    /// Uses no more features or shared memory than this architecture has (`sm_75`, `sm_80`, `sm_89`), or with
    /// `portable` only the kernels that any GPU can run.
    pub tier: Option<String>,
}

/// The first of `options.nvrtc` that loads and suits the driver, with its version.
pub fn find_nvrtc(options: &Options) -> Result<(PathBuf, (u32, u32))> {
    nvrtc::Nvrtc::first_of(&options.nvrtc, driver_version(), None).map(|nvrtc| (nvrtc.path, nvrtc.version))
}

/// Opens the GPU at `index` of [`devices`].
pub fn open(index: usize, options: &Options) -> Result<GpuBackend> {
    let device = Device::usable(devices()?, "cuda", index)?;
    let target = Target::new(&device.architecture, options.tier.as_deref())?;
    let driver = Arc::new(CudaDriver::open(index, device, target.starts_early())?);
    Ok(GpuBackend { driver, cache: kernel_cache(target, options, driver_version()), kernels: Box::new(target) })
}

/// Compiles the graphs' kernels for an architecture into `options.cache`, with no GPU. Gives their number.
pub fn compile(target: &str, graphs: &[(Graph, CacheType)], options: &Options) -> Result<usize> {
    let target = Target::new(target, options.tier.as_deref())?;
    kernel_cache(target, options, None).store_for(graphs, &target)
}

fn kernel_cache(target: Target, options: &Options, driver: Option<(u32, u32)>) -> KernelCache {
    let compiler = NvrtcCompiler::new(target, options.nvrtc.clone(), driver);
    let declarations = format!("constexpr int RING_SLOTS = {};\n{}", args::RING_SLOTS, args::declarations());
    KernelCache::new(Box::new(compiler), Sources::new(&KERNEL_FILES, &declarations), options.cache.clone())
}
