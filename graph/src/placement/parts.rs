//! Finds the parts of a graph that a guest can take. None cuts through a fused stage.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use crate::{
    Backend, EXACT_ROWS, Graph, Guest, Limits, Op, Part, Result, Rows, Value,
    fusion::{self, Accepts, AttentionStage, Keys, MatmulStage, Products, Stage},
};

/// A matrix is worth sending over the bus in a step of this many rows: the CPU reads it faster than the bus carries it,
/// but falls behind when arithmetic sets its pace.
const ROWS_WORTH_STREAMING: usize = 2 * EXACT_ROWS;

/// The nodes between some values and others.
pub(super) struct Piece {
    pub part: Part,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
}

impl Piece {
    /// Consecutive blocks as one, if there are any.
    pub fn of_blocks(blocks: &[Self]) -> Option<Self> {
        let (inputs, outputs) = (blocks.first()?.inputs.clone(), blocks.last()?.outputs.clone());
        Some(Self { part: Part::Layers, inputs, outputs })
    }

    pub fn guest(&self, graph: &Graph, backend: &Arc<dyn Backend>, limits: &Limits) -> Result<Guest> {
        let may_stream = matches!(self.part, Part::Experts | Part::FeedForward | Part::Projection)
            && graph.node(self.outputs[0]).rows == Rows::All;
        let output = |&output: &Value| Ok((output, graph.extract(&self.inputs, output)?));
        Ok(Guest {
            backend: backend.clone(),
            part: self.part,
            inputs: self.inputs.clone(),
            outputs: self.outputs.iter().map(output).collect::<Result<_>>()?,
            streamed_from: Some(ROWS_WORTH_STREAMING).filter(|&rows| may_stream && rows <= limits.rows),
        })
    }
}

/// The pieces that hold matrices and no cache, those that hurt least on a slower device first.
pub(super) fn stateless(graph: &Graph) -> Vec<Piece> {
    let stages = fusion::fuse(graph, Accepts::EVERYTHING);
    let (last_readers, mut pieces) = (last_readers(graph, &stages), Vec::new());
    let mut rest = stages.iter().enumerate().peekable();
    while let Some((index, stage)) = rest.next() {
        let (mut inputs, mut outputs) = (stage.inputs(graph), stage.outputs());
        inputs.dedup();
        let part = match (stage, &graph.node(outputs[0]).op) {
            (Stage::Single(_), Op::Embed(table)) => {
                let is_product = |op: &Op| matches!(op, Op::Matmul(_, weight) if Arc::ptr_eq(weight, table));
                if graph.nodes().iter().any(|node| is_product(&node.op)) { Part::Output } else { Part::Embedding }
            }
            (Stage::Single(_), Op::Experts(..)) => Part::Experts,
            (Stage::Matmul(MatmulStage { products: Products::Gated { output, .. }, .. }), _) => {
                let is_down = |(_, next): &(usize, &Stage)| {
                    matches!(next, Stage::Matmul(_))
                        && last_readers.get(output) == Some(&(index + 1))
                        && next.inputs(graph).iter().all(|input| input == output || inputs.contains(input))
                        && next.outputs().len() == 1
                };
                outputs = rest.next_if(is_down).map_or(outputs, |(_, down)| down.outputs());
                Part::FeedForward
            }
            (Stage::Matmul(_), _) if !stages[index + 1..].iter().any(|later| matches!(later, Stage::Matmul(_))) => {
                Part::Output
            }
            (Stage::Matmul(_), _) => Part::Projection,
            _ => continue,
        };
        pieces.push(Piece { part, inputs, outputs });
    }
    // The last layer goes first, since prompts skip most of it.
    pieces.reverse();
    pieces.sort_by_key(|piece| piece.part);
    pieces
}

/// The shortest runs of stages that take one value and give one, such as half a layer. They are consecutive, have every
/// row of a step, and follow any guests' nodes.
pub(super) fn blocks(graph: &Graph) -> Vec<Piece> {
    let stages = fusion::fuse(graph, Accepts::EVERYTHING);
    let last_readers = last_readers(graph, &stages);
    let (mut blocks, mut live, mut input) = (Vec::new(), BTreeSet::new(), None);
    for (index, stage) in stages.iter().enumerate() {
        let outputs = stage.outputs();
        let node = graph.node(outputs[0]);
        if matches!(stage, Stage::Guest(_)) || matches!(node.op, Op::Input | Op::Embed(_)) {
            (blocks, input) = (Vec::new(), None);
        } else if node.rows == Rows::Outputs {
            break;
        }
        live.extend(outputs.into_iter().map(Held::Value));
        live.extend(if let Stage::Attention(stage) = stage { Some(Held::Cache(stage.node)) } else { None });
        let is_shared_later = |cache: Value| {
            let shares = |stage: &Stage| matches!(stage, Stage::Attention(AttentionStage { keys: Keys::Shared(source), .. }) if *source == cache);
            stages[index + 1..].iter().any(shares)
        };
        live.retain(|held| match *held {
            Held::Value(value) => last_readers.get(&value).is_none_or(|&last| last > index),
            Held::Cache(node) => is_shared_later(node),
        });
        if let (1, Some(&Held::Value(output))) = (live.len(), live.first()) {
            let block = |input| Piece { part: Part::Layers, inputs: vec![input], outputs: vec![output] };
            blocks.extend(input.replace(output).map(block));
        }
    }
    blocks
}

/// What a later stage may need of an earlier one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Held {
    Value(Value),
    Cache(Value),
}

fn last_readers(graph: &Graph, stages: &[Stage]) -> HashMap<Value, usize> {
    let reads = |(index, stage): (usize, &Stage)| stage.inputs(graph).into_iter().map(move |input| (input, index));
    stages.iter().enumerate().flat_map(reads).collect()
}
