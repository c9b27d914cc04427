//! The text and the events that a request streams back.

use std::{
    collections::VecDeque,
    iter::FusedIterator,
    ops::Deref,
    task::{Poll, Waker, ready},
};

use castiron_model::ReplyReader;

use crate::{
    Canceller, Choice, Error, Event, Finish, Model, Prompt, Result, Settings, Timings, Tokens, ToolCall,
    conversation::Transcript,
};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// A blocking iterator over the answer's text, in pieces of whole characters. Dropping it cancels the request.
///
/// In a chat, the model's [thinking](Self::thinking) and its [tool calls](Self::tool_calls) are kept apart from that
/// text. [`events`](Self::events) streams all three.
#[derive(Debug)]
pub struct Reply {
    tokens: Tokens,
    prompt: Vec<u32>,
    choices: Vec<Choice>,
    top_logprobs: Vec<Vec<Choice>>,
    reader: ReplyReader,
    /// What the tokens so far gave, and was not yet read.
    unread: VecDeque<Event>,
    /// Whether no more tokens are to be read.
    has_ended: bool,
    thinking: String,
    tool_calls: Vec<ToolCall>,
    /// Its turn in a conversation.
    transcript: Option<Transcript>,
}

/// A blocking iterator over a reply's thinking, tool calls and text. It derefs to the [`Reply`].
///
/// ```no_run
/// # use castiron::{Event, Message, Settings};
/// # let model = castiron::Model::load("model.gguf", &Default::default())?;
/// for event in model.chat(&[Message::user("Is 91 prime?")], &Settings::default())?.events() {
///     match event? {
///         Event::Thinking(text) => eprint!("{text}"),
///         Event::Text(text) => print!("{text}"),
///         _ => {}
///     }
/// }
/// # Ok::<(), castiron::Error>(())
/// ```
#[derive(Debug)]
pub struct Events(pub(crate) Reply);

impl Reply {
    pub(crate) fn start(model: &Model, mut prompt: Prompt, settings: &Settings) -> Result<Self> {
        let stops = &settings.stop;
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
            return Err(Error::Option(format!(
                "use up to {MAX_STOPS} stop strings, of 1 to {MAX_STOP_BYTES} bytes each"
            )));
        }
        let reader = prompt.reader.clone().stopping_at(stops);
        let reader = if settings.grammar.is_some() { reader.for_grammar(model.tokenizer())? } else { reader };
        if !stops.is_empty() {
            // The scheduler reads along, so that a reply ends at its stop even while no one reads it.
            let (mut twin, tokenizer) = (reader.clone(), model.shared_tokenizer().clone());
            prompt.stop_text = Some(Box::new(move |token| {
                twin.push(&tokenizer, token);
                twin.has_stopped()
            }));
        }
        Ok(Self {
            reader,
            prompt: prompt.tokens.clone(),
            tokens: model.generate_from(prompt, &Settings { stop: Vec::new(), ..settings.clone() })?,
            choices: Vec::new(),
            top_logprobs: Vec::new(),
            unread: VecDeque::new(),
            has_ended: false,
            thinking: String::new(),
            tool_calls: Vec::new(),
            transcript: None,
        })
    }

    pub(crate) fn written_to(self, transcript: Transcript) -> Self {
        Self { transcript: Some(transcript), ..self }
    }

    /// Waits for the rest of the text.
    pub fn text(&mut self) -> Result<String> {
        self.collect()
    }

    /// The rest of the reply, with its thinking and its tool calls.
    pub fn events(self) -> Events {
        Events(self)
    }

    /// What the model thought, as far as the reply has been read.
    pub fn thinking(&self) -> &str {
        &self.thinking
    }

    /// The calls that the model made, as far as the reply has been read.
    pub fn tool_calls(&self) -> &[ToolCall] {
        &self.tool_calls
    }

    /// The ids that the model was given.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.prompt
    }

    /// The tokens read so far. One that ends the text, or completes a stop string, is among them.
    pub fn choices(&self) -> &[Choice] {
        &self.choices
    }

    /// Why it ended, once the iterator has, unless that was an error.
    pub fn finish(&self) -> Option<Finish> {
        if self.reader.has_stopped() { Some(Finish::Stop) } else { self.tokens.finish() }
    }

    /// The timings of the tokens read so far.
    pub fn timings(&self) -> Timings {
        self.tokens.timings()
    }

    /// For each of the [choices](Self::choices), the likeliest tokens in its place: as many as
    /// [`Settings::top_logprobs`](crate::Settings::top_logprobs).
    pub fn top_logprobs(&self) -> &[Vec<Choice>] {
        &self.top_logprobs
    }

    /// How many tokens of the prompt came from the cache, once the first token has been read.
    pub fn reused_tokens(&self) -> usize {
        self.tokens.reused_tokens()
    }

    /// How many of the tokens read so far had been [guessed](crate::Settings::speculate), each of which saved a step.
    pub fn guessed_tokens(&self) -> usize {
        self.tokens.guessed_tokens()
    }

    /// What ends the request from another thread.
    pub fn canceller(&self) -> Canceller {
        self.tokens.canceller()
    }

    /// Without a waker it waits, and is never pending.
    pub(crate) fn poll(&mut self, waker: Option<&Waker>) -> Poll<Option<Result<String>>> {
        loop {
            match ready!(self.poll_event(waker)).transpose() {
                Ok(Some(Event::Text(text))) => return Poll::Ready(Some(Ok(text))),
                Ok(Some(_)) => {}
                end => return Poll::Ready(end.err().map(Err)),
            }
        }
    }

    pub(crate) fn poll_event(&mut self, waker: Option<&Waker>) -> Poll<Option<Result<Event>>> {
        while self.unread.is_empty() && !self.has_ended {
            let choice = ready!(self.tokens.poll(waker)).transpose().inspect_err(|_| self.has_ended = true)?;
            self.read(choice);
        }
        let Some(event) = self.unread.pop_front() else { return Poll::Ready(None) };
        match &event {
            Event::Thinking(text) => self.thinking.push_str(text),
            Event::ToolCall(call) => self.tool_calls.push(call.clone()),
            _ => {}
        }
        if let Some(transcript) = &self.transcript {
            transcript.with(|message| message.append(&event));
        }
        Poll::Ready(Some(Ok(event)))
    }

    /// Takes the next token, or the end of them.
    fn read(&mut self, choice: Option<Choice>) {
        let Some(choice) = choice else {
            self.has_ended = true;
            return self.unread.extend(self.reader.finish());
        };
        self.choices.push(choice);
        self.top_logprobs.push(self.tokens.top_logprobs().into());
        self.unread.extend(self.reader.push(self.tokens.request.model.tokenizer(), choice.token));
        self.has_ended = self.reader.has_stopped();
    }
}

impl Iterator for Reply {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Poll::Ready(item) = self.poll(None) { item } else { None }
    }
}

impl FusedIterator for Reply {}

impl Iterator for Events {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Poll::Ready(item) = self.0.poll_event(None) { item } else { None }
    }
}

impl FusedIterator for Events {}

impl Deref for Events {
    type Target = Reply;

    fn deref(&self) -> &Reply {
        &self.0
    }
}
