//! The backend: its options, its threads and its choice of instructions.

use std::{fmt, sync::Arc};

use castiron_graph::{
    Backend, CacheType, Ceilings, Error, Footprint, Graph, Limits, Memory, Op, Plan, Progress, Result, Weight,
    host::HostPlan,
};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{attention, ceilings, delta_net, machine, plan::Program, simd};

/// More threads than any machine has cores, which would only exhaust the system.
const MOST_THREADS: usize = 4096;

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

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Portable => "portable",
            Self::Avx2 => "AVX2",
            Self::Avx512 => "AVX-512 VNNI",
        })
    }
}

/// How to use the processor. Write `Options { threads, ..Options::default() }`, as more fields will come.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Worker threads. By default, the physical cores that the process may use.
    pub threads: Option<usize>,
    /// Caps the instructions used. By default, the best that the processor has.
    pub instruction_set: Option<InstructionSet>,
}

/// Everything that is compiled once for each instruction set.
trait Kernels: Send + Sync {
    fn compile(
        &self,
        pool: &Arc<ThreadPool>,
        graph: &Graph,
        limits: &Limits,
        progress: Progress,
    ) -> Result<Box<dyn Plan>>;
    fn measure_ceilings(&self) -> Result<Ceilings>;
}

impl<S: simd::Simd> Kernels for S {
    fn compile(
        &self,
        pool: &Arc<ThreadPool>,
        graph: &Graph,
        limits: &Limits,
        progress: Progress,
    ) -> Result<Box<dyn Plan>> {
        let program = |signature| Program::new(*self, pool, graph, signature, limits, progress);
        Ok(Box::new(HostPlan::new(graph, limits, program)?))
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        ceilings::measure(*self)
    }
}

fn best_kernels(cap: Option<InstructionSet>) -> (InstructionSet, Box<dyn Kernels>) {
    let portable: Box<dyn Kernels> = Box::new(simd::Portable);
    let faster: [(InstructionSet, Option<Box<dyn Kernels>>); _] = [
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx512, simd::Avx512::detect().map(|simd| Box::new(simd) as _)),
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx2, simd::Avx2::detect().map(|simd| Box::new(simd) as _)),
    ];
    let mut allowed = faster.into_iter().filter(|(set, _)| cap.is_none_or(|cap| *set <= cap));
    allowed.find_map(|(set, kernels)| Some((set, kernels?))).unwrap_or((InstructionSet::Portable, portable))
}

/// The host's processor, with a pool of threads that its plans share.
pub struct CpuBackend {
    pool: Arc<ThreadPool>,
    instruction_set: InstructionSet,
    kernels: Box<dyn Kernels>,
}

impl CpuBackend {
    /// Starts the threads.
    pub fn new(options: &Options) -> Result<Self> {
        let threads = options.threads.unwrap_or_else(machine::cores);
        if !(1..=MOST_THREADS).contains(&threads) {
            return Err(Error::Device(format!("cannot run on {threads} threads; use 1 to {MOST_THREADS}")));
        }
        let pool =
            ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("castiron-{index}")).build();
        let pool = pool.map_err(|cause| Error::Device(format!("cannot start {threads} threads: {cause}")))?;
        let (instruction_set, kernels) = best_kernels(options.instruction_set);
        Ok(Self { pool: Arc::new(pool), instruction_set, kernels })
    }

    /// The instructions in use: the best that the processor has and the options allow.
    pub fn instruction_set(&self) -> InstructionSet {
        self.instruction_set
    }

    /// The number of worker threads.
    pub fn threads(&self) -> usize {
        self.pool.current_num_threads()
    }
}

impl Backend for CpuBackend {
    fn name(&self) -> String {
        let (threads, plural) = (self.threads(), if self.threads() == 1 { "" } else { "s" });
        format!("{}, {threads} thread{plural}, {}", machine::processor_name(), self.instruction_set)
    }

    fn memory(&self) -> Result<Memory> {
        Ok(machine::memory())
    }

    fn footprint(&self, graph: &Graph, cache_type: CacheType) -> Footprint {
        let state = graph.delta_nets().map(|shape| delta_net::state_bytes(shape) as u64).sum();
        Footprint { state, ..Footprint::of(graph, |shape| attention::page_bytes(shape, cache_type)) }
    }

    fn compile(&self, graph: &Graph, limits: &Limits, progress: Progress<'_>) -> Result<Box<dyn Plan>> {
        self.kernels.compile(&self.pool, graph, limits, progress)
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        self.pool.install(|| self.kernels.measure_ceilings())
    }

    /// That of the coarsest rounding in the graph. Without int8 activations or a cache, there is only f32's.
    fn tolerance(&self, graph: &Graph, cache_type: CacheType) -> f64 {
        let rounds = |weight: &Arc<Weight>| !weight.weight_type().is_float();
        let tolerance = |op: &Op| match (op, cache_type) {
            (Op::Matmul(_, weight), _) if rounds(weight) => 2e-2,
            (Op::Experts(_, experts), _) if experts.all().flat_map(|expert| &expert.matrices).any(rounds) => 3e-2,
            (Op::DeltaNet { .. }, _) => 1e-4,
            (Op::Attention { .. }, CacheType::Q8_0) => 2e-2,
            (Op::Attention { .. }, CacheType::Bf16) => 1e-2,
            (Op::Attention { .. }, CacheType::F16) => 2e-3,
            _ => 2e-5,
        };
        graph.nodes().iter().map(|node| tolerance(&node.op)).fold(0.0, f64::max)
    }
}
