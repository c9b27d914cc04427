//! The pass that cuts a graph among ranks, for tensor parallelism.
//!
//! A *block* starts with matmuls, treats heads or columns one by one, and closes with one more matmul: attention, a delta
//! net or a gated feed-forward network. A rank takes some rows of the first matrices and the matching columns of the last,
//! so its result is one term of a sum, which [`Op::AllReduce`] completes. Each expert is cut in the same way. Every rank
//! computes all that lies between blocks.

mod blocks;
mod shard;
mod slices;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc};

use blocks::Block;

use crate::{Collective, Error, Graph, Op, Result, Value};

/// Where a graph is cut, for some number of ranks.
#[derive(Debug)]
pub struct Sharding<'a> {
    graph: &'a Graph,
    ways: usize,
    /// By the node that closes them.
    blocks: HashMap<Value, Block>,
    /// Whether all of a value's columns are needed. Values within a block are not.
    is_whole: Vec<bool>,
}

impl<'a> Sharding<'a> {
    /// Fails with the reason if the graph cannot be cut so many ways. No weight is read.
    pub fn new(graph: &'a Graph, ways: usize) -> Result<Self> {
        let refuse = |reason| Error::Unsupported(format!("the model cannot be cut {ways} ways: {reason}"));
        let (mut blocks, mut is_whole) = (HashMap::new(), vec![false; graph.nodes().len()]);
        is_whole[graph.result()?.0] = true;
        for (value, node) in graph.values().rev() {
            if !is_whole[value.0] {
                continue;
            }
            if let Op::Attention { .. } | Op::SharedAttention { .. } | Op::DeltaNet { .. } = node.op {
                return Err(refuse(
                    "its heads are mixed before their output matrix, as by act-order (desc_act)".into(),
                ));
            }
            let block = Block::closed_by(graph, value, blocks.len());
            let inputs = block.as_ref().map_or_else(|| node.op.inputs(), |block| block.inputs.clone());
            inputs.into_iter().for_each(|input| is_whole[input.0] = true);
            blocks.extend(block.map(|block| (value, block)));
        }
        match blocks.iter().min_by_key(|&(value, block)| (block.most_ways(), value)) {
            None => Err(refuse("it has no attention and no feed-forward network".into())),
            Some((_, tightest)) if !(1..=tightest.most_ways()).contains(&ways) => Err(refuse(tightest.limit())),
            Some(_) => Ok(Self { graph, ways, blocks, is_whole }),
        }
    }

    /// The graph of one rank. Its weights are views of the whole ones, and are put together as a backend reads them.
    ///
    /// Rank zero's result is that of the whole graph. The others leave out the last norm and the output head.
    pub fn shard(&self, ranks: &Arc<dyn Collective>) -> Result<Graph> {
        if ranks.size() != self.ways {
            return Err(Error::Shape(format!("a graph that is cut {} ways has {} ranks", self.ways, ranks.size())));
        }
        shard::build(self, ranks)
    }
}
