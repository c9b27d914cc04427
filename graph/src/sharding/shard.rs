//! Builds one rank's graph.

use std::{collections::HashMap, ops::Range, slice, sync::Arc};

use num_integer::gcd;

use super::{
    Sharding,
    blocks::{Block, Columns},
    slices,
};
use crate::{
    Attention, Collective, DeltaNet, DeltaShape, Expert, Experts, Graph, HeadOrder, Op, Result, SharedExpert, Value,
};

/// What stands for a whole value in the shard.
#[derive(Clone, Copy)]
enum Held {
    Whole(Value),
    /// This rank's term of it. The sum is put off, so that a bias and a residual still fuse with the closing matmul.
    Term(Value),
}

struct Builder<'a> {
    source: &'a Graph,
    ranks: &'a Arc<dyn Collective>,
    graph: Graph,
    held: HashMap<Value, Held>,
    parts: HashMap<(Value, Columns), Value>,
}

pub(super) fn build(sharding: &Sharding, ranks: &Arc<dyn Collective>) -> Result<Graph> {
    let source = sharding.graph;
    let mut builder = Builder { source, ranks, graph: Graph::new(), held: HashMap::new(), parts: HashMap::new() };
    for (value, _) in source.values().filter(|(value, _)| sharding.is_whole[value.0]) {
        let held = match sharding.blocks.get(&value) {
            Some(block) => Held::Term(builder.close(value, block)?),
            None => builder.between_blocks(value)?,
        };
        builder.held.insert(value, held);
    }
    builder.whole(source.result()?)?;
    Ok(if builder.is_first() { builder.graph } else { without_head(&builder.graph) })
}

/// Leaves out the chain of ops that follows the last block, on which no sum depends.
fn without_head(graph: &Graph) -> Graph {
    let ends_chain = |op: &Op| matches!(op, Op::AllReduce(..)) || op.inputs().len() != 1;
    let mut last = graph.nodes().len() - 1;
    while !ends_chain(&graph.nodes()[last].op) {
        last = graph.nodes()[last].op.inputs()[0].0;
    }
    let mut kept = Graph::new();
    graph.nodes()[..=last].iter().for_each(|node| _ = kept.push(node.op.clone(), node.rows, node.width));
    kept
}

