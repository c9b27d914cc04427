//! AMD's side of a machine: the HIP runtime, its GPUs, and hipRTC, which compiles their kernels.

use std::{cmp::Reverse, path::PathBuf, sync::Arc};

use castiron_gpu::{Driver, nccl::Nccl};
use castiron_graph::Graph;

use crate::{
    CacheType, DeviceChoice, Error, Options, Result, environment,
    gpus::{self, Gpus},
};

/// A HIP runtime that loads.
#[derive(Clone, Debug)]
pub struct Runtime {
    /// Its file.
    pub path: PathBuf,
    /// Its version, as `(major, minor)`.
    pub version: (u32, u32),
}

impl Runtime {
    /// The one that would run kernels here.
    pub fn find() -> Result<Self> {
        let (path, version) = castiron_hip::find_runtime(&backend_options(&Options::default()))?;
        Ok(Self { path, version })
    }
}

/// The hipRTC library that would compile kernels here, for an architecture such as `gfx1100` if one is given.
pub fn find_hiprtc(architecture: Option<&str>) -> Result<PathBuf> {
    Ok(castiron_hip::find_hiprtc(architecture, &backend_options(&Options::default()))?)
}

/// Compiles the graphs' kernels for an architecture such as `gfx1100` into the kernel cache, with no GPU. Gives their
/// number. Where that cache is shipped, those graphs need the runtime and no hipRTC.
pub fn compile(target: &str, graphs: &[(Graph, CacheType)], options: &Options) -> Result<usize> {
    gpus::require_cache(options)?;
    Ok(castiron_hip::compile(target, graphs, &backend_options(options))?)
}

pub(crate) fn backend_options(options: &Options) -> castiron_hip::Options {
    castiron_hip::Options {
        runtime: environment::hip_runtimes(),
        hiprtc: environment::hiprtc_libraries(),
        cache: gpus::cache_folder(options),
        tier: options.gpu_tier.clone(),
    }
}

pub(crate) fn rccl() -> Result<Nccl> {
    Ok(Nccl::first_of(&environment::rccl_libraries(), "RCCL", "install ROCm's rccl package, or set CASTIRON_RCCL")?)
}

pub(crate) fn driver(index: usize, options: &Options) -> Result<Arc<dyn Driver>> {
    Ok(castiron_hip::open(index, &backend_options(options))?.driver)
}

/// Nothing if no runtime is installed or named.
pub(crate) fn gpus() -> Option<Gpus> {
    let options = Some(backend_options(&Options::default())).filter(|options| !options.runtime.is_empty())?;
    Some(Gpus { driver: "HIP runtime", id: DeviceChoice::Hip, found: castiron_hip::devices(&options) })
}

pub(crate) fn no_runtime() -> String {
    Runtime::find().err().map(|error| error.to_string()).unwrap_or_default()
}

pub(crate) fn compiler_problem(architecture: &str) -> Option<Error> {
    find_hiprtc(Some(architecture)).err()
}

/// The usable GPU with the most compute units, since a processor's own small one may come first. A runtime with no GPU
/// is not worth a notice: many packages install one.
pub(crate) fn best_gpu() -> Result<Option<usize>, String> {
    let Some(gpus) = gpus() else { return Ok(None) };
    let mut by_size: Vec<_> = gpus.found.as_ref().map_err(ToString::to_string)?.iter().enumerate().collect();
    by_size.sort_by_key(|(_, gpu)| Reverse(gpu.multiprocessors));
    let mut first_problem = None;
    for (index, gpu) in by_size {
        match gpus.check(index).err().or_else(|| compiler_problem(&gpu.architecture).map(|error| error.to_string())) {
            None => return Ok(Some(index)),
            problem => first_problem = first_problem.or(problem),
        }
    }
    first_problem.map_or(Ok(None), Err)
}
