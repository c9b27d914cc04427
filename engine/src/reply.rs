//! What a request streams back: tokens, and the text that they make.

use std::{
    fmt,
    iter::FusedIterator,
    time::{Duration, Instant},
};

use castiron_model::TextDecoder;

use crate::{Choice, Error, Result, scheduler::Event, sequence::Request};

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended its text or its turn.
    Stop,
    /// [`Settings::max_tokens`](crate::Settings::max_tokens) was reached.
    Length,
    /// The context is full.
    Context,
}

impl fmt::Display for Finish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Context => "context",
        })
    }
}

/// When tokens came from the device, however late they were read.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Timings {
    /// From the request to its first token.
    pub prompt: Duration,
    /// From the first token to the latest.
    pub generation: Duration,
}

/// A blocking iterator over chosen tokens, the one that ends the text included. Dropping it cancels the request.
///
/// The model does not wait for the reader: tokens queue up until they are read.
#[derive(Debug)]
pub struct Tokens {
    request: Request,
    /// The reason for ending if the model does not stop first.
    limit: Finish,
    /// Set at the end, to `None` if that was an error.
    outcome: Option<Option<Finish>>,
    started: Instant,
    first_and_latest: Option<(Instant, Instant)>,
}

impl Tokens {
    pub(crate) fn new(request: Request, limit: Finish) -> Self {
        Self { request, limit, outcome: None, started: Instant::now(), first_and_latest: None }
    }

    /// Why it ended, once the iterator has, unless that was an error.
    pub fn finish(&self) -> Option<Finish> {
        self.outcome.flatten()
    }

    /// The timings of the tokens read so far.
    pub fn timings(&self) -> Timings {
        let (first, latest) = self.first_and_latest.unwrap_or((self.started, self.started));
        Timings { prompt: first - self.started, generation: latest - first }
    }

    fn receive(&mut self) -> Result<Option<Choice>> {
        match self.request.next()? {
            Event::Token(choice, _) if choice.logprob.is_nan() => Err(Error::NotFinite),
            Event::Token(choice, time) => {
                self.first_and_latest.get_or_insert((time, time)).1 = time;
                Ok(Some(choice))
            }
            Event::Done { stopped } => {
                self.outcome = Some(Some(if stopped { Finish::Stop } else { self.limit }));
                Ok(None)
            }
            Event::Logits(_) => Err(Error::Stopped),
        }
    }
}

impl Iterator for Tokens {
    type Item = Result<Choice>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.outcome.is_some() {
            return None;
        }
        self.receive().inspect_err(|_| self.outcome = Some(None)).transpose()
    }
}

impl FusedIterator for Tokens {}

/// A blocking iterator over pieces of text, each of whole characters. Dropping it cancels the request.
#[derive(Debug)]
pub struct Reply {
    tokens: Tokens,
    prompt: Vec<u32>,
    choices: Vec<Choice>,
    decoder: TextDecoder,
}

impl Reply {
    pub(crate) fn new(tokens: Tokens, prompt: Vec<u32>) -> Self {
        Self { tokens, prompt, choices: Vec::new(), decoder: TextDecoder::default() }
    }

    /// Waits for the rest of the text.
    pub fn text(&mut self) -> Result<String> {
        self.collect()
    }

    /// The ids that the model was given.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.prompt
    }

    /// The tokens read so far. One that ends the text is among them, though it adds nothing to it.
    pub fn choices(&self) -> &[Choice] {
        &self.choices
    }

    /// Why it ended, once the iterator has, unless that was an error.
    pub fn finish(&self) -> Option<Finish> {
        self.tokens.finish()
    }

    /// The timings of the tokens read so far.
    pub fn timings(&self) -> Timings {
        self.tokens.timings()
    }
}

impl Iterator for Reply {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let choice = match self.tokens.next() {
                Some(Ok(choice)) => choice,
                Some(Err(error)) => return Some(Err(error)),
                None => return Some(self.decoder.finish()).filter(|rest| !rest.is_empty()).map(Ok),
            };
            self.choices.push(choice);
            let tokenizer = self.tokens.request.model.tokenizer();
            if !tokenizer.end_tokens().contains(&choice.token) {
                let text = self.decoder.push(tokenizer.token_bytes(choice.token));
                if !text.is_empty() {
                    return Some(Ok(text));
                }
            }
        }
    }
}

impl FusedIterator for Reply {}
