//! Conversations, and the templates that turn them into prompts.

mod jinja;
mod message;
mod tojson;

pub use message::Message;
use minijinja::{Environment, context, value::Serde};
use serde::Deserialize;

use crate::{
    Error, Result, Tokenizer, files,
    folder::Folder,
    gguf::{Gguf, TOKENS},
    source::Source,
};

const NAME: &str = "template";

/// The tokens that templates can name: the variable, and the role in GGUF's keys.
const SPECIAL_TOKENS: [(&str, &str); 4] =
    [("bos_token", "bos"), ("eos_token", "eos"), ("unk_token", "unknown"), ("pad_token", "padding")];

/// What a template is told beside the messages.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ChatOptions {
    /// Ends the prompt by opening the assistant's turn. On by default.
    pub add_generation_prompt: bool,
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self { add_generation_prompt: true }
    }
}

/// A compiled Jinja chat template. It is `Send` and `Sync`.
///
/// ```
/// use castiron_model::{ChatOptions, ChatTemplate, Message};
///
/// let source = "{% for m in messages %}{{ m.role }}: {{ m.content.strip() + eos_token }}{% endfor %}";
/// let template = ChatTemplate::new(source, [("eos_token", "</s>".into())])?;
/// assert_eq!(template.render(&[Message::user(" Hello ")], &ChatOptions::default())?, "user: Hello</s>");
/// # Ok::<(), castiron_model::Error>(())
/// ```
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// Compiles a template. `special_tokens` are variables such as `bos_token`, with their text.
    pub fn new(source: &str, special_tokens: impl IntoIterator<Item = (&'static str, String)>) -> Result<Self> {
        if source.trim().is_empty() {
            return Err(Error::template("it is empty"));
        }
        let mut environment = jinja::compile(NAME, source).map_err(Error::template)?;
        for (variable, text) in special_tokens {
            environment.add_global(variable, text);
        }
        Ok(Self { environment })
    }

    /// The ids of a conversation, as transformers' `apply_chat_template` gives them, except that only the template's
    /// own text can become control tokens. The template alone decides on BOS.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        let protect =
            |Message { role, content }: &Message| Message::new(tokenizer.protect(role), tokenizer.protect(content));
        let protected: Vec<Message> = messages.iter().map(protect).collect();
        tokenizer.encode_with_controls(&self.render(&protected, options)?)
    }

    /// The prompt as text, for showing. Only [`encode`](Self::encode) tells a user's words from the template's.
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        let variables = context! {
            messages => Serde(messages),
            add_generation_prompt => options.add_generation_prompt,
            tools => (),
            documents => (),
        };
        self.environment.get_template(NAME).and_then(|template| template.render(variables)).map_err(Error::template)
    }

    pub(crate) fn read(source: &Source) -> Result<Option<Self>> {
        match source {
            Source::Gguf(file) => Self::from_gguf(file),
            Source::Folder(folder) => Self::from_folder(folder),
        }
    }

    fn from_gguf(file: &Gguf) -> Result<Option<Self>> {
        let source: String = file.metadata.optional("tokenizer.chat_template")?.unwrap_or_default();
        if source.is_empty() {
            return Ok(None);
        }
        let texts = file.strings(TOKENS)?;
        let mut special_tokens = Vec::new();
        for (variable, role) in SPECIAL_TOKENS {
            special_tokens.extend(file.token_id(role)?.map(|id| (variable, texts[id as usize].to_string())));
        }
        Self::new(&source, special_tokens).map(Some)
    }

    fn from_folder(folder: &Folder) -> Result<Option<Self>> {
        let Some(source) = template_in(folder)? else { return Ok(None) };
        let mut special_tokens = Vec::new();
        for (variable, _) in SPECIAL_TOKENS {
            special_tokens.extend(folder.special_token(variable)?.map(|text| (variable, text)));
        }
        Self::new(&source, special_tokens).map(Some)
    }
}

/// A file of its own takes precedence over the tokenizer's settings, as in transformers.
fn template_in(folder: &Folder) -> Result<Option<String>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a template or a list of named ones")]
    enum Templates {
        One(String),
        Many(Vec<Named>),
    }

    #[derive(Deserialize)]
    struct Named {
        name: String,
        template: String,
    }

    let own_file = folder.path.join("chat_template.jinja");
    if own_file.exists() {
        return files::read_text(&own_file).map(Some);
    }
    let settings = folder.settings("tokenizer_config.json")?;
    match settings.optional("chat_template")? {
        None => Ok(None),
        Some(Templates::One(source)) => Ok(Some(source).filter(|source| !source.is_empty())),
        Some(Templates::Many(list)) => match list.into_iter().find(|each| each.name == "default") {
            Some(default) => Ok(Some(default.template)),
            None => Err(settings.invalid("chat_template", "none of the templates is named \"default\"")),
        },
    }
}
