//! One file for each family of models, over the blocks of [`Builder`].
//!
//! A family's file says how its settings and tensors differ from the usual, and builds its graph. The graph is built
//! from a [`Catalog`], which holds the tensors of either format under their GGUF names.

mod blocks;
mod builder;
mod catalog;
mod export;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod llama;
mod matmuls;
mod mistral;
mod names;
mod olmo2;
mod phi3;
mod qwen;
mod qwen35;
mod rows;
#[cfg(test)]
mod tests;

pub(crate) use builder::Builder;
use castiron_graph::{Activation, Pairing};
pub(crate) use catalog::Catalog;
pub(crate) use export::Export;
use serde_json::Value;

use self::{export::Reordering, names::Names};
use crate::{
    Error, Result,
    config::{Config, Keys, language_model},
    settings::Settings,
    source::Source,
};

const ARCHITECTURES: &[Architecture] = &[
    llama::LLAMA,
    mistral::MISTRAL3,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen35::QWEN35,
    qwen35::QWEN35_MOE,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    gpt_oss::GPT_OSS,
    phi3::PHI3,
    olmo2::OLMO2,
];

/// Multimodal model types, and the type of their language model unless they name one.
const MULTIMODAL: &[(&str, &str)] = &[
    ("mistral3", "mistral"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("gemma4_unified", "gemma4_unified_text"),
];

pub(crate) struct Architecture {
    /// `general.architecture` in GGUF files.
    pub name: &'static str,
    model_types: &'static [ModelType],
    /// Reads the GGUF keys that are the family's own.
    pub amend_gguf: fn(&Keys, &mut Config) -> Result<()>,
    /// In a GGUF file with a window and no pattern, the last layer of each such period is full.
    pub window_period: usize,
    pub activation: Activation,
    /// Whether transformers can turn only the start of a head.
    pub partial_rope: bool,
    /// Whether the family reads `per_layer_config`.
    pub per_layer_config: bool,
    /// The names that differ from [the usual ones](names::USUAL).
    names: Names,
    /// Gives a folder's tensors the values and shapes that they have in GGUF.
    reconcile: fn(&mut Catalog, &Config) -> Result<()>,
    /// How llama.cpp's converter reorders a layer's tensor. Graphs take either order, so only exports apply it.
    gguf_order: fn(&str, &Config) -> Option<Reordering>,
    gguf_pairing: Pairing,
    pub build: fn(&mut Builder) -> Result<()>,
}

/// A `model_type` of `config.json`.
pub(crate) struct ModelType {
    name: &'static str,
    /// An object of transformers' values for the keys that a file may omit.
    pub defaults: fn() -> Value,
    /// Reads the settings that are the type's own.
    pub amend: fn(&Settings, &mut Config) -> Result<()>,
}

impl Architecture {
    /// What a family does unless it says otherwise.
    const USUAL: Self = Self {
        name: "",
        model_types: &[],
        amend_gguf: |_, _| Ok(()),
        window_period: usize::MAX,
        activation: Activation::Silu,
        partial_rope: false,
        per_layer_config: false,
        names: &[],
        reconcile: |_, _| Ok(()),
        gguf_order: |_, _| None,
        gguf_pairing: Pairing::Halves,
        build: llama::build,
    };

    /// A model's architecture and settings. Fails on any that would change the result and is not implemented.
    pub fn read(source: &Source) -> Result<(&'static Self, Config)> {
        match source {
            Source::Gguf(file) => {
                let known = ARCHITECTURES.iter().map(|each| (each.name, each));
                let architecture = find(source, &file.metadata.required::<String>("general.architecture")?, known)?;
                Ok((architecture, Config::from_gguf(file, architecture)?))
            }
            Source::Folder(folder) => {
                let types_of = |each: &'static Self| each.model_types.iter().map(move |kind| (kind.name, (each, kind)));
                let known = ARCHITECTURES.iter().flat_map(types_of);
                let (architecture, model_type) = find(source, &language_model_type(&folder.config)?, known)?;
                Ok((architecture, Config::from_folder(&folder.config, architecture, model_type)?))
            }
        }
    }
}

fn language_model_type(file: &Settings) -> Result<String> {
    let outer: String = file.required("model_type")?;
    let Some(&(_, usual)) = MULTIMODAL.iter().find(|(name, _)| *name == outer) else { return Ok(outer) };
    let inner = language_model(file, Value::Null)?.optional("model_type")?;
    Ok(inner.filter(|inner| *inner != outer).unwrap_or(usual.into()))
}

fn find<T>(source: &Source, name: &str, known: impl Iterator<Item = (&'static str, T)> + Clone) -> Result<T> {
    known.clone().find_map(|(each, found)| (each == name).then_some(found)).ok_or_else(|| {
        let known: Vec<_> = known.map(|(each, _)| each.trim_end_matches("_text")).collect();
        Error::unsupported(source.path(), format!("the architecture {name:?} (known: {})", known.join(", ")))
    })
}
