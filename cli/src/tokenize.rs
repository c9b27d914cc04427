//! `castiron tokenize`

use std::path::PathBuf;

use castiron::{Message, Tokenizer};

use crate::{
    Result,
    loading::{self, MODEL_HELP},
    prompt::{CHAT, ChatArgs, NO_TEMPLATE},
    terminal,
};

const NO_TEXT: &str = "there is no text; give it after the model, with --file or --messages, or on standard input";

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// The text [default: standard input]
    #[arg(value_name = "TEXT", allow_negative_numbers = true)]
    input: Option<String>,
    /// Read the text from a file
    #[arg(long, value_name = "FILE", conflicts_with = "input")]
    file: Option<PathBuf>,
    /// Add no BOS, and read special tokens as text
    #[arg(long, conflicts_with_all = [CHAT, "text"])]
    plain: bool,
    /// Print the prompt that the chat template renders, in place of its ids
    #[arg(long)]
    text: bool,
    #[command(flatten)]
    chat: ChatArgs,
}

pub fn main(args: Args) -> Result {
    let input = args.chat.text(args.input.as_deref(), args.file.as_deref())?;
    let open = || castiron::open_vocabulary(&args.model, loading::progress());
    let ids = if args.text || args.chat.is_asked_for() {
        let chat = args.chat.read()?.with(input.map(Message::user))?;
        if chat.is_empty() {
            return Err(NO_TEXT.into());
        }
        let vocabulary = open()?;
        // Building it takes most of the time, and the text of the model's own template needs none.
        let tokenizer = (!args.text || chat.has_template()).then(|| vocabulary.tokenizer()).transpose()?;
        let template = match tokenizer.as_ref().map_or(Ok(None), |tokenizer| chat.template(tokenizer))? {
            Some(template) => template,
            None => vocabulary.chat_template()?.ok_or(NO_TEMPLATE)?,
        };
        let Some(tokenizer) = tokenizer.filter(|_| !args.text) else {
            terminal::verbatim(&template.render(&chat.messages, &chat.options)?);
            return Ok(());
        };
        template.encode(&tokenizer, &chat.messages, &chat.options)?
    } else {
        // An empty stream is a text like any other.
        let input = input.or_else(|| (!terminal::input_is_typed()).then(String::new)).ok_or(NO_TEXT)?;
        let tokenizer = open()?.tokenizer()?;
        if args.plain { tokenizer.encode(&input)? } else { as_written(&tokenizer, &input)? }
    };
    terminal::line(serde_json::to_string(&ids)?);
    Ok(())
}

/// The text may spell BOS itself, and then gets no second one.
fn as_written(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    let ids = tokenizer.encode_with_controls(text)?;
    Ok(tokenizer.bos().filter(|bos| ids.first() != Some(bos)).into_iter().chain(ids).collect())
}
