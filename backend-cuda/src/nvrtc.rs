//! NVIDIA's run-time compiler, loaded by path when a kernel is first missing from the cache.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    fs,
    path::{Path, PathBuf},
    ptr,
    sync::OnceLock,
};

use castiron_gpu::{Compiler, Kernel, Sources};
use castiron_graph::{Error, Result};
use libloading::Library;

use crate::target::{Target, architecture_name};

type Program = *mut c_void;
type Texts = *const *const c_char;

/// Calls the function `name` of the library, whose arguments have the types given.
macro_rules! call {
    ($library:expr, $name:literal($($argument:expr => $type:ty),*)) => {{
        // SAFETY: the types are those of nvrtc.h, and every pointer is to a local that outlives the call.
        let status = unsafe { $library.get::<unsafe extern "C" fn($($type),*) -> c_int>($name).map(|call| call($($argument),*)) };
        match status {
            Ok(0) => Ok(()),
            Ok(status) => Err(format!("{} gave error {status}", $name)),
            Err(_) => Err(format!("it has no {}", $name)),
        }
    }};
}

pub(crate) struct Nvrtc {
    pub(crate) path: PathBuf,
    pub(crate) version: (u32, u32),
    library: Library,
    _builtins: Vec<Library>,
}

impl Nvrtc {
    /// The first that loads, whose output the driver can run, and that knows the architecture.
    pub(crate) fn first_of(paths: &[PathBuf], driver: Option<(u32, u32)>, architecture: Option<u32>) -> Result<Self> {
        let mut first_problem = None;
        for path in paths {
            match Self::open(path).and_then(|nvrtc| nvrtc.suits(driver, architecture).map(|()| nvrtc)) {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(problem) if path.exists() => {
                    first_problem.get_or_insert(format!(" ({}: {problem})", path.display()));
                }
                Err(_) => {}
            }
        }
        Err(Error::Device(format!(
            "found no usable NVRTC, NVIDIA's kernel compiler{}; run `castiron setup`, set CASTIRON_NVRTC, or use `--device cpu`",
            first_problem.unwrap_or_default()
        )))
    }

    fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the user named this library, or it has NVRTC's name in a place where NVIDIA installs it.
        let load = |path: &Path| unsafe { Library::new(path) };
        let library = load(path).map_err(|error| error.to_string())?;
        let (mut major, mut minor) = (0, 0);
        call!(library, "nvrtcVersion"(&raw mut major => *mut c_int, &raw mut minor => *mut c_int))?;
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
        call!(self.library, "nvrtcGetNumSupportedArchs"(&raw mut count => *mut c_int))?;
        let mut known = vec![0; count as usize];
        call!(self.library, "nvrtcGetSupportedArchs"(known.as_mut_ptr() => *mut c_int))?;
        match architecture {
            Some(wanted) if !known.contains(&(wanted as c_int)) => {
                Err(format!("version {major}.{minor} does not know sm_{wanted}"))
            }
            _ => Ok(()),
        }
    }

    /// The cubin and the compiler's log.
    fn compile(&self, kernel: &Kernel, sources: &Sources, options: &[String]) -> Result<(Vec<u8>, String), String> {
        let names = CStrings::new(sources.files().iter().map(|(name, _)| name));
        let texts = CStrings::new(sources.files().iter().map(|(_, text)| text));
        let (main, options) = (CStrings::new([&kernel.text()]), CStrings::new(options));
        let mut program: Program = ptr::null_mut();
        call!(self.library, "nvrtcCreateProgram"(
            &raw mut program => *mut Program, main.pointers[0] => *const c_char, ptr::null() => *const c_char,
            names.count() => c_int, texts.pointers.as_ptr() => Texts, names.pointers.as_ptr() => Texts
        ))?;
        let compiled = call!(self.library, "nvrtcCompileProgram"(
            program => Program, options.count() => c_int, options.pointers.as_ptr() => Texts
        ));
        let outputs = (|| {
            let mut size = 0;
            call!(self.library, "nvrtcGetProgramLogSize"(program => Program, &raw mut size => *mut usize))?;
            let mut log = vec![0u8; size];
            call!(self.library, "nvrtcGetProgramLog"(program => Program, log.as_mut_ptr() => *mut u8))?;
            let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
            compiled.map_err(|problem| format!("{problem}: {log}"))?;
            call!(self.library, "nvrtcGetCUBINSize"(program => Program, &raw mut size => *mut usize))?;
            let mut cubin = vec![0u8; size];
            call!(self.library, "nvrtcGetCUBIN"(program => Program, cubin.as_mut_ptr() => *mut u8))?;
            Ok((cubin, log))
        })();
        call!(self.library, "nvrtcDestroyProgram"(&raw mut program => *mut Program))?;
        outputs
    }
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a String>) -> Self {
        let owners: Vec<_> = texts.into_iter().map(|text| CString::new(&**text).unwrap_or_default()).collect();
        Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners }
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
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
        let (cubin, log) = nvrtc
            .compile(kernel, sources, &self.options())
            .map_err(|problem| Error::Device(format!("NVRTC cannot compile {}: {problem}", kernel.name())))?;
        if !log.is_empty() {
            tracing::debug!("NVRTC on {}: {log}", kernel.name());
        }
        Ok(cubin)
    }
}
