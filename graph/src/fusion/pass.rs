//! Finds the stages of a graph.

use std::sync::Arc;

use super::{Accepts, GuestStage, MatmulStage, Product, Products, Stage};
use crate::{Graph, Guest, Op, Value, Weight};

/// Groups the graph's ops into stages, in an order in which they can run.
///
/// A value disappears into a stage only if nothing outside the stage reads it. Nodes that the result does not depend
/// on are left out, so the last stage has one output, the result.
pub fn fuse(graph: &Graph, accepts: Accepts) -> Vec<Stage> {
    let mut pass = Pass::new(graph, accepts);
    let mut gathered = pass.gather();
    let mut stages = Vec::new();
    for (value, node) in graph.values() {
        if !pass.pending[value.0] {
            continue;
        }
        let stage = match node.op {
            Op::RmsNorm(_, ref norm) if norm.gains.len() == node.width && pass.moves_into_matmuls(value) => continue,
            Op::Matmul(input, _) => Stage::Matmul(pass.matmuls(input, value)),
            _ => gathered.remove(&value).unwrap_or(Stage::Single(value)),
        };
        for output in stage.outputs() {
            pass.pending[output.0] = false;
            pass.computed[output.0] = true;
        }
        stages.push(stage);
    }
    gather_guests(graph, stages)
}

/// Puts each guest's stages into one, in the place of its first.
fn gather_guests(graph: &Graph, all: Vec<Stage>) -> Vec<Stage> {
    let guest_of = |stage: &Stage| graph.node(stage.outputs()[0]).guest;
    let mut lent = vec![Vec::new(); graph.guests().len()];
    all.iter().for_each(|stage| guest_of(stage).into_iter().for_each(|guest| lent[guest].push(stage.clone())));
    let gathered = all.into_iter().filter_map(|stage| {
        let Some(guest) = guest_of(&stage) else { return Some(stage) };
        let (stages, Guest { inputs, outputs, .. }) = (std::mem::take(&mut lent[guest]), &graph.guests()[guest]);
        let (inputs, outputs) = (inputs.clone(), outputs.iter().map(|&(output, _)| output).collect());
        (!stages.is_empty()).then_some(Stage::Guest(GuestStage { guest, inputs, outputs, stages }))
    });
    gathered.collect()
}

/// A matmul node and its matrix.
type Matmul<'a> = (Value, &'a Arc<Weight>);

/// Matmuls of one input that run as a stage.
struct Group<'a> {
    matmuls: Vec<Matmul<'a>>,
    gate: Option<Gate>,
}

/// The nodes of `activation(gate) * up` that follow the two matmuls.
struct Gate {
    activated: Value,
    products: Products,
}

pub(super) struct Pass<'a> {
    pub(super) graph: &'a Graph,
    pub(super) accepts: Accepts,
    /// The needed nodes that read each value, in order. One that reads it twice is listed twice.
    readers: Vec<Vec<Value>>,
    /// Needed, and in no stage so far.
    pub(super) pending: Vec<bool>,
    /// Written by a stage so far.
    computed: Vec<bool>,
}

impl<'a> Pass<'a> {
    fn new(graph: &'a Graph, accepts: Accepts) -> Self {
        let count = graph.nodes().len();
        let (mut readers, mut pending) = (vec![Vec::new(); count], vec![false; count]);
        for (value, node) in graph.values().rev() {
            pending[value.0] |= value.0 + 1 == count || !readers[value.0].is_empty();
            if pending[value.0] {
                if let Op::SharedAttention { source, .. } = node.op {
                    pending[source.0] = true;
                }
                node.op.inputs().into_iter().for_each(|input| readers[input.0].insert(0, value));
            }
        }
        Self { graph, accepts, readers, pending, computed: vec![false; count] }
    }

