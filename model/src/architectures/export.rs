//! A model as a GGUF file holds it, for whoever writes one.

use super::{
    Architecture, Catalog,
    builder::{DIVISORS, LONG_DIVISORS, SHORT_DIVISORS},
    catalog::{Part, Parts},
    gpt_oss::GGUF_GATING,
    names::split_layer,
};
use crate::{
    Error, Result,
    config::{Config, RopeConfig, Scaling},
    gguf::Field,
    tensor::Tensor,
};
use castiron_graph::Gating;

pub(crate) struct Export {
    /// `general.architecture`, and the keys that start with its name.
    pub metadata: Vec<(String, Field)>,
    /// Layer by layer, under their GGUF names and in GGUF's order. A tensor whose name has `_exps.` has a part for each
    /// expert, and any other has one. A matrix is made only when it is read.
    pub tensors: Vec<(String, Vec<Tensor>)>,
}

/// How GGUF orders a tensor that a folder holds.
#[derive(Clone)]
pub(super) enum Reordering {
    /// For each place in a period of rows, the row that it takes.
    Rows(Vec<usize>),
    /// For each of the equal runs of columns, the run that it takes.
    Columns(Vec<usize>),
}

impl Export {
    /// The catalog must be one that a graph can be built from, which checks its shapes.
    pub fn new(architecture: &Architecture, config: &Config, catalog: Catalog) -> Result<Self> {
        let (path, is_gguf) = (catalog.path, catalog.is_gguf());
        if let Some(setting) = beyond_gguf(config) {
            return Err(Error::unsupported(path, format!("{setting}, in a GGUF file,")));
        }
        let mut metadata = vec![("general.architecture".into(), architecture.name.into())];
        metadata
            .extend(config.metadata().into_iter().map(|(key, value)| (format!("{}.{key}", architecture.name), value)));

        let exported = |(name, parts): (String, Parts)| {
            let within = split_layer(&name, "blk.").1;
            let stem = within.strip_suffix(".weight").or(within.strip_suffix(".bias")).unwrap_or(within);
            let reordering = (architecture.gguf_order)(stem, config).filter(|_| !is_gguf);
            let reordered = |Part { name, tensor, .. }| match reordering.clone() {
                None => Ok(tensor),
                Some(Reordering::Rows(order)) => Ok(tensor.pick_rows(order.len(), order)),
                Some(Reordering::Columns(order)) => tensor.reorder_columns(order).ok_or_else(|| {
                    Error::unsupported(path, format!("reordering the columns within the blocks of {name}"))
                }),
            };
            Ok((name, parts.into_values().map(reordered).collect::<Result<_>>()?))
        };
        let mut tensors = catalog.into_entries().into_iter().map(exported).collect::<Result<Vec<_>>>()?;
        tensors.extend(divisors(&config.rope));
        tensors.sort_by_key(|(name, _)| split_layer(name, "blk.").0);
        Ok(Self { metadata, tensors })
    }
}

/// A setting for which GGUF has no key.
fn beyond_gguf(config: &Config) -> Option<&'static str> {
    let gating = config.experts.map(|experts| experts.gating);
    if gating.is_some_and(|gating| matches!(gating, Gating::Clamped { .. }) && gating != GGUF_GATING) {
        return Some("another swiglu_alpha or swiglu_limit than the usual");
    }
    let scaled =
        config.window_rope.as_ref().is_some_and(|rope| rope.scaling != Scaling::None || rope.divisors.is_some());
    scaled.then_some("RoPE scaling in sliding layers")
}

fn divisors(rope: &RopeConfig) -> impl Iterator<Item = (String, Vec<Tensor>)> {
    let first = if rope.long_divisors.is_some() { SHORT_DIVISORS } else { DIVISORS };
    [(first, &rope.divisors), (LONG_DIVISORS, &rope.long_divisors)].into_iter().filter_map(|(name, divisors)| {
        let values = divisors.as_ref()?.iter().map(|&divisor| divisor as f32);
        Some((name.into(), vec![Tensor::from_values(vec![values.len()], values)]))
    })
}
