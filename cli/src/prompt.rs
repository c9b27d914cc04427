//! The arguments that make up a prompt: a text, and the conversation around it.

use std::path::{Path, PathBuf};

use castiron::{ChatOptions, ChatTemplate, Message, Tokenizer};
use clap::builder::BoolishValueParser;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Result, terminal, text_file};

/// The name of the group of [`ChatArgs`], for conflicts.
pub const CHAT: &str = "chat";

#[derive(clap::Args)]
#[command(next_help_heading = "Chat")]
#[group(id = CHAT)]
pub struct ChatArgs {
    /// A conversation, as a JSON array of messages; a text that is given too becomes the user's next turn
    #[arg(long, value_name = "FILE")]
    messages: Option<PathBuf>,
    /// The system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// A Jinja template, in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// The functions that the model may call, as a JSON array of their schemas
    #[arg(long, value_name = "FILE")]
    tools: Option<PathBuf>,
    /// Whether the model thinks before it answers [default: as its template has it]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    thinking: Option<bool>,
    /// Set a variable of the template, such as reasoning_effort=low; the value is JSON, or else text
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    template_var: Vec<(String, Value)>,
}

/// A conversation whose files have been read.
#[derive(Clone)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub options: ChatOptions,
    /// The text of `--chat-template`.
    template: Option<String>,
    /// Whether the first message is that of `--system`.
    has_system: bool,
}

impl ChatArgs {
    /// Whether any of them was given.
    pub fn is_asked_for(&self) -> bool {
        let Self { messages, system, chat_template, tools, thinking, template_var } = self;
        messages.is_some()
            || system.is_some()
            || chat_template.is_some()
            || tools.is_some()
            || thinking.is_some()
            || !template_var.is_empty()
    }

    /// The argument or the file if there is one; else standard input, unless there are messages or it is a terminal.
    pub fn text(&self, argument: Option<&str>, file: Option<&Path>) -> Result<Option<String>> {
        let text = match (argument, file) {
            (Some(text), _) => return Ok(Some(text.into())),
            (None, Some(path)) => Some(text_file::read(path)?),
            (None, None) if self.messages.is_some() || terminal::input_is_typed() => None,
            (None, None) => Some(text_file::standard_input()?).filter(|text| !text.is_empty()),
        };
        if text.as_ref().is_some_and(|text| text.contains('\r')) {
            terminal::note(
                "note: the text has carriage returns, as from Windows; they are kept, and change its tokens",
            );
        }
        Ok(text)
    }

    /// Reads the files that they name.
    pub fn read(&self) -> Result<Chat> {
        let options = ChatOptions {
            tools: read_array(self.tools.as_deref(), "tools")?,
            thinking: self.thinking,
            variables: self.template_var.iter().cloned().collect(),
            ..ChatOptions::default()
        };
        let template = self.chat_template.as_deref().map(text_file::read).transpose()?;
        let messages = Vec::from_iter(self.system.as_ref().map(Message::system));
        let chat = Chat { messages, options, template, has_system: self.system.is_some() };
        chat.with(read_array(self.messages.as_deref(), "messages")?)
    }
}

impl Chat {
    /// The conversation with more turns.
    pub fn with(mut self, more: impl IntoIterator<Item = Message>) -> Result<Self> {
        self.messages.extend(more);
        if self.has_system && self.messages.get(1).is_some_and(|first| first.role == "system") {
            return Err("the messages have a system prompt already; leave out --system".into());
        }
        Ok(self)
    }

    /// Whether there is nothing to answer.
    pub fn is_empty(&self) -> bool {
        self.messages.len() == usize::from(self.has_system)
    }

    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// The template that takes the place of the model's own, if any.
    pub fn template(&self, tokenizer: &Tokenizer) -> castiron::Result<Option<ChatTemplate>> {
        Ok(self.template.as_ref().map(|source| ChatTemplate::new(source, tokenizer.named_tokens())).transpose()?)
    }
}

pub const NO_TEMPLATE: &str = "the model has no chat template; give one with --chat-template";

fn read_array<T: DeserializeOwned>(path: Option<&Path>, items: &str) -> Result<Vec<T>> {
    let Some(path) = path else { return Ok(Vec::new()) };
    let explain = |error| format!("{}: not a JSON array of {items}: {error}", path.display()).into();
    serde_json::from_str(&text_file::read(path)?).map_err(explain)
}

fn variable(assignment: &str) -> std::result::Result<(String, Value), &'static str> {
    let (name, value) = assignment.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.into(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}
