//! Naming, listing and opening devices.

use std::{fmt, str::FromStr, sync::Arc};

use castiron_cpu::CpuBackend;
use castiron_graph::{Backend, Memory};

use crate::{Error, Options, Result, cuda, gpus::Gpus, hip};

/// The most that a process's context takes of a GPU. Whatever else is in use at the start belongs to others.
const MOST_CONTEXT_BYTES: u64 = 576 << 20;

/// A device's name: `auto`, `cpu`, `cuda[:N]` or `hip[:N]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first usable NVIDIA GPU, or else the largest usable AMD GPU, or else the CPU.
    #[default]
    Auto,
    /// The host's processor.
    Cpu,
    /// An NVIDIA GPU, in the driver's order.
    Cuda(usize),
    /// An AMD GPU, in the driver's order.
    Hip(usize),
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let (kind, index) = name.split_once(':').map_or((name, None), |(kind, index)| (kind, Some(index.parse())));
        match (kind.to_ascii_lowercase().as_str(), index.transpose()) {
            ("auto", Ok(None)) => Ok(Self::Auto),
            ("cpu", Ok(None)) => Ok(Self::Cpu),
            ("cuda", Ok(index)) => Ok(Self::Cuda(index.unwrap_or(0))),
            ("hip", Ok(index)) => Ok(Self::Hip(index.unwrap_or(0))),
            _ => Err(Error::Option(format!("unknown device `{name}`; use auto, cpu, cuda[:N] or hip[:N]"))),
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Hip(index) => write!(f, "hip:{index}"),
        }
    }
}

/// An open device, which compiles [graphs](crate::graph).
#[derive(Clone)]
pub struct Device {
    id: DeviceChoice,
    backend: Arc<dyn Backend>,
    notice: Option<String>,
    /// The most of its memory that may be used.
    cap: Option<u64>,
}

impl Device {
    /// Opens `options.device`. Of the other options, only the threads, tiers, kernel cache and GPU memory matter.
    pub fn open(options: &Options) -> Result<Self> {
        let unusable = |problem| Error::Device { device: options.device, problem };
        match options.device {
            DeviceChoice::Cpu => Self::cpu(options, None),
            DeviceChoice::Cuda(index) => {
                let gpus = cuda::gpus().ok_or("there is no NVIDIA driver; install one, or use the CPU".into());
                gpus.and_then(|gpus| gpus.check(index)).map_err(unusable)?;
                Self::cuda(index, options)
            }
            DeviceChoice::Hip(index) => {
                let gpus = hip::gpus().ok_or_else(hip::no_runtime);
                gpus.and_then(|gpus| gpus.check(index)).map_err(unusable)?;
                Self::hip(index, options)
            }
            DeviceChoice::Auto => Self::best(options),
        }
    }

    /// Which one it is; never `Auto`.
    pub fn id(&self) -> DeviceChoice {
        self.id
    }

    /// Its backend.
    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// Why `Auto` passed over a GPU for the CPU. Show it to the user.
    pub fn notice(&self) -> Option<&str> {
        self.notice.as_deref()
    }

    /// The bytes that a model may take: what is free, within [`Options::gpu_memory`].
    pub fn free_bytes(&self) -> Result<u64> {
        let Memory { free, total } = self.backend.memory()?;
        let context = total.saturating_sub(free).min(MOST_CONTEXT_BYTES);
        Ok(self.cap.map_or(free, |cap| free.min(cap.saturating_sub(context))))
    }

    pub(crate) fn shared_backend(&self) -> Arc<dyn Backend> {
        self.backend.clone()
    }

    /// Opens [`Options::more_devices`]. The CPU may end the list, as it takes what is left over anyway.
    pub(crate) fn companions(&self, options: &Options) -> Result<Vec<Self>> {
        let gpus = options.more_devices.strip_suffix(&[DeviceChoice::Cpu]).unwrap_or(&options.more_devices);
        let open = |(index, &device): (usize, &DeviceChoice)| {
            if self.id == DeviceChoice::Cpu || matches!(device, DeviceChoice::Auto | DeviceChoice::Cpu) {
                return Err(Error::Option("a list of devices names GPUs, and may end with the CPU".into()));
            }
            if device == self.id || gpus[..index].contains(&device) {
                return Err(Error::Option(format!("{device} is listed twice")));
            }
            Self::open(&Options { device, ..options.clone() })
        };
        gpus.iter().enumerate().map(open).collect()
    }

