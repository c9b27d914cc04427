//! A driver, a compiler and a choice of kernels, as a [`Backend`].

use std::{panic, sync::Arc, thread};

use castiron_graph::{Backend, CacheType, Ceilings, Error, Footprint, Graph, Limits, Memory, Plan, Progress, Result};

use crate::{
    AttentionShape, Driver, KernelCache, Kernels, Program, ceilings, plan::GpuPlan, upload::upload,
    workspace::Workspace,
};

/// The most rows in a step, which keeps every index within a launch in 32 bits.
const MOST_ROWS: usize = 1 << 16;

/// One GPU.
pub struct GpuBackend {
    /// The device.
    pub driver: Arc<dyn Driver>,
    /// Its compiler.
    pub cache: KernelCache,
    /// Its matmul and attention.
    pub kernels: Box<dyn Kernels>,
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

    fn compile(&self, graph: &Graph, limits: &Limits, progress: Progress<'_>) -> Result<Box<dyn Plan>> {
        limits.check()?;
        if limits.rows > MOST_ROWS {
            return Err(Error::Unsupported(format!(
                "a GPU takes at most {MOST_ROWS} rows a step, not {}",
                limits.rows
            )));
        }
        let limits = &Limits { outputs: limits.outputs.min(limits.rows), ..limits.clone() };
        let (program, cargo) = Program::lower(graph, limits.cache_type, &*self.kernels)?;
        let (driver, stream) = (&*self.driver, self.driver.stream()?);
        let workspace = Workspace::new(driver, &stream, &program, &cargo, limits)?;
        driver.finish(&stream)?;
        let functions = thread::scope(|scope| {
            let loading = scope.spawn(|| self.cache.load(driver, program.kernels.kernels()));
            upload(driver, &self.cache, &cargo, &workspace, progress)?;
            loading.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        })?;
        Ok(Box::new(GpuPlan::new(self.driver.clone(), stream, program, functions, workspace, limits)?))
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
