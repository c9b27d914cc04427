//! AMD's run-time compiler, loaded by path when a kernel is first missing from the cache.

use std::{
    ffi::{CStr, c_char},
    panic,
    path::{Path, PathBuf},
    ptr,
    sync::OnceLock,
    thread,
};

use castiron_gpu::{
    Compiler, Kernel, Sources, call_library,
    rtc::{self, Rtc},
};
use castiron_graph::{Error, Result};
use libloading::Library;

use crate::{runtime::open_library, target::Target};

/// The library that hipRTC compiles with.
const COMGR_NAMES: [&str; 2] = ["libamd_comgr.so.3", "libamd_comgr.so.2"];
/// Clang runs on the caller's thread, and expects a main thread's stack.
const STACK_BYTES: usize = 16 << 20;

pub(crate) struct Hiprtc {
    pub(crate) path: PathBuf,
    library: &'static Library,
}

impl Hiprtc {
    /// The first that loads and knows the architecture. One that was asked for any other would end the process.
    pub(crate) fn first_of(paths: &[PathBuf], architecture: Option<&str>) -> Result<Self> {
        rtc::first_usable(paths, |path| Self::open(path, architecture)).map_err(|problem| {
            Error::Device(format!(
                "found no usable hipRTC, AMD's kernel compiler{problem}; install a recent ROCm, set CASTIRON_HIPRTC, or use `--device cpu`"
            ))
        })
    }

    fn open(path: &Path, architecture: Option<&str>) -> Result<Self, String> {
        let library = open_library(path)?;
        let (mut major, mut minor) = (0, 0);
        call_library!(library, "hiprtcVersion", (&raw mut major => *mut i32, &raw mut minor => *mut i32))?;
        // Some link to comgr. Others open it by name later, and get the first of that name that the process loaded.
        let beside = COMGR_NAMES.into_iter().filter(|name| open_library(&path.with_file_name(name)).is_ok());
        let by_name = beside.chain(COMGR_NAMES).filter_map(|name| open_library(name.as_ref()).ok());
        let mut candidates = [library].into_iter().chain(by_name);
        let known = candidates.find_map(|comgr| architectures(comgr).ok()).ok_or("it lacks libamd_comgr")?;
        match architecture {
            Some(wanted) if !known.iter().any(|name| name == wanted) => Err(format!("it does not know {wanted}")),
            _ => Ok(Self { path: path.into(), library }),
        }
    }
}

/// comgr's names are such as `amdgcn-amd-amdhsa--gfx90a`.
fn architectures(comgr: &Library) -> Result<Vec<String>, String> {
    let mut count = 0;
    call_library!(comgr, "amd_comgr_get_isa_count", (&raw mut count => *mut usize))?;
    let architecture = |index| {
        let mut name = ptr::null();
        call_library!(comgr, "amd_comgr_get_isa_name", (index => usize, &raw mut name => *mut *const c_char))?;
        // SAFETY: having succeeded, comgr has pointed it at a static string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        Ok(name.rsplit("--").next().unwrap_or_default().to_owned())
    };
    (0..count).map(architecture).collect()
}

pub(crate) struct HiprtcCompiler {
    target: Target,
    paths: Vec<PathBuf>,
    hiprtc: OnceLock<Result<Hiprtc>>,
}

impl HiprtcCompiler {
    pub(crate) fn new(target: Target, paths: Vec<PathBuf>) -> Self {
        Self { target, paths, hiprtc: OnceLock::new() }
    }
}

impl Compiler for HiprtcCompiler {
    fn options(&self) -> Vec<String> {
        vec![
            format!("--offload-arch={}", self.target),
            format!("-DAMD_WAVE={}", self.target.wave()),
            format!("-DAMD_HAS_DOT={}", u8::from(self.target.has_dot())),
            format!("-DAMD_MATRIX={}", self.target.matrix as u8),
            "-std=c++17".into(),
            "-O3".into(),
            // Only within an expression, so that the same text has the same bits in every kernel.
            "-ffp-contract=on".into(),
            "-fno-strict-aliasing".into(),
            "-Wno-c++11-narrowing".into(),
        ]
    }

    fn compile(&self, kernel: &Kernel, sources: &Sources) -> Result<Vec<u8>> {
        let find = || Hiprtc::first_of(&self.paths, Some(&self.target.to_string()));
        let library = self.hiprtc.get_or_init(find).as_ref().map_err(Clone::clone)?.library;
        let compile = || Rtc { library, prefix: "hiprtc", binary: "Code" }.compile(kernel, sources, &self.options());
        thread::scope(|scope| {
            let compiling = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            compiling.map_err(|error| error.to_string())?.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
        .map_err(|problem| Error::Device(format!("hipRTC cannot compile {}: {problem}", kernel.name())))
    }
}