    pub(super) fn op(&self, value: Value) -> &'a Op {
        &self.graph.node(value).op
    }

    pub(super) fn sole_reader(&self, value: Value) -> Option<Value> {
        match self.readers[value.0][..] {
            [reader] => Some(reader),
            _ => None,
        }
    }

    /// The one node that reads a product, if the backend takes epilogues.
    fn epilogue(&self, value: Value) -> Option<(Value, &'a Op)> {
        self.sole_reader(value).filter(|_| self.accepts.epilogue).map(|reader| (reader, self.op(reader)))
    }

    fn moves_into_matmuls(&self, norm: Value) -> bool {
        let all_readers = |group: &Group| group.matmuls.len() == self.readers[norm.0].len();
        self.accepts.norm && self.groups(norm).first().is_some_and(all_readers)
    }

    /// Divides the matmuls that read `input` among stages: each gated pair has one, and the rest share theirs.
    fn groups(&self, input: Value) -> Vec<Group<'a>> {
        let matmul = |&reader: &Value| match self.op(reader) {
            Op::Matmul(_, weight) => Some((reader, weight)),
            _ => None,
        };
        let mut rest: Vec<Matmul> = self.readers[input.0].iter().filter_map(matmul).collect();
        let mut groups: Vec<Group> = rest.iter().filter_map(|&gate| self.gated_pair(gate, &rest)).collect();
        rest.retain(|(value, _)| !groups.iter().any(|group| group.holds(*value)));
        groups.extend(rest.chunks(self.accepts.merged.max(1)).map(|run| Group { matmuls: run.to_vec(), gate: None }));
        groups
    }

    fn gated_pair(&self, gate: Matmul<'a>, siblings: &[Matmul<'a>]) -> Option<Group<'a>> {
        let (activated, &Op::Activate(_, activation)) = self.epilogue(gate.0)? else { return None };
        let (output, Op::Mul(..)) = self.epilogue(activated)? else { return None };
        let up = *siblings.iter().find(|(up, _)| self.sole_reader(*up) == Some(output))?;
        let products = Products::Gated { gate: gate.1.clone(), up: up.1.clone(), activation, output };
        (self.accepts.merged >= 2 && activation.never_grows())
            .then(|| Group { matmuls: vec![gate, up], gate: Some(Gate { activated, products }) })
    }

    /// The stage that holds `matmul`, a reader of `input`.
    fn matmuls(&mut self, input: Value, matmul: Value) -> MatmulStage {
        let group = self.groups(input).into_iter().find(|group| group.holds(matmul));
        let Group { matmuls, gate } = group.expect("every matmul of an input is in one of its groups");
        matmuls.iter().for_each(|(value, _)| self.pending[value.0] = false);
        let products = match gate {
            Some(Gate { activated, products }) => {
                self.pending[activated.0] = false;
                products
            }
            None => Products::Separate(matmuls.into_iter().map(|matmul| self.product(matmul)).collect()),
        };
        match self.op(input) {
            Op::RmsNorm(plain, norm) if !self.computed[input.0] => {
                MatmulStage { input: *plain, norm: Some(norm.clone()), products }
            }
            _ => MatmulStage { input, norm: None, products },
        }
    }

    fn product(&mut self, (output, weight): Matmul) -> Product {
        let mut product = Product { weight: weight.clone(), bias: None, residual: None, output };
        if let Some((biased, Op::Bias(_, bias))) = self.epilogue(product.output) {
            self.pending[biased.0] = false;
            (product.bias, product.output) = (Some(bias.clone()), biased);
        }
        // The graph adds only values with the same rows.
        if let Some((sum, &Op::Add(a, b))) = self.epilogue(product.output) {
            let residual = if a == product.output { b } else { a };
            if self.computed[residual.0] {
                (product.residual, product.output) = (Some(residual), sum);
            }
        }
        product
    }
}

impl Group<'_> {
    fn holds(&self, matmul: Value) -> bool {
        self.matmuls.iter().any(|(value, _)| *value == matmul)
    }
}
