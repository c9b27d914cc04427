//! A model on disk, in either format.

use std::{fmt, path::Path};

use castiron_graph::{Graph, WeightType};

use crate::{
    ChatTemplate, Result, Tokenizer,
    architectures::{Architecture, Builder},
    config::Config,
    quantize::Recipe,
    source::Source,
    tensor::Tensors,
};

/// An open GGUF file or safetensors folder. It is `Send` and `Sync`.
pub struct ModelFile {
    source: Source,
    architecture: &'static Architecture,
    config: Config,
    tensors: Tensors,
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
    /// Encodes F32, F16 and BF16 matrices in this type, Q8_0 or Q4_0. The output head always takes Q8_0. A matrix
    /// that is quantized already, or whose rows do not fill whole blocks, stays as it is.
    pub quantize: Option<WeightType>,
}

impl ModelFile {
    /// Maps a GGUF file or a Hugging Face folder and checks its headers. Reads no weights.
    ///
    /// The files must not be changed while this or any of its graphs is alive.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let source = Source::open(path.as_ref())?;
        let architecture = Architecture::of(&source)?;
        let config = Config::read(&source, architecture.name)?;
        let tensors = source.tensors()?;
        let info = ModelInfo {
            name: source.model_name()?,
            architecture: architecture.name.into(),
            trained_context: config.trained_context,
            vocabulary_size: config.vocabulary_size,
            weight_bytes: tensors.values().map(|tensor| tensor.size() as u64).sum(),
        };
        Ok(Self { source, architecture, config, tensors, info })
    }

    /// What the headers say.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// The graph from token ids to the logits of the output rows. It keeps the mapping alive.
    ///
    /// Quantizing runs on the current rayon pool. Without it, no matrix is read.
    pub fn graph(&self, options: &LoadOptions) -> Result<Graph> {
        let recipe = Recipe::new(options.quantize)?;
        let mut builder = Builder::new(&self.source, self.architecture, &self.config, &self.tensors, recipe);
        (self.architecture.build)(&mut builder, &self.config)?;
        builder.finish()
    }

    /// Builds the tokenizer, which for a large vocabulary is worth a thread of its own.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::read(&self.source)
    }

    /// The model's chat template, if it has one.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        ChatTemplate::read(&self.source)
    }

    /// How its makers recommend sampling from it.
    pub fn sampling_defaults(&self) -> Result<crate::SamplingDefaults> {
        crate::SamplingDefaults::read(&self.source)
    }
}

impl fmt::Debug for ModelFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelFile").field("path", &self.source.path()).field("info", &self.info).finish_non_exhaustive()
    }
}
