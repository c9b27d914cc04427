//! `castiron run`

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use castiron::{Error, Finish, Model, Options, Reply, Settings};
use serde_json::json;

use crate::{
    Result,
    loading::{self, LoadArgs, MODEL_HELP},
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
    /// The most tokens to generate [default: until the model stops]
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    max_tokens: Option<usize>,
    /// The temperature; 0 is greedy [default: the model's own, or 0.7]
    #[arg(long, allow_negative_numbers = true)]
    temp: Option<f32>,
    /// Keep so many of the likeliest tokens; 0 keeps all [default: the model's own]
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens up to this total probability [default: the model's own]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens below this share of the likeliest one's probability [default: the model's own]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Divide the logits of tokens that have occurred; 1 is off [default: the model's own]
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Lower the logits of tokens that have been generated [default: the model's own]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Lower a token's logit each time that it is generated [default: the model's own]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// The same seed gives the same text [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// The most prompt tokens in a step [default: 2048 on a GPU, 512 on the CPU]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// Print one JSON object, with token ids, log-probabilities and timings
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    chat: ChatArgs,
    #[command(flatten)]
    load: LoadArgs,
}

pub fn main(args: Args) -> Result {
    let prompt = args.chat.text(args.prompt.as_deref(), args.prompt_file.as_deref())?;
    let chat = args.chat.read(prompt.as_deref())?.ok_or(NO_PROMPT)?;
    let start = Instant::now();
    let model = loading::load(&args.model, &Options { batch: args.batch_size, ..args.load.options() })?;
    let load_time = start.elapsed();

    let settings = Settings {
        max_tokens: args.max_tokens,
        temperature: args.temp,
        top_k: args.top_k,
        top_p: args.top_p,
        min_p: args.min_p,
        repetition_penalty: args.repetition_penalty,
        presence_penalty: args.presence_penalty,
        frequency_penalty: args.frequency_penalty,
        seed: args.seed,
        reuse_prefix: false,
        ..Settings::default()
    };
    let mut reply = match (!args.raw).then(|| answer(&model, &chat, &settings)) {
        Some(Err(Error::NoChatTemplate)) if args.chat.is_asked_for() => return Err(NO_TEMPLATE.into()),
        None | Some(Err(Error::NoChatTemplate)) => model.complete(&prompt.unwrap_or_default(), &settings)?,
        Some(reply) => reply?,
    };
    if args.json {
        let text = reply.text()?;
        terminal::line(summary(&model, &reply, &text, load_time));
    } else {
        stream(&mut reply)?;
    }

    let (prompt_speed, speed) = speeds(&reply);
    let rate = |speed: Option<f64>| speed.map_or(String::new(), |speed| format!(" at {speed:.1}/s"));
    terminal::note(format_args!(
        "{}: {} prompt tokens{}, {} generated{}{}",
        model.device(),
        reply.prompt_tokens().len(),
        rate(prompt_speed),
        reply.choices().len(),
        rate(speed),
        if reply.finish() == Some(Finish::Context) { "; the context is full" } else { "" },
    ));
    Ok(())
}

fn answer(model: &Model, chat: &Chat, settings: &Settings) -> castiron::Result<Reply> {
    let Chat { messages, options, .. } = chat;
    match chat.template(model.tokenizer())? {
        Some(template) => model.reply(template.encode(model.tokenizer(), messages, options)?, settings),
        None => model.chat_with(messages, options, settings),
    }
}

/// The last line is ended even if the reply fails, so that what follows on a terminal starts a line of its own.
fn stream(reply: &mut Reply) -> Result {
    let mut line_is_open = false;
    let result = reply.try_for_each(|text| {
        let text = text?;
        line_is_open = !text.ends_with('\n');
        terminal::print(text);
        Ok(())
    });
    if line_is_open {
        terminal::line("");
    }
    result
}

/// Tokens a second, of the prompt and of generation. The first token comes with the prompt.
fn speeds(reply: &Reply) -> (Option<f64>, Option<f64>) {
    let speed = |tokens: usize, time: Duration| (!time.is_zero()).then(|| tokens as f64 / time.as_secs_f64());
    let (timings, later_tokens) = (reply.timings(), reply.choices().len().saturating_sub(1));
    (speed(reply.prompt_tokens().len(), timings.prompt), speed(later_tokens, timings.generation))
}

fn summary(model: &Model, reply: &Reply, text: &str, load_time: Duration) -> serde_json::Value {
    let (tokens, logprobs): (Vec<_>, Vec<_>) = reply.choices().iter().map(|c| (c.token, c.logprob)).unzip();
    let (prompt_speed, speed) = speeds(reply);
    json!({
        "text": text,
        "prompt_tokens": reply.prompt_tokens(),
        "tokens": tokens,
        "logprobs": logprobs,
        "finish_reason": reply.finish().map(|finish| finish.to_string()),
        "device": model.device().id().to_string(),
        "device_name": model.device().backend().name(),
        "timings": {
            "load_seconds": load_time.as_secs_f64(),
            "prompt_seconds": reply.timings().prompt.as_secs_f64(),
            "generate_seconds": reply.timings().generation.as_secs_f64(),
            "prompt_tokens_per_second": prompt_speed,
            "generate_tokens_per_second": speed,
        },
    })
}
