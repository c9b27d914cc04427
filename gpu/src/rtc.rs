//! NVRTC and hipRTC, which have the same functions under different prefixes.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    path::{Path, PathBuf},
    ptr,
};

use libloading::Library;

use crate::{Kernel, Sources};

type Program = *mut c_void;
type Texts = *const *const c_char;

/// Calls a function of a `libloading::Library` that gives zero for success. The caller vouches for the arguments' types,
/// and that each pointer outlives the call.
#[doc(hidden)]
#[macro_export]
macro_rules! call_library {
    ($library:expr, $name:expr, ($($argument:expr => $type:ty),*)) => {{
        let name: &str = $name;
        // SAFETY: the types are those of the library's header, and every pointer is to a local of the caller.
        let status = unsafe {
            $library.get::<unsafe extern "C" fn($($type),*) -> std::ffi::c_int>(name).map(|call| call($($argument),*))
        };
        match status {
            Ok(0) => Ok(()),
            Ok(status) => Err(format!("{name} gave error {status}")),
            Err(_) => Err(format!("it has no {name}")),
        }
    }};
}

/// The first of the paths that `open` accepts. Otherwise, in brackets, what was wrong with the first that exists.
pub fn first_usable<T>(paths: &[PathBuf], open: impl Fn(&Path) -> Result<T, String>) -> Result<T, String> {
    let mut first_problem = None;
    for path in paths {
        match open(path) {
            Ok(usable) => return Ok(usable),
            Err(problem) if path.exists() => {
                first_problem.get_or_insert(format!(" ({}: {problem})", path.display()));
            }
            Err(_) => {}
        }
    }
    Err(first_problem.unwrap_or_default())
}

/// Opens a vendor's library. The error is the system loader's own.
///
/// # Safety
/// As for [`Library::new`]: its initialisers run.
pub unsafe fn open_library(path: &Path) -> Result<Library, String> {
    // SAFETY: the caller vouches for it.
    unsafe { Library::new(path) }.map_err(|error| std::error::Error::source(&error).unwrap_or(&error).to_string())
}

/// A vendor's run-time compiler.
pub struct Rtc<'a> {
    /// Its library.
    pub library: &'a Library,
    /// How its functions' names start, such as `nvrtc`.
    pub prefix: &'static str,
    /// What it calls a binary, such as `CUBIN`.
    pub binary: &'static str,
}

impl Rtc<'_> {
    /// Gives the binary, or a problem with the compiler's log.
    pub fn compile(&self, kernel: &Kernel, sources: &Sources, options: &[String]) -> Result<Vec<u8>, String> {
        let names = CStrings::new(sources.files().iter().map(|(name, _)| name));
        let texts = CStrings::new(sources.files().iter().map(|(_, text)| text));
        let (main, options) = (CStrings::new([&kernel.text()]), CStrings::new(options));
        let mut program: Program = ptr::null_mut();
        call_library!(self.library, &self.name("CreateProgram"), (
            &raw mut program => *mut Program, main.pointers[0] => *const c_char, c"kernel.cu".as_ptr() => *const c_char,
            names.count() => c_int, texts.pointers.as_ptr() => Texts, names.pointers.as_ptr() => Texts
        ))?;
        let compiled = call_library!(self.library, &self.name("CompileProgram"), (
            program => Program, options.count() => c_int, options.pointers.as_ptr() => Texts
        ));
        let log = self.output(program, "ProgramLog").unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let log = log.trim_end_matches(['\0', '\n']);
        if !log.is_empty() {
            tracing::debug!("{} on {}: {log}", self.prefix, kernel.name());
        }
        let binary = compiled.and_then(|()| self.output(program, self.binary));
        call_library!(self.library, &self.name("DestroyProgram"), (&raw mut program => *mut Program))?;
        binary.map_err(|problem| format!("{problem}: {log}"))
    }

    fn output(&self, program: Program, what: &str) -> Result<Vec<u8>, String> {
        let (getter, mut size) = (self.name(&format!("Get{what}")), 0);
        call_library!(self.library, &format!("{getter}Size"), (program => Program, &raw mut size => *mut usize))?;
        // hipRTC may end a log with a zero that it did not count.
        let mut bytes = vec![0u8; size + 1];
        call_library!(self.library, &getter, (program => Program, bytes.as_mut_ptr() => *mut u8))?;
        bytes.truncate(size);
        Ok(bytes)
    }

    fn name(&self, function: &str) -> String {
        format!("{}{function}", self.prefix)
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
