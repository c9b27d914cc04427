//! NVIDIA's run-time compiler, loaded by path when a kernel is first missing from the cache.

use std::{
    ffi::c_int,
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use castiron_gpu::{
    Compiler, Kernel, Sources, call_library,
    rtc::{self, Rtc},
};
use castiron_graph::{Error, Result};
use libloading::Library;

use crate::target::{Target, architecture_name};

pub(crate) struct Nvrtc {
    pub(crate) path: PathBuf,
    pub(crate) version: (u32, u32),
    library: Library,
    _builtins: Vec<Library>,
}

impl Nvrtc {
    /// The first that loads, whose output the driver can run, and that knows the architecture.
    pub(crate) fn first_of(paths: &[PathBuf], driver: Option<(u32, u32)>, architecture: Option<u32>) -> Result<Self> {
        let open = |path: &Path| Self::open(path).and_then(|nvrtc| nvrtc.suits(driver, architecture).map(|()| nvrtc));
        rtc::first_usable(paths, open).map_err(|problem| Error::Device(format!(
            "found no usable NVRTC, NVIDIA's kernel compiler{problem}; run `castiron setup`, set CASTIRON_NVRTC, or use `--device cpu`"
        )))
    }

    fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the user named this library, or it has NVRTC's name in a place where NVIDIA installs it.
        let load = |path: &Path| unsafe { rtc::open_library(path) };
        let library = load(path)?;
        let (mut major, mut minor) = (0, 0);
        call_library!(library, "nvrtcVersion", (&raw mut major => *mut c_int, &raw mut minor => *mut c_int))?;
        // NVRTC opens its builtins by name, which fails outside the loader's path unless they are loaded already.
        let neighbours = path.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
        let names = [format!("libnvrtc-builtins.so.{major}.{minor}"), format!("nvrtc-builtins64_{major}{minor}.dll")];
        let builtins = neighbours.filter(|file| names.iter().any(|name| file.file_name() == **name));
        let _builtins = builtins.filter_map(|file| load(&file.path()).ok()).collect();
        Ok(Self { path: path.into(), version: (major as u32, minor as u32), library, _builtins })
    }

    fn suits(&self, driver: Option<(u32, u32)>, architecture: Option<u32>) -> Result<(), String> {
        let (major, minor) = self.version;
        if major < 12 || driver.is_some_and(|(driver, _)| driver < major) {
            return Err(format!("version {major}.{minor} is older than 12 or newer than the driver"));
        }
        let mut count = 0;
        call_library!(self.library, "nvrtcGetNumSupportedArchs", (&raw mut count => *mut c_int))?;
        let mut known = vec![0; count as usize];
        call_library!(self.library, "nvrtcGetSupportedArchs", (known.as_mut_ptr() => *mut c_int))?;
        match architecture {
            Some(wanted) if !known.contains(&(wanted as c_int)) => {
                Err(format!("version {major}.{minor} does not know sm_{wanted}"))
            }
            _ => Ok(()),
        }
    }
}

pub(crate) struct NvrtcCompiler {
    target: Target,
    paths: Vec<PathBuf>,
    driver: Option<(u32, u32)>,
    nvrtc: OnceLock<Result<Nvrtc>>,
}

impl NvrtcCompiler {
    pub(crate) fn new(target: Target, paths: Vec<PathBuf>, driver: Option<(u32, u32)>) -> Self {
        Self { target, paths, driver, nvrtc: OnceLock::new() }
    }
}

impl Compiler for NvrtcCompiler {
    fn options(&self) -> Vec<String> {
        vec![
            format!("--gpu-architecture={}", architecture_name(self.target.architecture)),
            format!("-DTIER={}", self.target.tier),
            format!("-DHAS_WGMMA={}", u8::from(self.target.has_wgmma)),
            "--std=c++17".into(),
            "--device-as-default-execution-space".into(),
            "--ptxas-options=--warn-on-spills".into(),
        ]
    }

    fn compile(&self, kernel: &Kernel, sources: &Sources) -> Result<Vec<u8>> {
        let find = || Nvrtc::first_of(&self.paths, self.driver, Some(self.target.architecture));
        let nvrtc = self.nvrtc.get_or_init(find).as_ref().map_err(Clone::clone)?;
        Rtc { library: &nvrtc.library, prefix: "nvrtc", binary: "CUBIN" }
            .compile(kernel, sources, &self.options())
            .map_err(|problem| Error::Device(format!("NVRTC cannot compile {}: {problem}", kernel.name())))
    }
}
