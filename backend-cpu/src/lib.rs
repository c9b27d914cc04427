//! The CPU backend.

use castiron_graph::{Backend, CacheType, Ceilings, Error, Graph, Limits, Memory, Plan, Progress, Result};

/// The instructions that kernels may use, from the least capable up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// Plain Rust, for any processor.
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 with VNNI.
    Avx512,
}

/// How to use the processor. Write `Options { threads, ..Options::default() }`, as more fields will come.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Worker threads. By default, the physical cores that the process may use.
    pub threads: Option<usize>,
    /// Caps the instructions used. By default, the best that the processor has.
    pub instruction_set: Option<InstructionSet>,
}

/// The host's processor, with a pool of threads that its plans share.
pub struct CpuBackend {}

impl CpuBackend {
    /// Starts the threads.
    pub fn new(_options: &Options) -> Result<Self> {
        Ok(Self {})
    }
}

fn no_kernels<T>() -> Result<T> {
    Err(Error::Unsupported("the CPU backend has no kernels yet".into()))
}

impl Backend for CpuBackend {
    fn name(&self) -> String {
        "CPU".into()
    }

    fn memory(&self) -> Result<Memory> {
        no_kernels()
    }

    fn page_bytes(&self, _: &Graph, _: CacheType) -> u64 {
        0
    }

    fn compile(&self, _: &Graph, _: &Limits, _: Progress<'_>) -> Result<Box<dyn Plan>> {
        no_kernels()
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        no_kernels()
    }

    fn tolerance(&self, _: &Graph, _: CacheType) -> f64 {
        2e-2
    }
}
