//! What a model is and what it would take, from its headers.

use std::{path::Path, sync::Arc};

use castiron_graph::{Attention, DeltaShape, Error::OutOfMemory, Limits};

use crate::{
    Device, Error, MemoryNeeded, ModelInfo, Options, Placement, Progress, Result, SamplingDefaults, placement,
    sizing::{self, Room},
    source,
};

/// A description of a model that has not been loaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// Its architecture and its mix of types.
    pub info: ModelInfo,
    /// The shape of each layer of attention.
    pub attentions: Vec<Attention>,
    /// The shape of each recurrent layer.
    pub delta_nets: Vec<DeltaShape>,
    /// Its own sampling settings.
    pub sampling: SamplingDefaults,
    /// The device that the sizes are for.
    pub device: Device,
    /// The context that was asked for, or else the one that a load would choose.
    pub context: usize,
    /// What one sequence of that length takes.
    pub memory: MemoryNeeded,
    /// What each device would hold, unless they have no room for it even together.
    pub placement: Option<Placement>,
}

/// Describes a model named as for [`Model::load`](crate::Model::load), as it would run with these options. No matrix
/// is read.
pub fn inspect(
    model: impl AsRef<Path>,
    options: &Options,
    report: impl Fn(Progress) + Send + Sync + 'static,
) -> Result<Inspection> {
    let file = source::open(model.as_ref(), Arc::new(report))?;
    let (graph, info, device) = (source::graph_of(&file, options)?, file.info().clone(), Device::open(options)?);
    let (Limits { context, .. }, placement) = match placement::place(&graph, &device, info.trained_context, options) {
        Ok(placed) => (placed.limits, Some(placed.placement)),
        Err(Error::Backend(OutOfMemory { .. })) => {
            (sizing::limits(options, &Room::on(&device, &graph, info.trained_context, options)?)?, None)
        }
        Err(error) => return Err(error),
    };
    Ok(Inspection {
        info,
        attentions: graph.values().filter_map(|(value, _)| graph.attention_shape(value)).collect(),
        delta_nets: graph.delta_nets().collect(),
        sampling: file.sampling_defaults()?,
        memory: MemoryNeeded::of(&graph, context, &device, options)?,
        device,
        context,
        placement,
    })
}
