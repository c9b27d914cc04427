//! A model on disk, in either format.

use std::{cmp::Reverse, collections::BTreeMap, fmt, path::Path};

use castiron_graph::{Graph, Progress, WeightType};

use crate::{
    ChatTemplate, Result, Tokenizer,
    architectures::{Architecture, Builder, Catalog, Export},
    config::Config,
    gguf,
    quantize::{QuantizedFile, Recipe},
    source::Source,
    tensor::Tensors,
    tokenizer,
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
    /// The name in the file, or else that of the file or folder, with control characters spelled as escapes.
    pub name: String,
    /// The architecture, such as `llama`.
    pub architecture: String,
    /// The number of layers, without any that only draft tokens.
    pub layers: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// How many experts a layer has, and how many of them each token takes.
    pub experts: Option<(usize, usize)>,
    /// The most positions that it was trained on.
    pub trained_context: usize,
    /// The width of the logits. The tokenizer may have fewer tokens.
    pub vocabulary_size: usize,
    /// The size of all tensors as they are stored.
    pub weight_bytes: u64,
    /// The number of weights in those tensors.
    pub parameters: u64,
    /// The types that they have, the one with the most bytes first.
    pub types: Vec<TypeShare>,
}

/// A model's tensors of one type.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TypeShare {
    /// The type.
    pub weight_type: WeightType,
    /// How many there are.
    pub tensors: usize,
    /// The weights that they hold.
    pub parameters: u64,
    /// Their size.
    pub bytes: u64,
}

/// How weights become a graph.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoadOptions {
    /// Encodes F32, F16 and BF16 matrices in the mix of types that is named after this one: Q8_0, Q6_K, Q5_K (for
    /// Q5_K_M), Q4_K (for Q4_K_M), Q4_0 or IQ4_XS. A matrix that is quantized already stays as it is.
    pub quantize: Option<WeightType>,
}

impl ModelFile {
    /// Maps a GGUF file or a Hugging Face folder and checks its headers. Reads no weights.
    ///
    /// The files must not be changed while this or any of its graphs is alive.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let source = Source::open(path.as_ref())?;
        let (architecture, config) = Architecture::read(&source)?;
        let tensors = source.tensors()?;
        let types = type_shares(&tensors);
        let info = ModelInfo {
            name: source.model_name()?,
            architecture: architecture.name.into(),
            layers: config.layers.len(),
            width: config.width,
            experts: config.experts.map(|experts| (experts.count, experts.chosen)),
            trained_context: config.trained_context,
            vocabulary_size: config.vocabulary_size,
            parameters: types.iter().map(|share| share.parameters).sum(),
            weight_bytes: types.iter().map(|share| share.bytes).sum(),
            types,
        };
        Ok(Self { source, architecture, config, tensors, info })
    }

    /// What the headers say.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// The graph from token ids to the logits of the output rows. It keeps the mapping alive.
    ///
    /// No matrix is read. Those that must be converted or quantized are made as a backend reads them.
    pub fn graph(&self, options: &LoadOptions) -> Result<Graph> {
        let recipe = Recipe::new(options.quantize, &self.config)?;
        Builder::new(self.architecture, &self.config, self.catalog()?, recipe)?.build()
    }

    /// Writes it as a new GGUF file, in the mix of types that [`LoadOptions::quantize`] describes, and gives the size.
    ///
    /// `name` is the model's own, which only a GGUF source overrides. The work runs on the current rayon pool, and
    /// `progress` is told the bytes written and their total. The file appears whole or not at all, and replaces none.
    pub fn write_gguf(&self, path: impl AsRef<Path>, name: &str, mix: WeightType, progress: Progress) -> Result<u64> {
        let recipe = Recipe::new(Some(mix), &self.config)?;
        let QuantizedFile { metadata, tensors } =
            QuantizedFile::new(self.source.path(), self.whole_export(name)?, recipe)?;
        gguf::write(path.as_ref(), &metadata, tensors, progress)
    }

    /// The model as a GGUF file holds it, without its tokenizer. Fails unless its graph builds.
    pub(crate) fn export(&self) -> Result<Export> {
        self.graph(&LoadOptions::default())?;
        Export::new(self.architecture, &self.config, self.catalog()?)
    }

    /// All that a new file takes from the source. From a GGUF file that includes what the graph leaves out.
    fn whole_export(&self, name: &str) -> Result<Export> {
        match &self.source {
            Source::Gguf(file) => {
                self.graph(&LoadOptions::default())?;
                let tensors = self.tensors.iter().map(|(name, tensor)| (name.clone(), vec![tensor.clone()]));
                Ok(Export { metadata: file.fields(), tensors: tensors.collect() })
            }
            Source::Folder(folder) => {
                let mut export = self.export()?;
                export.metadata.push(("general.name".into(), name.into()));
                export.metadata.extend(tokenizer::export(folder, self.config.vocabulary_size)?);
                Ok(export)
            }
        }
    }

    fn catalog(&self) -> Result<Catalog<'_>> {
        Catalog::new(&self.source, self.architecture, &self.config, &self.tensors)
    }

    /// Stops the files' pages counting as this process's memory, until they are read again.
    pub fn release(&self) {
        self.tensors.values().for_each(|tensor| tensor.bytes.release());
        if let Source::Gguf(file) = &self.source {
            file.release();
        }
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

fn type_shares(tensors: &Tensors) -> Vec<TypeShare> {
    let mut shares = BTreeMap::new();
    for tensor in tensors.values() {
        let weight_type = tensor.weight_type;
        let share =
            shares.entry(weight_type.name()).or_insert(TypeShare { weight_type, tensors: 0, parameters: 0, bytes: 0 });
        share.tensors += 1;
        share.parameters += tensor.shape.iter().product::<usize>() as u64;
        share.bytes += tensor.bytes.len() as u64;
    }
    let mut shares: Vec<_> = shares.into_values().collect();
    shares.sort_by_key(|share| Reverse(share.bytes));
    shares
}

impl fmt::Debug for ModelFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelFile").field("path", &self.source.path()).field("info", &self.info).finish_non_exhaustive()
    }
}
