//! What ranks must have in common.

use std::{
    hash::{Hash, Hasher},
    mem,
};

use castiron_graph::{Error, Graph, Op, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

/// The matrices of a node that are sampled: with experts, the router and the first expert's.
const SAMPLED_MATRICES: usize = 4;

#[derive(Serialize, Deserialize)]
pub(super) struct Identity {
    version: String,
    model: String,
    fingerprint: u64,
}

impl Identity {
    pub fn of(model: &str, graph: &Graph) -> Result<Self> {
        Ok(Self { version: env!("CARGO_PKG_VERSION").into(), model: model.into(), fingerprint: fingerprint(graph)? })
    }

    /// Names the first rank that differs from rank 0.
    pub fn compare(all: &[Self]) -> Result<()> {
        let first = &all[0];
        for (rank, Self { version, model, fingerprint }) in all.iter().enumerate() {
            let difference = if *version != first.version {
                format!("runs castiron {version}, but rank 0 runs {}; install the same", first.version)
            } else if *fingerprint != first.fingerprint {
                let first = &first.model;
                format!(
                    "has other weights or settings ({model}) than rank 0 ({first}); load the same file, quantized alike"
                )
            } else {
                continue;
            };
            return Err(Error::Ranks(format!("rank {rank} {difference}")));
        }
        Ok(())
    }
}

/// A hash of the ops, their shapes and norms, and a row from each matrix. Reading more would take as long as loading.
fn fingerprint(graph: &Graph) -> Result<u64> {
    let mut hash = Xxh3::new();
    for node in graph.nodes() {
        (mem::discriminant(&node.op), node.op.inputs(), node.width).hash(&mut hash);
        let constants = match &node.op {
            Op::RmsNorm(_, norm) => [&norm.gains[..], &[norm.epsilon]].concat(),
            Op::Bias(_, bias) => bias.to_vec(),
            Op::Scale(_, factor) | Op::SoftCap(_, factor) => vec![*factor],
            // Machines may differ in the last bits of an f64 power.
            Op::Rope(_, rope) => rope.frequencies.iter().map(|&turn| turn as f32).chain([rope.gain]).collect(),
            Op::Attention { shape, .. } => vec![shape.scale, shape.window.unwrap_or(0) as f32],
            Op::Experts(_, experts) => vec![experts.router.chosen as f32, experts.router.renormalize.into()],
            _ => Vec::new(),
        };
        constants.iter().for_each(|constant| constant.to_bits().hash(&mut hash));
        for weight in node.op.weights().into_iter().take(SAMPLED_MATRICES) {
            let middle = weight.outputs() / 2;
            (weight.weight_type(), weight.scale().to_bits(), weight.rows(middle..middle + 1)?).hash(&mut hash);
        }
    }
    Ok(hash.finish())
}
