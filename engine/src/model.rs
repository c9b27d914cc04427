//! A loaded model, and the requests that it takes.

use std::{
    fmt,
    path::Path,
    sync::{Arc, OnceLock},
    thread,
};

use castiron_graph::{Graph, Limits};
use castiron_model::{ChatOptions, ChatTemplate, ModelFile};

use crate::{
    Conversation, Device, Error, Message, ModelInfo, Options, Placement, Progress, Prompt, Reply, Result,
    SamplingDefaults, Sequence, Settings, Stage, Tokenizer, Tokens,
    grammar::Compiler,
    placement::{self, Placed},
    ranks,
    request::Request,
    scheduler::{Layers, Reuse},
    source::{self, Report},
    worker::Worker,
};

/// A model on a device. Clones share it, and its memory is freed with the last of them and of their requests.
#[derive(Clone)]
pub struct Model(Arc<Loaded>);

struct Loaded {
    worker: Worker,
    device: Device,
    file: ModelFile,
    graph: Graph,
    tokenizer: Arc<Tokenizer>,
    grammar_compiler: OnceLock<Result<Compiler, String>>,
    /// Read by the first chat, so that a model with a broken one still continues text.
    template: OnceLock<ChatTemplate>,
    sampling_defaults: SamplingDefaults,
    limits: Limits,
    placement: Placement,
}

impl Model {
    /// Loads a GGUF file or a safetensors folder. With the `hub` feature, a name `owner/name` or `owner/name:QUANT`
    /// that is not a path here is fetched into the Hugging Face cache.
    pub fn load(model: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::load_with_progress(model, options, |_| {})
    }

    /// Loads as [`Self::load`] does, and tells `report` how far it has come.
    pub fn load_with_progress(
        model: impl AsRef<Path>,
        options: &Options,
        report: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<Self> {
        let report: Report = Arc::new(report);
        // A GPU takes a good part of a second to start, and a large tokenizer as long to build.
        thread::scope(|scope| {
            let device = scope.spawn(|| Device::open(&ranks::own_options(options)?));
            let file = source::open(model.as_ref(), report.clone())?;
            let sampling_defaults = file.sampling_defaults()?;
            let (tokenizer, graph, device, Placed { limits, placement, .. }, plan) = thread::scope(|scope| {
                let tokenizer = scope.spawn(|| file.tokenizer());
                let graph = source::graph_of(&file, options)?;
                let device = device.join().map_err(|_| Error::Stopped)??;
                let progress = |done, total| report(Progress { stage: Stage::Load, done, total });
                let (placed, plan) = match &options.ranks {
                    Some(ranks) => ranks::lead(ranks, &file, &graph, &device, options, &progress)?,
                    None => {
                        let placed = placement::place(&graph, &device, file.info().trained_context, options)?;
                        let plan = device.backend().compile(&placed.graph, &placed.limits, &progress)?;
                        (placed, plan)
                    }
                };
                Ok::<_, Error>((tokenizer.join().map_err(|_| Error::Stopped)??, graph, device, placed, plan))
            })?;
            file.release();
            tracing::info!(model = file.info().name, %device, %placement, ?limits, "loaded");
            if placement.spills() {
                tracing::warn!("{placement}");
            }
            let worker = Worker::start(plan, limits.clone(), Layers::of(&graph))?;
            let (tokenizer, grammar_compiler, template) = (Arc::new(tokenizer), OnceLock::new(), OnceLock::new());
            Ok(Self(Arc::new(Loaded {
                worker,
                device,
                file,
                graph,
                tokenizer,
                grammar_compiler,
                template,
                sampling_defaults,
                limits,
                placement,
            })))
        })
    }

    /// Streams the assistant's next turn. The messages are always text: they never become control tokens.
    pub fn chat(&self, messages: &[Message], settings: &Settings) -> Result<Reply> {
        self.chat_with(messages, &ChatOptions::default(), settings)
    }

    /// Chats with tools, or with thinking turned on or off.
    pub fn chat_with(&self, messages: &[Message], options: &ChatOptions, settings: &Settings) -> Result<Reply> {
        self.reply(Prompt::chat(self.tokenizer(), self.chat_template()?, messages, options)?, settings)
    }

    /// A chat with no turns yet.
    pub fn conversation(&self) -> Conversation {
        Conversation::new(self.clone())
    }

    /// Streams the continuation of a text.
    pub fn complete(&self, text: &str, settings: &Settings) -> Result<Reply> {
        self.reply(self.tokenizer().encode_prompt(text)?, settings)
    }

    /// Streams the text that follows a [`Prompt`] or plain ids, such as those from a [`ChatTemplate`] of your own.
    pub fn reply(&self, prompt: impl Into<Prompt>, settings: &Settings) -> Result<Reply> {
        Reply::start(self, prompt.into(), settings)
    }

    /// Streams the tokens that follow a prompt of token ids.
    pub fn generate(&self, prompt: &[u32], settings: &Settings) -> Result<Tokens> {
        self.generate_from(prompt.to_vec().into(), settings)
    }

    /// Streams the tokens that follow a [`Prompt`].
    pub fn generate_from(&self, prompt: Prompt, settings: &Settings) -> Result<Tokens> {
        let reuse = if settings.reuse_prefix { Reuse::Any(prompt.marks) } else { Reuse::Nothing };
        Request::generate(self, prompt, reuse, self.context(), settings)
    }

    /// An empty sequence that may grow to `capacity` tokens, or to the context if that is less.
    pub fn sequence(&self, capacity: usize) -> Sequence {
        Sequence::open(self.clone(), capacity.min(self.context()))
    }

    /// What the model's files say about it.
    pub fn info(&self) -> &ModelInfo {
        self.0.file.info()
    }

    /// How its makers recommend sampling from it, which is what [`Settings`] falls back on.
    pub fn sampling_defaults(&self) -> &SamplingDefaults {
        &self.0.sampling_defaults
    }

    /// The most positions in one sequence.
    pub fn context(&self) -> usize {
        self.0.limits.context
    }

    /// The model's own tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.tokenizer
    }

    /// Where its steps run and its tokens are chosen.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// What that device and any others hold of it.
    pub fn placement(&self) -> &Placement {
        &self.0.placement
    }

    /// Its ops and weights.
    pub fn graph(&self) -> &Graph {
        &self.0.graph
    }

    /// The most that its steps hold, as worked out from the options and the device's memory.
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    pub(crate) fn grammar_compiler(&self) -> Result<&Compiler> {
        let build = || Compiler::new(self.shared_tokenizer(), self.info().vocabulary_size);
        self.0.grammar_compiler.get_or_init(build).as_ref().map_err(|problem| Error::Grammar(problem.clone()))
    }

    pub(crate) fn shared_tokenizer(&self) -> &Arc<Tokenizer> {
        &self.0.tokenizer
    }

    pub(crate) fn worker(&self) -> &Worker {
        &self.0.worker
    }

    /// The model's own chat template.
    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        if let Some(template) = self.0.template.get() {
            return Ok(template);
        }
        let template = self.0.file.chat_template()?.ok_or(Error::NoChatTemplate)?;
        Ok(self.0.template.get_or_init(|| template))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.info().name, self.device())
    }
}