    /// The vendor's other GPUs that can be opened, but for any as small as a processor's own.
    pub(crate) fn peers(&self, options: &Options) -> Vec<Self> {
        let gpus = if matches!(self.id, DeviceChoice::Cuda(_)) { cuda::gpus() } else { hip::gpus() };
        let Some(Gpus { id, found: Ok(found), .. }) = gpus else { return Vec::new() };
        let largest = found.iter().map(|gpu| gpu.multiprocessors).max().unwrap_or(0);
        let worthwhile = |&index: &usize| id(index) != self.id && found[index].multiprocessors * 5 >= largest;
        let open = |index| Self::open(&Options { device: id(index), ..options.clone() }).ok();
        (0..found.len()).filter(worthwhile).filter_map(open).collect()
    }

    fn best(options: &Options) -> Result<Self> {
        let nvidia = match cuda::gpus().map(|gpus| gpus.first_usable()).transpose() {
            Ok(Some(index)) => return Self::cuda(index, options),
            other => other.err(),
        };
        let amd = match hip::best_gpu() {
            Ok(Some(index)) => return Self::hip(index, options),
            other => other.err(),
        };
        Self::cpu(options, nvidia.or(amd).map(|problem| format!("running on the CPU: {problem}")))
    }

    fn cpu(options: &Options, notice: Option<String>) -> Result<Self> {
        if let Some(notice) = &notice {
            tracing::warn!("{notice}");
        }
        let backend =
            CpuBackend::new(&castiron_cpu::Options { threads: options.threads, instruction_set: options.cpu_tier })?;
        Ok(Self { id: DeviceChoice::Cpu, backend: Arc::new(backend), notice, cap: None })
    }

    fn cuda(index: usize, options: &Options) -> Result<Self> {
        let backend = Arc::new(castiron_cuda::open(index, &cuda::backend_options(options))?);
        Ok(Self { id: DeviceChoice::Cuda(index), backend, notice: None, cap: options.gpu_memory })
    }

    fn hip(index: usize, options: &Options) -> Result<Self> {
        let backend = Arc::new(castiron_hip::open(index, &hip::backend_options(options))?);
        Ok(Self { id: DeviceChoice::Hip(index), backend, notice: None, cap: options.gpu_memory })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.id, self.backend.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A device that this machine has.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listing {
    /// What to call it in [`Options::device`].
    pub id: DeviceChoice,
    /// The hardware's name.
    pub name: String,
    /// Bytes of memory installed, if known.
    pub memory: Option<u64>,
    /// Why it cannot be used, and what to do.
    pub problem: Option<String>,
}

/// This machine's devices, GPUs first.
pub fn devices() -> Result<Vec<Listing>> {
    let cpu = Device::cpu(&Options::default(), None)?;
    let (name, memory) = (cpu.backend.name(), cpu.backend.memory().ok().map(|memory| memory.total));
    let nvidia = cuda::gpus().map(|gpus| gpus.listings(|_| cuda::Nvrtc::find().err()));
    let amd = hip::gpus().map(|gpus| gpus.listings(hip::compiler_problem));
    Ok(nvidia.into_iter().chain(amd).flatten().chain([Listing { id: cpu.id, name, memory, problem: None }]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_and_print() {
        for (name, printed) in
            [("auto", "auto"), ("CPU", "cpu"), ("cuda", "cuda:0"), ("cuda:3", "cuda:3"), ("hip", "hip:0")]
        {
            assert_eq!(name.parse::<DeviceChoice>().unwrap().to_string(), printed);
        }
        for name in ["", "gpu", "cpu:0", "cuda:", "cuda:-1", "cuda:0,1"] {
            assert!(name.parse::<DeviceChoice>().is_err(), "{name}");
        }
    }
}
