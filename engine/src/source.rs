//! From a model's name to its open files.

use std::{fmt, path::Path, sync::Arc};

use castiron_graph::Graph;
use castiron_model::{LoadOptions, ModelFile, Vocabulary};

#[cfg(feature = "hub")]
use crate::hub;
use crate::{Error, Options, Result};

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
    /// Weights are encoded and written to a file.
    Quantize,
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

/// The vocabulary and chat template of a model named as for [`Model::load`](crate::Model::load). No weights are
/// needed, and none are fetched.
pub fn open_vocabulary(
    model: impl AsRef<Path>,
    report: impl Fn(Progress) + Send + Sync + 'static,
) -> Result<Vocabulary> {
    match HubId::of(model.as_ref()) {
        Some(id) => hub::open_vocabulary(&id, Arc::new(report)),
        None => Ok(Vocabulary::open(model)?),
    }
}

pub(crate) fn open(model: &Path, report: Report) -> Result<ModelFile> {
    match HubId::of(model) {
        Some(id) => hub::open(&id, report),
        None => Ok(ModelFile::open(model)?),
    }
}

#[cfg(not(feature = "hub"))]
mod hub {
    pub(super) use self::{refuse as open, refuse as open_vocabulary};

    pub(super) fn refuse<T>(id: &super::HubId, _: super::Report) -> crate::Result<T> {
        Err(id.refusal("no such path, and fetching from the hub needs the `hub` feature"))
    }
}

pub(crate) fn graph_of(file: &ModelFile, options: &Options) -> Result<Graph> {
    Ok(file.graph(&LoadOptions { quantize: options.quantize })?)
}

/// `owner/name` or `owner/name:QUANT`.
#[derive(Debug, PartialEq)]
pub(crate) struct HubId<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    pub quant: Option<&'a str>,
}

impl<'a> HubId<'a> {
    /// A path that exists wins.
    pub fn of(model: &'a Path) -> Option<Self> {
        model.to_str().filter(|_| !model.exists()).and_then(Self::parse)
    }

    pub fn refusal(&self, problem: impl Into<String>) -> Error {
        Error::Hub { model: self.to_string(), problem: problem.into() }
    }

    /// `None` for what is more likely a mistyped path, which is never sent to the hub.
    fn parse(text: &'a str) -> Option<Self> {
        let (repository, quant) = text.split_once(':').map_or((text, None), |(left, right)| (left, Some(right)));
        let (owner, name) = repository.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let is_file = text.ends_with(".gguf") || text.ends_with(".safetensors");
        (is_word(owner) && is_word(name) && quant != Some("") && !is_file).then_some(Self { owner, name, quant })
    }
}

impl fmt::Display for HubId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        self.quant.map_or(Ok(()), |quant| write!(f, ":{quant}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hub_ids_are_told_from_paths() {
        assert_eq!(HubId::parse("a/b-3.1:Q4_0"), Some(HubId { owner: "a", name: "b-3.1", quant: Some("Q4_0") }));
        for path in ["model", "models/a.gguf", "./a", "../a", "/a", "a/b/c", "a/", "a/b:", "my models/a", "C:/a"] {
            assert_eq!(HubId::parse(path), None, "{path}");
        }
    }
}
