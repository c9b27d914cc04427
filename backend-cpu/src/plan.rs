//! Compiles a graph into stages, and runs them.

use std::{collections::HashMap, ops::Range, sync::Arc};

use castiron_graph::{
    Choice, Collective, Graph, GuestPlan, Interleaved, Limits, Node, Op, Progress, Readback, Result, Row, Rows,
    Signature, Step, StepOutput, StepSize, Value, Weight,
    fusion::{self, Accepts, AttentionStage, Keys, Stage},
    host::Evaluate,
};

use crate::{
    attention::Cache,
    buffer::{Buffer, size},
    cores::Cores,
    delta_net::Recurrence,
    experts::{self, Mixture},
    math,
    matmul::{Activations, Demand, FEW_ROWS, Matmul, Matrices, Matrix, Scratch, Use},
    rope::Angles,
    simd::Simd,
    single,
    team::Team,
    workspace::Workspace,
};

const FUSIONS: Accepts = Accepts { norm_sums: 0, ..Accepts::EVERYTHING };

enum Work<S: Simd> {
    Matmul(Rows, Matmul<S>),
    Attention(AttentionStage),
    DeltaNet([Value; 4], Recurrence),
    Experts(Rows, Value, Mixture<S>),
    /// An embedding that is also multiplied, and so is read from its repacked copy.
    TiedEmbed(Matrix<S>),
    AllReduce(Value, Arc<dyn Collective>),
    /// By its index, with its inputs.
    Guest(usize, Vec<Value>),
    Single(Node),
}

/// The step in hand.
pub struct Batch<'a> {
    pub signature: Signature,
    pub step: &'a Step,
    pub rows: Vec<Row<'a>>,
    /// The rows of each span.
    pub spans: Vec<Range<usize>>,
}

/// A compiled graph. Of the weights as they were given, it keeps only those that it reads in place.
pub struct Program<S: Simd> {
    simd: S,
    team: Arc<Team>,
    signature: Signature,
    guarded: bool,
    /// Each with its outputs.
    stages: Vec<(Work<S>, Vec<Value>)>,
    result: Value,
    guests: Vec<GuestPlan>,
    matrices: Matrices,
    workspace: Workspace,
    activations: Activations,
    scratch: Scratch,
    angles: Angles,
    caches: HashMap<Value, Cache>,
    /// What a stage keeps between its passes.
    spare: Buffer,
}

impl<S: Simd> Program<S> {
    pub fn new(
        simd: S,
        team: &Arc<Team>,
        graph: &Graph,
        signature: Signature,
        limits: &Limits,
        progress: Progress,
    ) -> Result<Self> {
        let own =
            |guests, progress: Progress| Self::with_guests(simd, team, graph, signature, limits, guests, progress);
        GuestPlan::compile_all(graph, limits, false, progress, own)
    }

    fn with_guests(
        simd: S,
        team: &Arc<Team>,
        graph: &Graph,
        signature: Signature,
        limits: &Limits,
        guests: Vec<GuestPlan>,
        progress: Progress,
    ) -> Result<Self> {
        let (mut demand, mut spare_width, mut weights) = (Demand::default(), 0, Vec::new());
        let (mut angles, mut caches, cores) = (Angles::default(), HashMap::new(), Cores { simd, team });
        for (value, node) in graph.values().filter(|(_, node)| node.guest.is_none()) {
            match &node.op {
                Op::Matmul(_, weight) => {
                    demand.allow(limits.rows, limits.rows / FEW_ROWS, weight.inputs());
                    weights.push((weight, Use::Plain));
                }
                Op::Rope(_, rope) => angles.add(rope, limits.rows)?,
                Op::Attention { shape, .. } => _ = caches.insert(value, Cache::new(*shape, limits)?),
                Op::DeltaNet { net, .. } => spare_width = spare_width.max(net.shape.mixed_width()),
                Op::Experts(_, experts) => {
                    experts::allow(experts, limits.rows, &mut demand);
                    spare_width = spare_width.max(experts::spare_width(experts));
                    weights.extend(experts::weights(experts));
                }
                _ => (),
            }
        }
        let fused = fusion::fuse(graph, FUSIONS);
        let workspace = Workspace::new(graph, &fused, limits)?;
        let (activations, scratch) = (Activations::new(simd, demand)?, Scratch::new(cores)?);
        let spare = Buffer::dense(size([limits.rows, spare_width, size_of::<f32>()]))?;
        let matrices = Matrices::load(cores, &weights, progress)?;

        let compile = |stage: Stage| {
            let outputs = stage.outputs();
            let node = graph.node(outputs[0]);
            let work = match (stage, &node.op) {
                (Stage::Matmul(stage), _) => Work::Matmul(node.rows, Matmul::new(stage, &matrices)),
                (Stage::Guest(stage), _) => Work::Guest(stage.guest, stage.inputs),
                (Stage::Attention(stage), _) => Work::Attention(stage),
                (_, Op::DeltaNet { mixed, gate, decay, strength, net }) => {
                    Work::DeltaNet([*mixed, *gate, *decay, *strength], Recurrence::new(net, limits)?)
                }
                (_, Op::Experts(x, experts)) => Work::Experts(node.rows, *x, Mixture::new(experts, &matrices)),
                (_, Op::Embed(table)) => {
                    matrices.find(table, Use::Plain).map_or(Work::Single(node.clone()), Work::TiedEmbed)
                }
                (_, Op::AllReduce(x, ranks)) => Work::AllReduce(*x, ranks.clone()),
                _ => Work::Single(node.clone()),
            };
            Ok((work, outputs))
        };
        let stages = fused.into_iter().map(compile).collect::<Result<_>>()?;
        let (team, guarded, result) = (team.clone(), limits.guarded, graph.result()?);
        Ok(Self {
            simd,
            team,
            signature,
            guarded,
            stages,
            result,
            guests,
            matrices,
            workspace,
            activations,
            scratch,
            angles,
            caches,
            spare,
        })
    }
}

