//! `castiron run`

use std::{
    num::NonZeroUsize,
    path::PathBuf,
    time::{Duration, Instant},
};

use castiron::{ChatTemplate, Error, Message, Model, Options, Prompt, Reply, Settings, Tool};

use crate::{
    Result,
    batch::Batch,
    generation::GenerationArgs,
    loading::{self, LoadArgs, MODEL_HELP},
    output,
    prompt::{CHAT, Chat, ChatArgs, NO_TEMPLATE},
    terminal,
};

const NO_PROMPT: &str =
    "there is no prompt; give it after the model, with --prompt-file or --messages, or on standard input";

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// The prompt [default: standard input]
    prompt: Option<String>,
    /// Read the prompt from a file
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    /// Continue the text as it is, without the model's chat template
    #[arg(long, conflicts_with = CHAT)]
    raw: bool,
    /// Print one JSON object, with token ids, log-probabilities and timings
    #[arg(long)]
    json: bool,
    /// Run a file's requests together: a JSON object with `prompt` or `messages` on each line, and a --json result for each
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "prompt_file"])]
    batch: Option<PathBuf>,
    /// The most requests of a batch that run at once
    #[arg(long, value_name = "N", default_value = "16", requires = "batch")]
    parallel: NonZeroUsize,
    /// Read each prompt of a batch whole, even if another began the same way; up to 16 at once then repeat bit for bit
    #[arg(long, requires = "batch")]
    no_reuse: bool,
    /// The most prompt tokens in a step [default: 2048 or 4096 on a GPU, 192 or 512 on the CPU]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    #[command(flatten)]
    generation: GenerationArgs,
    #[command(flatten)]
    chat: ChatArgs,
    #[command(flatten)]
    load: LoadArgs,
}

/// A model, and what the arguments say of all its requests.
pub struct Runner {
    pub model: Model,
    pub load_time: Duration,
    pub settings: Settings,
    /// What every conversation starts with.
    chat: Chat,
    /// In place of the model's own.
    template: Option<ChatTemplate>,
    /// Whether prompts are continued as they are.
    is_raw: bool,
}

pub fn main(args: Args) -> Result {
    let chat = args.chat.read()?;
    if let Some(path) = &args.batch {
        let batch = Batch::read(path)?;
        let parallel = batch.lines().take(args.parallel.get()).count();
        let runner = Runner::load(&args, chat, parallel)?;
        // What is wrong with the arguments is wrong with every line, so it is said once.
        runner.start(Some("."), Vec::new(), None, &Settings { max_tokens: Some(0), ..runner.settings.clone() })?;
        return batch.run(&runner, parallel);
    }
    let prompt = args.chat.text(args.prompt.as_deref(), args.prompt_file.as_deref())?;
    if prompt.is_none() && chat.is_empty() {
        return Err(NO_PROMPT.into());
    }
    let runner = Runner::load(&args, chat, 1)?;
    let mut reply = runner.start(prompt.as_deref(), Vec::new(), None, &runner.settings)?;
    let counts = if args.json {
        terminal::json(output::summary(&runner.model, &mut reply, runner.load_time)?);
        output::counts(&reply)
    } else {
        let mut events = reply.events();
        output::stream(&mut events)?;
        output::counts(&events)
    };
    terminal::note(format_args!("{}: {counts}", runner.model.device()));
    Ok(())
}

impl Runner {
    fn load(args: &Args, chat: Chat, max_sequences: usize) -> Result<Self> {
        let settings = Settings { reuse_prefix: args.batch.is_some() && !args.no_reuse, ..args.generation.settings()? };
        let start = Instant::now();
        let model =
            loading::load(&args.model, &Options { batch: args.batch_size, max_sequences, ..args.load.options() })?;
        let (load_time, template) = (start.elapsed(), chat.template(model.tokenizer())?);
        let is_raw =
            args.raw || (!args.chat.is_asked_for() && matches!(model.chat_template(), Err(Error::NoChatTemplate)));
        Ok(Self { model, load_time, settings, chat, template, is_raw })
    }

    /// Starts the reply to `messages` and then `prompt`.
    pub fn start(
        &self,
        prompt: Option<&str>,
        messages: Vec<Message>,
        tools: Option<Vec<Tool>>,
        settings: &Settings,
    ) -> Result<Reply> {
        if self.is_raw {
            if !messages.is_empty() || tools.is_some() {
                return Err("messages and tools need a chat template, and none is in use".into());
            }
            return Ok(self.model.complete(prompt.unwrap_or_default(), settings)?);
        }
        let mut chat = self.chat.clone().with(messages.into_iter().chain(prompt.map(Message::user)))?;
        chat.options.tools = tools.unwrap_or(chat.options.tools);
        let template = match self.template.as_ref().map_or_else(|| self.model.chat_template(), Ok) {
            Err(Error::NoChatTemplate) => return Err(NO_TEMPLATE.into()),
            template => template?,
        };
        Ok(self
            .model
            .reply(Prompt::chat(self.model.tokenizer(), template, &chat.messages, &chat.options)?, settings)?)
    }
}
