//! From a model's name to its open files.

use std::{path::Path, sync::Arc};

use castiron_graph::Graph;
use castiron_model::{LoadOptions, ModelFile};

use crate::{Options, Result};

/// How far a stage of loading has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What is being done.
    pub stage: Stage,
    /// Bytes so far.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}

/// A part of loading that can take long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Files come from the hub.
    Download,
    /// Weights go to the device.
    Load,
}

pub(crate) type Report = Arc<dyn Fn(Progress) + Send + Sync>;

/// The graph of a model named as for [`Model::load`](crate::Model::load), on no device.
pub fn load_graph(
    model: impl AsRef<Path>,
    options: &Options,
    report: impl Fn(Progress) + Send + Sync + 'static,
) -> Result<Graph> {
    graph_of(&open(model.as_ref(), Arc::new(report))?, options)
}

pub(crate) fn open(model: &Path, _report: Report) -> Result<ModelFile> {
    Ok(ModelFile::open(model)?)
}

pub(crate) fn graph_of(file: &ModelFile, options: &Options) -> Result<Graph> {
    Ok(file.graph(&LoadOptions { quantize: options.quantize })?)
}
