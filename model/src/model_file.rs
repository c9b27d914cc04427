//! A model on disk, in either format.

use std::path::Path;

use castiron_graph::{Graph, WeightType};

use crate::{ChatTemplate, Error, Result, Tokenizer};

/// An open GGUF file or safetensors folder. It is `Send` and `Sync`.
#[derive(Debug)]
pub struct ModelFile {
    info: ModelInfo,
}

/// What a model's headers say about it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The name in the file, or else that of the file or folder.
    pub name: String,
    /// The architecture, such as `llama`.
    pub architecture: String,
    /// The most positions that it was trained on.
    pub trained_context: usize,
    /// The width of the logits. The tokenizer may have fewer tokens.
    pub vocabulary_size: usize,
    /// The size of all tensors as they are stored.
    pub weight_bytes: u64,
}

/// How weights become a graph.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoadOptions {
    /// Encodes float matrices in this type, Q8_0 or Q4_0. Matrices that are quantized already stay as they are.
    pub quantize: Option<WeightType>,
}

impl ModelFile {
    /// Maps a GGUF file or a Hugging Face folder and checks its headers. Reads no weights.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Err(Error::Unsupported { path: path.as_ref().into(), feature: "loading".into() })
    }

    /// What the headers say.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// The graph from token ids to the logits of the output rows. It keeps the mapping alive.
    pub fn graph(&self, _options: &LoadOptions) -> Result<Graph> {
        Err(Error::Options("not implemented yet".into()))
    }

    /// Builds the tokenizer, which for a large vocabulary is worth a thread of its own.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Err(Error::Options("not implemented yet".into()))
    }

    /// The model's chat template, if it has one.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        Err(Error::Options("not implemented yet".into()))
    }
}
