//! Conversations, and the templates that turn them into prompts.

mod budget;
mod forms;
mod jinja;
mod message;
mod program;
mod python;
mod sources;

use std::collections::{BTreeMap, HashSet};

pub use message::{Content, Message, Tool, ToolCall};
use minijinja::{Environment, ErrorKind, value::Serde};
use serde_json::{Map, Value, json};
pub(crate) use sources::export;

use self::{program::Program, sources::Sources};
use crate::{Error, MAX_TEXT_BYTES, ReplyReader, Result, Tokenizer, reply::Convention, source::Source, tokenizer};

const DEFAULT: &str = "template";
const TOOL_USE: &str = "tool_use";

/// The variables that turn thinking on and off, in order of preference.
const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

/// What a template is told beside the messages. Write `ChatOptions { tools, ..ChatOptions::default() }`, as more
/// fields will come.
#[derive(Clone, Debug, PartialEq)]
pub struct ChatOptions {
    /// Ends the prompt by opening the assistant's turn. On by default.
    pub add_generation_prompt: bool,
    /// The functions that the model may call. It is an error if the template has no place for them.
    pub tools: Vec<Tool>,
    /// Whether the model thinks before it answers; by default as its template has it. It is an error if the template
    /// has no such switch.
    pub thinking: Option<bool>,
    /// Other variables that the template reads, such as gpt-oss's `reasoning_effort`.
    pub variables: Map<String, Value>,
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self { add_generation_prompt: true, tools: Vec::new(), thinking: None, variables: Map::new() }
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
    variants: BTreeMap<&'static str, Variant>,
}

/// One of a model's templates, and what its source tells.
#[derive(Debug)]
struct Variant {
    program: Program,
    /// The variables that it may read.
    inputs: HashSet<String>,
    convention: Convention,
}

impl ChatTemplate {
    /// Compiles a template. `named_tokens` are variables such as `bos_token` with their text, as
    /// [`Tokenizer::named_tokens`] gives them.
    pub fn new(source: &str, named_tokens: impl IntoIterator<Item = (&'static str, String)>) -> Result<Self> {
        let mut template =
            Self { environment: jinja::environment().map_err(Error::template)?, variants: BTreeMap::new() };
        for (variable, text) in named_tokens {
            template.environment.add_global(variable, text);
        }
        template.add(DEFAULT, source)?;
        Ok(template)
    }

    /// The ids of a conversation, as transformers' `apply_chat_template` gives them, except that only the template's
    /// own text can become control tokens. The template alone decides on BOS.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        tokenizer.encode_with_controls(&self.render_with(messages, options, &|text| tokenizer.protect(text))?)
    }

    /// The prompt as text, for showing. Only [`encode`](Self::encode) tells a user's words from the template's.
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        self.render_with(messages, options, &str::to_string)
    }

    /// What reads the reply to a `prompt` that [`encode`](Self::encode) made with these options.
    pub fn reader(&self, tokenizer: &Tokenizer, prompt: &[u32], options: &ChatOptions) -> ReplyReader {
        ReplyReader::new(self.variant(options).convention, tokenizer, prompt, &options.tools)
    }

    pub(crate) fn read(source: &Source) -> Result<Option<Self>> {
        let Some(Sources { default, tool_use }) = Sources::read(source)? else { return Ok(None) };
        let mut template = Self::new(&default, tokenizer::named_tokens(source)?)?;
        tool_use.map(|source| template.add(TOOL_USE, &source)).transpose()?;
        Ok(Some(template))
    }

    fn add(&mut self, name: &'static str, source: &str) -> Result<()> {
        if source.trim().is_empty() {
            return Err(Error::template("it is empty"));
        }
        let (program, inputs) = jinja::compile(&self.environment, name, source).map_err(Error::template)?;
        self.variants.insert(name, Variant { program, inputs, convention: Convention::of(source) });
        Ok(())
    }

    fn variant(&self, options: &ChatOptions) -> &Variant {
        self.variants.get(TOOL_USE).filter(|_| !options.tools.is_empty()).unwrap_or(&self.variants[DEFAULT])
    }

    /// Every string that the caller supplied passes through `protect`.
    fn render_with(&self, messages: &[Message], options: &ChatOptions, protect: Protect) -> Result<String> {
        let Variant { program, inputs, .. } = self.variant(options);
        let variables = variables(options, inputs)?;
        let render = |messages: &[Message]| {
            let mut context = variables.clone();
            context["messages"] = json!(messages);
            let fuel = budget::fuel(messages.len(), options.tools.len(), within_limit(text_bytes(&context))?);
            self.run(program, protected(context, protect), fuel)
        };
        let render_or_simplify = |messages: &[Message]| {
            render(messages).or_else(|error| forms::simplified(messages).map_or(Err(error), |simple| render(&simple)))
        };
        let mut messages = forms::as_given(messages)?;
        forms::fit_parts(&mut messages, render_or_simplify);
        render_or_simplify(&messages).or_else(|error| {
            forms::without_preambles(&messages).map_or(Err(error), |messages| render_or_simplify(&messages))
        })
    }

    fn run(&self, program: &Program, context: Value, fuel: u64) -> Result<String> {
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(fuel));
        let text = program.run(&environment, Serde(context).into()).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => {
                Error::template(format!("it does not end within this conversation's limit of {fuel} steps"))
            }
            _ => Error::template(error),
        })?;
        within_limit(text.len()).map(|_| text)
    }
}

type Protect<'a> = &'a dyn Fn(&str) -> String;

/// All but the messages, for a template that reads `inputs`. An option that it would ignore is an error.
fn variables(options: &ChatOptions, inputs: &HashSet<String>) -> Result<Value> {
    let ChatOptions { add_generation_prompt, tools, thinking, variables: others } = options;
    let mut variables = json!({"add_generation_prompt": add_generation_prompt, "tools": null, "documents": null});
    let thinking = thinking.map(|on| match THINKING_SWITCHES.into_iter().find(|&name| inputs.contains(name)) {
        Some(name) => Ok((name, Value::from(on))),
        None if inputs.contains("reasoning_effort") => {
            Err(Error::template("it has no switch for thinking; set its variable `reasoning_effort`"))
        }
        None => Err(Error::template("it has no switch for thinking")),
    });
    let tools = (!tools.is_empty()).then(|| ("tools", json!(tools)));
    let others = others.iter().map(|(name, value)| (name.as_str(), value.clone()));
    for (name, value) in others.chain(tools).chain(thinking.transpose()?) {
        if !inputs.contains(name) {
            return Err(Error::template(format!("it makes no use of `{name}`")));
        }
        variables[name] = value;
    }
    Ok(variables)
}

fn protected(value: Value, protect: Protect) -> Value {
    match value {
        Value::String(text) => protect(&text).into(),
        Value::Array(items) => items.into_iter().map(|item| protected(item, protect)).collect(),
        Value::Object(fields) => {
            fields.into_iter().map(|(key, item)| (protect(&key), protected(item, protect))).collect()
        }
        other => other,
    }
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.iter().map(|(key, item)| key.len() + text_bytes(item)).sum(),
        _ => 0,
    }
}

fn within_limit(bytes: usize) -> Result<usize> {
    let too_long = || Error::template(format!("the prompt has {bytes} bytes, and the limit is {MAX_TEXT_BYTES}"));
    Some(bytes).filter(|&bytes| bytes <= MAX_TEXT_BYTES).ok_or_else(too_long)
}
