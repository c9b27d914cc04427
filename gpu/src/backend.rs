//! A driver, a compiler and a choice of kernels, as a [`Backend`].

use std::{panic, sync::Arc, thread};

use castiron_graph::{
    Backend, CacheType, Ceilings, Error, Footprint, Graph, GuestPlan, Limits, Memory, Plan, Progress, Result,
    host::HostPlan,
};

use crate::{
    AttentionShape, Driver, KernelCache, Kernels, Program, ceilings,
    plan::GpuPlan,
    program::Cargo,
    streaming::Streamer,
    tasks::Guests,
    upload::upload,
    workspace::{Layout, Workspace},
};

/// The most rows in a step, which keeps every index within a launch in 32 bits.
const MOST_ROWS: usize = 1 << 16;
/// Enough for the kernels, the recorded steps, and the rows on their way to the device.
const BYTES_BESIDE_WORKSPACE: u64 = 96 << 20;

/// One GPU.
pub struct GpuBackend {
    /// The device.
    pub driver: Arc<dyn Driver>,
    /// Its compiler.
    pub cache: KernelCache,
    /// Its matmul and attention.
    pub kernels: Box<dyn Kernels>,
}

impl GpuBackend {
    fn lower(&self, graph: &Graph, limits: &Limits) -> Result<(Program, Cargo, Layout)> {
        limits.check()?;
        if limits.rows > MOST_ROWS {
            return Err(Error::Unsupported(format!(
                "a GPU takes at most {MOST_ROWS} rows a step, not {}",
                limits.rows
            )));
        }
        let (program, cargo) = Program::lower(graph, limits.cache_type, &*self.kernels)?;
        let layout = Layout::of(&program, &cargo, limits, self.driver.multiprocessors());
        Ok((program, cargo, layout))
    }
}

impl Backend for GpuBackend {
    fn name(&self) -> String {
        self.driver.name()
    }

    fn memory(&self) -> Result<Memory> {
        self.driver.memory()
    }

    fn footprint(&self, graph: &Graph, cache_type: CacheType) -> Footprint {
        Footprint::of(graph, |shape| AttentionShape::new(shape, cache_type).page_bytes())
    }

    fn needs(&self, graph: &Graph, limits: &Limits) -> Result<u64> {
        Ok(self.lower(graph, limits)?.2.bytes().saturating_add(BYTES_BESIDE_WORKSPACE))
    }

    fn compile(&self, graph: &Graph, limits: &Limits, progress: Progress<'_>) -> Result<Box<dyn Plan>> {
        let limits = &Limits { outputs: limits.outputs.min(limits.rows), ..limits.clone() };
        let (program, cargo, layout) = self.lower(graph, limits)?;
        let (driver, stream) = (&*self.driver, self.driver.stream()?);
        let workspace = Workspace::new(driver, &stream, layout)?;
        driver.finish(&stream)?;
        let (functions, guests) = thread::scope(|scope| {
            let loading = scope.spawn(|| self.cache.load(driver, program.kernels.kernels()));
            let guests = GuestPlan::compile_all(graph, limits, true, progress, |guests, progress| {
                let repacks = self.cache.load(driver, cargo.kernels.kernels())?;
                upload(driver, &repacks, &cargo, &workspace, progress)?;
                let streamer =
                    (!cargo.loans.is_empty()).then(|| Streamer::new(driver, repacks, &cargo, &workspace, &guests));
                let streamer = streamer.transpose()?;
                (!guests.is_empty()).then(|| Guests::new(driver, &program, limits, guests, streamer)).transpose()
            })?;
            Ok::<_, Error>((loading.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?, guests))
        })?;
        let plan = GpuPlan::new(self.driver.clone(), stream, program, functions, workspace, guests, limits)?;
        Ok(if graph.guests().is_empty() {
            Box::new(plan)
        } else {
            Box::new(HostPlan::new(graph, limits, |_| Ok(plan))?)
        })
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        ceilings::measure(&*self.driver, &self.cache, self.kernels.matrix_rate())
    }

    fn tolerance(&self, graph: &Graph, cache_type: CacheType) -> f64 {
        match cache_type {
            _ if graph.attentions().next().is_none() => 2e-3,
            CacheType::F16 => 2e-3,
            CacheType::Bf16 => 1e-2,
            CacheType::Q8_0 => 2e-2,
        }
    }
}
