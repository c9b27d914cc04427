//! Finds the driver and its GPUs.

use std::ffi::CStr;

use castiron_graph::{Error, Result};
use cudarc::driver::sys::{self, CUdevice_attribute::*};

use crate::{
    Device,
    driver::{call, get},
    target::{OLDEST, architecture_name},
};

/// The newest CUDA version that the driver supports, as `(major, minor)`. `None` if there is no driver.
pub fn driver_version() -> Option<(u32, u32)> {
    // SAFETY: this only tries to open NVIDIA's library, without which cudarc's other calls would panic.
    if !unsafe { sys::is_culib_present() } {
        return None;
    }
    let version = get!(cuDriverGetVersion()).ok()? as u32;
    Some((version / 1000, version % 1000 / 10))
}

/// The GPUs in the driver's order. Empty if there is no driver, and an error if the driver cannot be used.
pub fn devices() -> Result<Vec<Device>> {
    let Some((major, minor)) = driver_version() else { return Ok(Vec::new()) };
    if major < 12 {
        return Err(Error::Device(format!(
            "the NVIDIA driver is for CUDA {major}.{minor}; install version 525 or later"
        )));
    }
    // SAFETY: the library is there, and the call takes no pointer.
    if unsafe { sys::cuInit(0) } == sys::CUresult::CUDA_ERROR_NO_DEVICE {
        return Ok(Vec::new());
    }
    call!(cuInit(0))?;
    (0..get!(cuDeviceGetCount())?).map(describe).collect()
}

fn describe(index: i32) -> Result<Device> {
    let device = get!(cuDeviceGet(index))?;
    let mut name = [0u8; 256];
    call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
    let attribute = |which| get!(cuDeviceGetAttribute(which, device)).map(|value| value as u32);
    let architecture = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
        + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Device {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
        architecture: architecture_name(architecture),
        memory: get!(cuDeviceTotalMem_v2(device))? as u64,
        multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        problem: (architecture < OLDEST).then(|| format!("it is older than sm_{OLDEST} (Turing); use the CPU")),
    })
}
