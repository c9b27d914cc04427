//! The AMD backend: the HIP runtime and hipRTC of ROCm 5.2 to 7, loaded at run time. It needs no other part of ROCm.

mod driver;
mod hiprtc;
mod kernels;
mod runtime;
mod target;

use std::{path::PathBuf, sync::Arc};

pub use castiron_gpu::DeviceInfo;
use castiron_gpu::{GpuBackend, KernelCache, Sources};
use castiron_graph::{CacheType, Graph, Result};
use include_dir::{Dir, include_dir};

use crate::{
    driver::HipDriver,
    hiprtc::{Hiprtc, HiprtcCompiler},
    runtime::Runtime,
    target::Target,
};

static KERNEL_FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/kernels");

/// Where the runtime and kernels come from, and which kernels may be used.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// HIP runtimes, best first. The first that loads is used.
    pub runtime: Vec<PathBuf>,
    /// hipRTC libraries, best first. The first that loads and knows the architecture is used, and only for kernels that
    /// are not in the cache.
    pub hiprtc: Vec<PathBuf>,
    /// The folder of compiled kernels. It may be read-only.
    pub cache: Option<PathBuf>,
    /// With `portable`, uses no matrix instruction.
    pub tier: Option<String>,
}

/// The first of `options.runtime` that loads, with its version.
pub fn find_runtime(options: &Options) -> Result<(PathBuf, (u32, u32))> {
    Runtime::first_of(&options.runtime).map(|runtime| (runtime.path, runtime.version))
}

/// The first of `options.hiprtc` that loads, and knows the architecture if one is given.
pub fn find_hiprtc(architecture: Option<&str>, options: &Options) -> Result<PathBuf> {
    Hiprtc::first_of(&options.hiprtc, architecture).map(|hiprtc| hiprtc.path)
}

/// The GPUs in the runtime's order. An error if there is no runtime that can be used.
pub fn devices(options: &Options) -> Result<Vec<DeviceInfo>> {
    Runtime::first_of(&options.runtime)?.devices()
}

/// Opens the GPU at `index` of [`devices`].
pub fn open(index: usize, options: &Options) -> Result<GpuBackend> {
    let runtime = Runtime::first_of(&options.runtime)?;
    let device = DeviceInfo::usable(runtime.devices()?, "hip", index)?;
    let target = Target::new(&device.architecture, options.tier.as_deref())?;
    let driver = Arc::new(HipDriver::new(runtime.api, index, device));
    Ok(GpuBackend { driver, cache: kernel_cache(target, options), kernels: Box::new(target) })
}

/// Compiles the graphs' kernels for an architecture into `options.cache`, with no GPU. Gives their number.
pub fn compile(target: &str, graphs: &[(Graph, CacheType)], options: &Options) -> Result<usize> {
    let target = Target::new(target, options.tier.as_deref())?;
    kernel_cache(target, options).store_for(graphs, &target)
}

/// The compiler for an architecture, behind `options.cache`, for kernels of the caller's own.
pub fn compiler(target: &str, options: &Options) -> Result<KernelCache> {
    Ok(kernel_cache(Target::new(target, options.tier.as_deref())?, options))
}

fn kernel_cache(target: Target, options: &Options) -> KernelCache {
    let compiler = HiprtcCompiler::new(target, options.hiprtc.clone());
    KernelCache::new(Box::new(compiler), Sources::new(&KERNEL_FILES, ""), options.cache.clone())
}
