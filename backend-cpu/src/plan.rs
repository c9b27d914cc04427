//! Compiles a graph into stages, and runs them.

use std::{collections::HashMap, sync::Arc};

use castiron_graph::{
    Choice, Graph, Limits, Node, Op, Progress, Result, Row, Signature, Step, StepOutput, StepSize, Value, Weight,
    fusion::{self, Accepts, Stage},
    host::Evaluate,
};
use rayon::ThreadPool;

use crate::{
    attention::Attention,
    math,
    matmul::{Activations, Matmul, Matrix},
    rope::Angles,
    simd::Simd,
    single::{self, Batch},
    workspace::Workspace,
};

enum Work<S> {
    Matmul(Matmul<S>),
    Attention(Attention),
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
        let (mut widest_input, mut widest_head, mut weight_bytes) = (0, 0, HashMap::new());
        for node in graph.nodes() {
            match &node.op {
                Op::Matmul(_, weight) => {
                    widest_input = widest_input.max(weight.inputs());
                    weight_bytes.insert(Arc::as_ptr(weight), weight.bytes().len() as u64);
                }
                Op::Rope(_, rope) => widest_head = widest_head.max(rope.head_dim),
                Op::Scale(..) | Op::SoftCap(..) | Op::Columns(..) | Op::DeltaNet { .. } | Op::Experts(..) => {
                    return Err(castiron_graph::Error::Unsupported(
                        "the CPU backend lacks one of the graph's ops".into(),
                    ));
                }
                _ => (),
            }
        }
        let fused = fusion::fuse(graph, Accepts::EVERYTHING);
        let workspace = Workspace::new(graph, &fused, limits)?;
        let activations = Activations::new(limits.rows, widest_input)?;
        let angles = Angles::new(limits.rows, widest_head)?;

        let (mut matrices, mut loaded, total) = (HashMap::new(), 0, weight_bytes.values().sum());
        let mut load = |weight: &Arc<Weight>| {
            if let Some(matrix) = matrices.get(&Arc::as_ptr(weight)) {
                return Ok(Arc::clone(matrix));
            }
            let matrix = Arc::new(pool.install(|| Matrix::new(weight))?);
            matrices.insert(Arc::as_ptr(weight), matrix.clone());
            loaded += weight.bytes().len() as u64;
            progress(loaded, total);
            Ok(matrix)
        };
        let compile = |stage: Stage| {
            let outputs = stage.outputs();
            let work = match stage {
                Stage::Matmul(stage) => Work::Matmul(Matmul::new(stage, &mut load)?),
                Stage::Attention(stage) => Work::Attention(Attention::new(stage, limits)?),
                Stage::Single(value) => Work::Single(graph.node(value).clone()),
            };
            Ok((work, outputs))
        };
        let stages = fused.into_iter().map(compile).collect::<Result<_>>()?;
        let (pool, guarded, result) = (pool.clone(), limits.guarded, graph.result()?);
        Ok(Self { simd, pool, signature, guarded, stages, result, workspace, activations, angles })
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
                Work::Attention(stage) => stage.run(simd, &rows, &inputs, results[0], &mut self.angles)?,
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