impl Builder<'_> {
    /// The first rank alone adds what belongs in a sum once.
    fn is_first(&self) -> bool {
        self.ranks.rank() == 0
    }

    fn whole(&mut self, value: Value) -> Result<Value> {
        let whole = match self.held[&value] {
            Held::Whole(whole) => whole,
            Held::Term(term) => self.graph.all_reduce(term, self.ranks)?,
        };
        self.held.insert(value, Held::Whole(whole));
        Ok(whole)
    }

    fn between_blocks(&mut self, value: Value) -> Result<Held> {
        let op = &self.source.node(value).op;
        let inputs = op.inputs();
        let terms: Vec<_> = inputs.iter().filter(|input| matches!(self.held[input], Held::Term(_))).collect();
        let put_off = match (op, &terms[..]) {
            (Op::Bias(..) | Op::Add(..), &[&term]) => Some(term),
            _ => None,
        };
        if let Some(term) = put_off.filter(|_| !self.is_first()) {
            return Ok(self.held[&term]);
        }
        let copy = self.copy(value, self.source.node(value).width, |builder, input| match builder.held[&input] {
            Held::Term(term) if put_off.is_some() => Ok(term),
            _ => builder.whole(input),
        })?;
        Ok(if put_off.is_some() { Held::Term(copy) } else { Held::Whole(copy) })
    }

    /// The same op on other inputs.
    fn copy(
        &mut self,
        value: Value,
        width: usize,
        mut replace: impl FnMut(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let node = self.source.node(value);
        let replaced = node.op.inputs().into_iter().map(|input| Ok((input, replace(self, input)?)));
        let replaced: HashMap<_, _> = replaced.collect::<Result<_>>()?;
        Ok(self.graph.push(node.op.map_inputs(|input| replaced[&input]), node.rows, width))
    }

    /// This rank's term of a block's result.
    fn close(&mut self, value: Value, block: &Block) -> Result<Value> {
        let shares: Vec<_> = block.cuts.iter().map(|cut| cut.share(self.ranks.rank(), self.ranks.size())).collect();
        match &self.source.node(value).op {
            Op::Matmul(inner, weight) => {
                let inner = self.part(*inner, &shares[0])?;
                self.graph.matmul(inner, &slices::columns(weight, &shares[0])?)
            }
            Op::Experts(x, experts) => {
                let routed = experts.routed.iter().map(|expert| self.expert(expert, &shares[0]));
                let shared = experts.shared.as_ref().map(|SharedExpert { expert, score }| {
                    self.expert(expert, &shares[1]).map(|expert| SharedExpert { expert, score: score.clone() })
                });
                let experts = Experts {
                    norm: experts.norm.clone(),
                    router: experts.router.clone(),
                    routed: routed.collect::<Result<_>>()?,
                    shared: shared.transpose()?,
                    gating: experts.gating,
                    residual: experts.residual && self.is_first(),
                };
                let x = self.whole(*x)?;
                self.graph.experts(x, experts)
            }
            _ => unreachable!("only matmuls and experts close a block"),
        }
    }

    fn expert(&self, Expert { matrices: [gate, up, down], biases }: &Expert, share: &Columns) -> Result<Expert> {
        let biases = biases.as_ref().map(|[gate, up, down]| {
            let down = if self.is_first() { down.clone() } else { vec![0.0; down.len()].into() };
            [slices::elements(gate, share), slices::elements(up, share), down]
        });
        let matrices = [slices::rows(gate, share)?, slices::rows(up, share)?, slices::columns(down, share)?];
        Ok(Expert { matrices, biases })
    }

    /// Some columns of a value within a block.
    fn part(&mut self, value: Value, columns: &[Range<usize>]) -> Result<Value> {
        let key = (value, columns.to_vec());
        if let Some(&part) = self.parts.get(&key) {
            return Ok(part);
        }
        let part = match &self.source.node(value).op {
            _ if self.held.contains_key(&value) => {
                let whole = self.whole(value)?;
                self.graph.columns(whole, columns.iter().flat_map(Range::clone).map(|column| column as u32).collect())
            }
            Op::Matmul(x, weight) => {
                let x = self.whole(*x)?;
                self.graph.matmul(x, &slices::rows(weight, columns)?)
            }
            Op::Bias(x, bias) => {
                let x = self.part(*x, columns)?;
                self.graph.bias(x, slices::elements(bias, columns))
            }
            Op::Attention { query, key, value, shape, sinks } => {
                let heads = columns[0].start / shape.head_dim..columns[0].end / shape.head_dim;
                let kv_heads = kv_heads_of(&heads, shape.heads / shape.kv_heads);
                let kv_columns = slices::scaled(&kv_heads, shape.head_dim);
                let shape = Attention { heads: heads.len(), kv_heads: slices::total(&kv_heads), ..*shape };
                let (query, key) = (self.part(*query, columns)?, self.part(*key, &kv_columns)?);
                let (value, sinks) = (self.part(*value, &kv_columns)?, sinks.as_ref().map(|all| all[heads].into()));
                self.graph.attention_with_sinks(query, key, value, shape, sinks)
            }
            Op::SharedAttention { query, source } => {
                let (source, query) = (self.part(*source, columns)?, self.part(*query, columns)?);
                self.graph.shared_attention(query, source)
            }
            Op::DeltaNet { mixed, gate, decay, strength, net } => {
                self.delta_net([*mixed, *gate, *decay, *strength], net, columns)
            }
            _ => self.copy(value, slices::total(columns), |builder, input| builder.part(input, columns)),
        }?;
        self.parts.insert(key, part);
        Ok(part)
    }

    fn delta_net(&mut self, inputs: [Value; 4], net: &DeltaNet, columns: &[Range<usize>]) -> Result<Value> {
        let (shape, [mixed, gate, decay, strength]) = (net.shape, inputs);
        let heads: Vec<_> = columns.iter().map(|run| run.start / shape.value_dim..run.end / shape.value_dim).collect();
        let sharing = if shape.order == HeadOrder::Grouped { shape.value_heads / shape.key_heads } else { 1 };
        let key_heads = heads[0].start / sharing..heads[0].end / sharing;
        let keys = slices::scaled(slice::from_ref(&key_heads), shape.key_dim);
        let sections = [&keys[..], &keys, columns].into_iter().zip((0..).step_by(shape.key_width()));
        let mixed_columns: Columns =
            sections.flat_map(|(runs, at)| runs.iter().map(move |run| at + run.start..at + run.end)).collect();
        let inputs = [
            self.part(mixed, &mixed_columns)?,
            self.part(gate, columns)?,
            self.part(decay, &heads)?,
            self.part(strength, &heads)?,
        ];
        let net = DeltaNet {
            shape: DeltaShape { key_heads: key_heads.len(), value_heads: slices::total(&heads), ..shape },
            convolution: slices::elements(&net.convolution, &slices::scaled(&mixed_columns, shape.taps)),
            decay_rates: slices::elements(&net.decay_rates, &heads),
            decay_biases: slices::elements(&net.decay_biases, &heads),
            norm: net.norm.clone(),
        };
        self.graph.delta_net(inputs, net)
    }
}

/// The key heads for these query heads, of which `group` share one. In a shard too every key head must have equally many
/// queries, so some are repeated if the queries are not whole groups.
fn kv_heads_of(heads: &Range<usize>, group: usize) -> Vec<Range<usize>> {
    let is_one_group = heads.start / group == (heads.end - 1) / group;
    let sharing = if is_one_group { heads.len() } else { gcd(gcd(heads.start, heads.end), group) };
    let mut runs: Vec<Range<usize>> = Vec::new();
    for kv_head in heads.clone().step_by(sharing).map(|head| head / group) {
        match runs.last_mut() {
            Some(run) if run.end == kv_head => run.end += 1,
            _ => runs.push(kv_head..kv_head + 1),
        }
    }
    runs
}
