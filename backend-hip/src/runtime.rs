//! The HIP runtime's functions, loaded by path, and the GPUs that it sees.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    path::{Path, PathBuf},
};

use castiron_gpu::{DeviceInfo, call_library, rtc};
use castiron_graph::{Error, Result};
use libloading::Library;

use crate::target::Target;

/// A pointer or handle. Every platform of ROCm has pointers of 64 bits.
pub(crate) type Raw = u64;

/// Declares the functions whose arguments are the same from ROCm 5.2 to 7. Each gives an error code.
macro_rules! functions {
    ($($name:ident($($type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Api {
            $(pub(crate) $name: unsafe extern "C" fn($($type),*) -> c_int,)*
            error_name: unsafe extern "C" fn(c_int) -> *const c_char,
        }

        impl Api {
            fn of(library: &'static Library) -> Result<Self, String> {
                // SAFETY: the types are those of hip_runtime_api.h, and the library is never closed.
                unsafe {
                    Ok(Self {
                        $($name: function(library, stringify!($name))?,)*
                        error_name: function(library, "hipGetErrorName")?,
                    })
                }
            }
        }
    };
}

functions! {
    hipInit(c_uint);
    hipGetDeviceCount(*mut c_int);
    hipSetDevice(c_int);
    hipDeviceGetName(*mut u8, c_int, c_int);
    hipDeviceTotalMem(*mut usize, c_int);
    hipDeviceGetAttribute(*mut c_int, c_int, c_int);
    hipMemGetInfo(*mut usize, *mut usize);
    hipMalloc(*mut Raw, usize);
    hipFree(Raw);
    hipHostMalloc(*mut Raw, usize, c_uint);
    hipHostFree(Raw);
    hipHostRegister(Raw, usize, c_uint);
    hipHostUnregister(Raw);
    hipMemcpyAsync(Raw, Raw, usize, c_int, Raw);
    hipMemsetAsync(Raw, c_int, usize, Raw);
    hipModuleLoadData(*mut Raw, *const u8);
    hipModuleUnload(Raw);
    hipModuleGetFunction(*mut Raw, Raw, *const c_char);
    hipModuleLaunchKernel(Raw, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Raw, *mut *mut c_void, *mut *mut c_void);
    hipStreamCreateWithFlags(*mut Raw, c_uint);
    hipStreamSynchronize(Raw);
    hipStreamWaitEvent(Raw, Raw, c_uint);
    hipStreamDestroy(Raw);
    hipEventCreate(*mut Raw);
    hipEventRecord(Raw, Raw);
    hipEventSynchronize(Raw);
    hipEventElapsedTime(*mut f32, Raw, Raw);
    hipEventDestroy(Raw);
}

/// # Safety
/// `F` must be the function's type.
unsafe fn function<F: Copy>(library: &'static Library, name: &str) -> Result<F, String> {
    // SAFETY: the caller vouches for the type.
    unsafe { library.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| format!("it has no {name}"))
}

/// Calls the runtime. Every pointer given must be valid for the call.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        // SAFETY: callers pass only their own locals, and handles that they hold.
        $api.checked(stringify!($function), unsafe { ($api.$function)($($argument),*) })
    };
}

/// Calls a function of the runtime whose first argument receives its result.
macro_rules! get {
    ($api:expr, $function:ident($($argument:expr),*)) => {{
        let mut result = Default::default();
        call!($api, $function(&raw mut result $(, $argument)*)).map(|()| result)
    }};
}

pub(crate) use {call, get};

impl Api {
    pub(crate) fn checked(&self, function: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: the runtime gives a static string, for any code.
        let name = unsafe { CStr::from_ptr((self.error_name)(code)) }.to_string_lossy();
        Err(Error::Device(format!("the HIP runtime failed in {function}: {name}")))
    }
}

/// Opens a library of ROCm's for good: its threads and LLVM's globals do not survive being unloaded.
pub(crate) fn open_library(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: the user named this library, or it has one of ROCm's names in a place where ROCm is installed.
    unsafe { rtc::open_library(path) }.map(|library| &*Box::leak(Box::new(library)))
}

const OLDEST_VERSION: (u32, u32) = (5, 2);
/// What `hipInit` gives with no GPU: `hipErrorNoDevice`, or `hipErrorInvalidDevice` in older releases.
const NO_DEVICE: [c_int; 2] = [100, 101];
const MULTIPROCESSORS_ATTRIBUTE: c_int = 63;
const WAVE_ATTRIBUTE: c_int = 87;

pub(crate) struct Runtime {
    pub(crate) path: PathBuf,
    pub(crate) version: (u32, u32),
    pub(crate) api: Api,
    library: &'static Library,
}

impl Runtime {
    pub(crate) fn first_of(paths: &[PathBuf]) -> Result<Self> {
        rtc::first_usable(paths, Self::open).map_err(|problem| {
            Error::Device(format!(
                "found no usable HIP runtime{problem}; install ROCm 5.2 or later, set CASTIRON_HIP, or use `--device cpu`"
            ))
        })
    }

    fn open(path: &Path) -> Result<Self, String> {
        let (library, mut number) = (open_library(path)?, 0);
        call_library!(library, "hipRuntimeGetVersion", (&raw mut number => *mut c_int))?;
        let version @ (major, minor) = (number as u32 / 10_000_000, number as u32 / 100_000 % 100);
        if version < OLDEST_VERSION {
            return Err(format!("version {major}.{minor} is too old"));
        }
        Ok(Self { path: path.into(), version, api: Api::of(library)?, library })
    }

    pub(crate) fn devices(&self) -> Result<Vec<DeviceInfo>> {
        // SAFETY: the call takes no pointer.
        let status = unsafe { (self.api.hipInit)(0) };
        if NO_DEVICE.contains(&status) {
            return Ok(Vec::new());
        }
        self.api.checked("hipInit", status)?;
        (0..get!(self.api, hipGetDeviceCount())?).map(|index| self.describe(index)).collect()
    }

    fn describe(&self, index: c_int) -> Result<DeviceInfo> {
        let mut name = [0u8; 256];
        call!(self.api, hipDeviceGetName(name.as_mut_ptr(), name.len() as c_int - 1, index))?;
        let attribute = |which| get!(self.api, hipDeviceGetAttribute(which, index)).map(|value: c_int| value as usize);
        let (architecture, wave) = (self.architecture(index)?, attribute(WAVE_ATTRIBUTE)?);
        let problem = match Target::new(&architecture, None) {
            Ok(target) if target.wave() == wave => None,
            Ok(target) => Some(format!("it runs waves of {wave}, where {target} should run {}", target.wave())),
            Err(error) => Some(format!("{error}; use the CPU")),
        };
        Ok(DeviceInfo {
            name: text(&name),
            architecture,
            memory: get!(self.api, hipDeviceTotalMem(index))? as u64,
            multiprocessors: attribute(MULTIPROCESSORS_ATTRIBUTE)?,
            problem,
        })
    }

    /// Only `hipDeviceProp_t` has it, a struct that ROCm 6 laid out anew.
    fn architecture(&self, index: c_int) -> Result<String> {
        let (function, offset) =
            if self.version.0 < 6 { ("hipGetDeviceProperties", 396) } else { ("hipGetDevicePropertiesR0600", 1160) };
        // Twice the size of either layout.
        let mut properties = [0u64; 384];
        call_library!(self.library, function, (properties.as_mut_ptr() => *mut u64, index => c_int))
            .map_err(|problem| Error::Device(format!("the HIP runtime cannot describe a GPU: {problem}")))?;
        let with_features = text(&properties.map(u64::to_ne_bytes).as_flattened()[offset..]);
        Ok(with_features.split(':').next().unwrap_or_default().into())
    }
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into()
}