impl<S: Simd> Evaluate for Program<S> {
    fn evaluate(&mut self, step: &Step, size: StepSize) -> Result<StepOutput> {
        let (cores, batch) = (Cores { simd: self.simd, team: &self.team }, Batch::new(self.signature, step));
        let [all_tiled, outputs_tiled] = [Rows::All, Rows::Outputs].map(|rows| batch.tiled(self.simd, rows));
        let tiled = |rows: &Rows| if *rows == Rows::All { &all_tiled[..] } else { &outputs_tiled };
        // Every write is checked against its buffer, so the guard need only poison them.
        if self.guarded {
            self.workspace.poison();
        }
        self.angles.forget();
        for (work, outputs) in &mut self.stages {
            let Some((inputs, mut results)) = self.workspace.split(outputs, size) else { continue };
            let (room, spare) = ((&mut self.activations, &self.scratch), self.spare.floats());
            match work {
                Work::Matmul(rows, stage) => stage.run(cores, &inputs, tiled(rows), results, room),
                Work::Attention(stage) => {
                    let owner = if let Keys::Shared(owner) = stage.keys { owner } else { stage.node };
                    let cache = self.caches.get_mut(&owner).expect("every attention node has a cache");
                    cache.attend(cores, stage, &batch, &inputs, results[0], &mut self.angles)?
                }
                Work::DeltaNet(values, net) => {
                    net.run(cores, &batch, values.map(|value| inputs.get(value)), results[0], spare)
                }
                Work::Experts(rows, x, mixture) => {
                    mixture.run(cores, inputs.get(*x), tiled(rows), results[0], room, spare)
                }
                Work::TiedEmbed(table) => {
                    single::embed(cores, &batch, results[0], |token, row| table.decode_row(token, row))
                }
                Work::AllReduce(x, ranks) => {
                    results[0].copy_from_slice(inputs.get(*x));
                    ranks.sum_on_host(results[0])?
                }
                Work::Guest(guest, values) => {
                    let rows = size.of(self.guests[*guest].rows());
                    let row_of = |input: usize, row| {
                        let all = inputs.get(values[input]);
                        &all[row * (all.len() / rows)..]
                    };
                    let outputs = self.guests[*guest].run(step, row_of)?;
                    results.iter_mut().zip(outputs).for_each(|(result, values)| result.copy_from_slice(&values));
                }
                Work::Single(node) => single::run(cores, node, &batch, &inputs, results[0], &mut self.angles),
            }
        }
        Ok(batch.read_back(cores, self.workspace.get(self.result, size)))
    }

    fn stored(&self, weight: &Arc<Weight>) -> Option<Interleaved> {
        Some(self.matrices.find::<S>(weight, Use::Plain)?.interleaved())
    }
}

impl<'a> Batch<'a> {
    fn new(signature: Signature, step: &'a Step) -> Self {
        let mut end = 0;
        let spans = step.spans.iter().map(|span| {
            let start = end;
            end += span.input.rows(signature.input_width);
            start..end
        });
        Self { signature, step, rows: step.rows(signature.input_width).collect(), spans: spans.collect() }
    }

    /// Whether each row goes to the tile unit. That depends on its own span alone, as its bits must.
    fn tiled<S: Simd>(&self, simd: S, rows: Rows) -> Vec<bool> {
        let spans = self.step.spans.iter().zip(&self.spans);
        let counts = spans.map(|(span, all)| if rows == Rows::All { all.len() } else { span.outputs });
        counts.flat_map(|count| std::iter::repeat_n(count > FEW_ROWS && simd.tiles().is_some(), count)).collect()
    }

    fn read_back<S: Simd>(&self, cores: Cores<S>, result: &[f32]) -> StepOutput {
        let Signature { result_rows, result_width, .. } = self.signature;
        let (rows, values): (Vec<_>, Vec<_>) =
            self.signature.output_rows(self.step, result, result_rows, result_width).unzip();
        if self.step.readback == Readback::Values {
            return StepOutput { values: values.concat(), ..StepOutput::default() };
        }
        let mut choices = vec![Choice { token: 0, logprob: 0.0 }; rows.len()];
        cores.each(
            &mut choices,
            result_width,
            #[inline(always)]
            |index, choice| {
                let token = rows[index].token(values[index]);
                *choice = Choice { token, logprob: math::log_probability(cores.simd, values[index], token as usize) };
            },
        );
        let likeliest = (0..rows.len()).map(|index| rows[index].likeliest(values[index], choices[index])).collect();
        StepOutput { values: Vec::new(), choices, likeliest }
    }
}
