//! The backend: its options, its threads and its choice of instructions.

use std::{fmt, str::FromStr, sync::Arc};

use castiron_graph::{
    Backend, CacheType, Ceilings, Error, Footprint, Graph, Limits, Memory, Op, Plan, Progress, Result, Weight,
    host::HostPlan,
};

use crate::{attention, ceilings, cores::Cores, delta_net, machine, plan::Program, simd, team::Team};

/// More threads than any machine has cores, which would only exhaust the system.
const MOST_THREADS: usize = 4096;

/// The instructions that kernels may use, from the least capable up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// Plain Rust, for any processor.
    Portable,
    /// Arm's NEON with the dot-product instructions.
    Neon,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 with VNNI.
    Avx512,
    /// AVX-512 with Intel's AMX for prompts, on Linux.
    Amx,
}

impl InstructionSet {
    /// Every set, from the least capable up.
    pub const ALL: [Self; 5] = [Self::Portable, Self::Neon, Self::Avx2, Self::Avx512, Self::Amx];
}

impl FromStr for InstructionSet {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|set| format!("{set:?}").eq_ignore_ascii_case(name));
        known.ok_or_else(|| {
            Error::Unsupported(format!("unknown instruction set `{name}`; use portable, neon, avx2, avx512 or amx"))
        })
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Portable => "portable",
            Self::Neon => "NEON",
            Self::Amx => "AMX",
            Self::Avx2 => "AVX2",
            Self::Avx512 => "AVX-512 VNNI",
        })
    }
}

/// How to use the processor. Write `Options { threads, ..Options::default() }`, as more fields will come.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The threads that compute, the calling one included. By default, the physical cores that the process may use.
    pub threads: Option<usize>,
    /// Caps the instructions used. By default, the best that the processor has.
    pub instruction_set: Option<InstructionSet>,
}

/// Everything that is compiled once for each instruction set.
trait Kernels: Send + Sync {
    fn compile(&self, team: &Arc<Team>, graph: &Graph, limits: &Limits, progress: Progress) -> Result<Box<dyn Plan>>;
    fn measure_ceilings(&self, team: &Team) -> Result<Ceilings>;
}

impl<S: simd::Simd> Kernels for S {
    fn compile(&self, team: &Arc<Team>, graph: &Graph, limits: &Limits, progress: Progress) -> Result<Box<dyn Plan>> {
        let program = |signature| Program::new(*self, team, graph, signature, limits, progress);
        Ok(Box::new(HostPlan::new(graph, limits, program)?))
    }

    fn measure_ceilings(&self, team: &Team) -> Result<Ceilings> {
        ceilings::measure(Cores { simd: *self, team })
    }
}

fn best_kernels(cap: Option<InstructionSet>) -> (InstructionSet, Box<dyn Kernels>) {
    type Detect = fn() -> Option<Box<dyn Kernels>>;
    let faster: [(InstructionSet, Detect); _] = [
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Amx, || Some(Box::new(simd::Avx512::detect()?.with_amx()?))),
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx512, || Some(Box::new(simd::Avx512::detect()?))),
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx2, || Some(Box::new(simd::Avx2::detect()?))),
        #[cfg(target_arch = "aarch64")]
        (InstructionSet::Neon, || Some(Box::new(simd::Neon::detect()?))),
    ];
    let mut allowed = faster.into_iter().filter(|(set, _)| cap.is_none_or(|cap| *set <= cap));
    allowed
        .find_map(|(set, detect)| Some((set, detect()?)))
        .unwrap_or((InstructionSet::Portable, Box::new(simd::Portable)))
}

/// The host's processor, with a pool of threads that its plans share.
pub struct CpuBackend {
    team: Arc<Team>,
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
        let team =
            Team::new(threads).map_err(|cause| Error::Device(format!("cannot start {threads} threads: {cause}")))?;
        let (instruction_set, kernels) = best_kernels(options.instruction_set);
        Ok(Self { team: Arc::new(team), instruction_set, kernels })
    }

    /// The instructions in use: the best that the processor has and the options allow.
    pub fn instruction_set(&self) -> InstructionSet {
        self.instruction_set
    }

    /// The number of threads that compute.
    pub fn threads(&self) -> usize {
        self.team.members()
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
        self.kernels.compile(&self.team, graph, limits, progress)
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        self.kernels.measure_ceilings(&self.team)
    }

    /// That of the coarsest rounding in the graph. Without int8 activations or a cache, there is only f32's.
    fn tolerance(&self, graph: &Graph, cache_type: CacheType) -> f64 {
        let rounds = |weight: &Arc<Weight>| !weight.weight_type().is_float();
        let tolerance = |op: &Op| match (op, cache_type) {
            (Op::Matmul(_, weight), _) if rounds(weight) => 2e-2,
            (Op::Experts(_, experts), _) if experts.all().flat_map(|expert| &expert.matrices).any(rounds) => 2e-2,
            (Op::DeltaNet { .. }, _) => 1e-4,
            (Op::Attention { .. }, CacheType::Q8_0) => 2e-2,
            (Op::Attention { .. }, CacheType::Bf16) => 1e-2,
            (Op::Attention { .. }, CacheType::F16) => 2e-3,
            _ => 2e-5,
        };
        graph.nodes().iter().map(|node| tolerance(&node.op)).fold(0.0, f64::max)
    }
}
