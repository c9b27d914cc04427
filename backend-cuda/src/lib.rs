//! The NVIDIA backend: the driver, NVRTC, and the kernels that only NVIDIA can run.

use std::{path::PathBuf, sync::Arc};

use castiron_graph::{Backend, CacheType, Error, Graph, Result};

/// Where kernels come from, and which of them may be used.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// NVRTC libraries, best first. The first that loads and suits the driver is used, and only for kernels that are
    /// not in the cache. If none does, compiling a plan fails with [`Error::Device`], which says so.
    pub nvrtc: Vec<PathBuf>,
    /// The folder of compiled kernels. It may be read-only.
    pub cache: Option<PathBuf>,
    /// Uses no more features or shared memory than this architecture has (`sm_75`, `sm_80`, `sm_89`), or with
    /// `portable` only the kernels that any GPU can run.
    pub tier: Option<String>,
}

/// An NVIDIA GPU.
#[derive(Clone, Debug)]
pub struct Device {
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    /// Such as `sm_90a`.
    pub architecture: String,
    /// Bytes installed.
    pub memory: u64,
    /// Why it cannot be used, and what to do.
    pub problem: Option<String>,
}

/// The newest CUDA version that the driver supports, as `(major, minor)`. `None` if there is no driver.
pub fn driver_version() -> Option<(u32, u32)> {
    None
}

/// The GPUs in the driver's order. Empty if there is no driver, and an error if the driver cannot be used.
pub fn devices() -> Result<Vec<Device>> {
    Ok(Vec::new())
}

/// The first of `options.nvrtc` that loads and suits the driver, with its version.
pub fn find_nvrtc(_options: &Options) -> Result<(PathBuf, (u32, u32))> {
    Err(Error::Device("no NVRTC".into()))
}

/// Opens the GPU at `index` of [`devices`].
pub fn open(_index: usize, _options: &Options) -> Result<Arc<dyn Backend>> {
    Err(Error::Device("no NVIDIA driver".into()))
}

/// Compiles the graphs' kernels for an architecture into `options.cache`, with no GPU. Gives their number.
pub fn compile(_target: &str, _graphs: &[(Graph, CacheType)], _options: &Options) -> Result<usize> {
    Err(Error::Device("no NVRTC".into()))
}
