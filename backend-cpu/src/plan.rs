//! Compiles a graph into stages, and runs them.

use std::{collections::HashMap, sync::Arc};

use castiron_graph::{
    Choice, Graph, Limits, Node, Op, Progress, Result, Row, Signature, Step, StepOutput, StepSize, Value, Weight,
    fusion::{self, Accepts, AttentionStage, Keys, Stage},
    host::Evaluate,
};
use rayon::ThreadPool;

use crate::{
    attention::Cache,
    buffer::{Buffer, size},
    delta_net::Recurrence,
    experts::{self, Mixture},
    math,
    matmul::{Activations, BAND, Matmul, Matrix},
    rope::Angles,
    simd::Simd,
    single::{self, Batch},
    workspace::Workspace,
};

#[allow(clippy::needless_update)]
const FUSIONS: Accepts = Accepts { norm: true, epilogue: true, merged: usize::MAX, rope: true, ..Accepts::NOTHING };

enum Work<S> {
    Matmul(Matmul<S>),
    Attention(AttentionStage),
    DeltaNet([Value; 4], Recurrence),
    Experts(Value, Mixture<S>),
    Single(Node),
}

/// A compiled graph. Of the weights as they were given, it keeps only those that it reads in place.
pub struct Program<S> {
    simd: S,
    pool: Arc<ThreadPool>,
    signature: Signature,
    guarded: bool,
    /// Each with its outputs.
    stages: Vec<(Work<S>, Vec<Value>)>,
    result: Value,
    workspace: Workspace,
    activations: Activations,
    angles: Angles,
    caches: HashMap<Value, Cache>,
    /// What a stage keeps between its passes.
    spare: Buffer,
}

impl<S: Simd> Program<S> {
    pub fn new(
        simd: S,
        pool: &Arc<ThreadPool>,
        graph: &Graph,
        signature: Signature,
        limits: &Limits,
        progress: Progress,
    ) -> Result<Self> {
        let (mut widest_input, mut bands, mut spare) = (0, limits.rows.div_ceil(BAND), 0);
        let (mut angles, mut caches, mut weight_bytes) = (Angles::default(), HashMap::new(), HashMap::new());
        for (value, node) in graph.values() {
            match &node.op {
                Op::Embed(_) => continue,
                Op::Rope(_, rope) => angles.add(rope, limits.rows)?,
                Op::Attention { shape, .. } => _ = caches.insert(value, Cache::new(*shape, limits)?),
                Op::DeltaNet { net, .. } => spare = spare.max(size([limits.rows, net.shape.mixed_width()])),
                Op::Experts(_, experts) => {
                    bands = bands.max(experts::most_bands(experts, limits.rows));
                    spare = spare.max(size([limits.rows, experts::spare_width(experts)]));
                }
                _ => (),
            }
            for weight in node.op.weights() {
                widest_input = widest_input.max(weight.inputs());
                weight_bytes.insert(Arc::as_ptr(weight), weight.bytes().len() as u64);
            }
        }
        let fused = fusion::fuse(graph, FUSIONS);
        let workspace = Workspace::new(graph, &fused, limits)?;
        let activations = Activations::new(limits.rows, bands, widest_input)?;
        let spare = Buffer::new(size([spare, size_of::<f32>()]))?;

        let (mut matrices, mut loaded, total) = (HashMap::new(), 0, weight_bytes.values().sum());
        let mut load = |weight: &Arc<Weight>, exact: bool| {
            if let Some(matrix) = matrices.get(&(Arc::as_ptr(weight), exact)) {
                return Ok(Arc::clone(matrix));
            }
            let matrix = Arc::new(pool.install(|| if exact { Matrix::exact(weight) } else { Matrix::new(weight) })?);
            matrices.insert((Arc::as_ptr(weight), exact), matrix.clone());
            loaded += weight_bytes.remove(&Arc::as_ptr(weight)).unwrap_or(0);
            progress(loaded, total);
            Ok(matrix)
        };
        let compile = |stage: Stage| {
            let outputs = stage.outputs();
            let work = match stage {
                Stage::Matmul(stage) => Work::Matmul(Matmul::new(stage, |weight| load(weight, false))?),
                Stage::Attention(stage) => Work::Attention(stage),
                Stage::Single(value) => match &graph.node(value).op {
                    Op::DeltaNet { mixed, gate, decay, strength, net } => {
                        Work::DeltaNet([*mixed, *gate, *decay, *strength], Recurrence::new(net, limits)?)
                    }
                    Op::Experts(x, experts) => Work::Experts(*x, Mixture::new(experts, &mut load)?),
                    _ => Work::Single(graph.node(value).clone()),
                },
            };
            Ok((work, outputs))
        };
        let stages = fused.into_iter().map(compile).collect::<Result<_>>()?;
        let (pool, guarded, result) = (pool.clone(), limits.guarded, graph.result()?);
        Ok(Self { simd, pool, signature, guarded, stages, result, workspace, activations, angles, caches, spare })
    }

    fn run(&mut self, step: &Step, size: StepSize) -> Result<StepOutput> {
        let Self { simd, signature, .. } = *self;
        let rows: Vec<Row> = step.rows(signature.input_width).collect();
        let batch = Batch { signature, step, rows: &rows };
        // Stages write through slices, so none can reach beyond its buffers, and the guard need only poison them.
        if self.guarded {
            self.workspace.poison();
        }
        self.angles.forget();
        for (work, outputs) in &mut self.stages {
            let Some((inputs, mut results)) = self.workspace.split(outputs, size) else { continue };
            match work {
                Work::Matmul(stage) => stage.run(simd, &inputs, results, &mut self.activations),
                Work::Attention(stage) => {
                    let owner = if let Keys::Shared(owner) = stage.keys { owner } else { stage.output };
                    let cache = self.caches.get_mut(&owner).expect("every attention node has a cache");
                    cache.attend(simd, stage, &rows, &inputs, results[0], &mut self.angles)?
                }
                Work::DeltaNet(values, net) => {
                    net.run(simd, &rows, values.map(|value| inputs.get(value)), results[0], self.spare.floats())
                }
                Work::Experts(x, mixture) => {
                    mixture.run(simd, inputs.get(*x), results[0], &mut self.activations, self.spare.floats())
                }
                Work::Single(node) => single::run(simd, node, batch, &inputs, results[0], &mut self.angles),
            }
        }
        Ok(signature.read_back(step, self.workspace.get(self.result, size), |row, logits| {
            let token = row.span.sampling.token(logits, row.position);
            let logprob = simd.enable(
                #[inline(always)]
                || math::log_probability(simd, logits, token as usize),
            );
            Choice { token, logprob }
        }))
    }
}

impl<S: Simd> Evaluate for Program<S> {
    fn evaluate(&mut self, step: &Step, size: StepSize) -> Result<StepOutput> {
        // Once for the whole step: forking costs several times less from within the pool.
        self.pool.clone().install(|| self.run(step, size))
    }
}
