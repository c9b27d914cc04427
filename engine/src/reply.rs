//! The text that a request streams back.

use std::{
    iter::FusedIterator,
    task::{Poll, Waker, ready},
};

use castiron_model::TextDecoder;

use crate::{Canceller, Choice, Content, Finish, Result, Timings, Tokens, conversation::Transcript};

/// A blocking iterator over pieces of text, each of whole characters. Dropping it cancels the request.
#[derive(Debug)]
pub struct Reply {
    tokens: Tokens,
    prompt: Vec<u32>,
    choices: Vec<Choice>,
    top_logprobs: Vec<Vec<Choice>>,
    decoder: TextDecoder,
    /// Its turn in a conversation.
    transcript: Option<Transcript>,
}

impl Reply {
    pub(crate) fn new(tokens: Tokens, prompt: Vec<u32>) -> Self {
        let (choices, top_logprobs, decoder) = Default::default();
        Self { tokens, prompt, choices, top_logprobs, decoder, transcript: None }
    }

    pub(crate) fn written_to(self, transcript: Transcript) -> Self {
        Self { transcript: Some(transcript), ..self }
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
        let piece = ready!(self.poll_text(waker));
        if let (Some(Ok(piece)), Some(transcript)) = (&piece, &self.transcript) {
            transcript.with(|message| {
                if let Some(Content::Text(text)) = &mut message.content {
                    text.push_str(piece);
                }
            });
        }
        Poll::Ready(piece)
    }

    fn poll_text(&mut self, waker: Option<&Waker>) -> Poll<Option<Result<String>>> {
        loop {
            let choice = match ready!(self.tokens.poll(waker)) {
                Some(Ok(choice)) => choice,
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => return Poll::Ready(Some(self.decoder.finish()).filter(|rest| !rest.is_empty()).map(Ok)),
            };
            self.choices.push(choice);
            self.top_logprobs.push(self.tokens.top_logprobs().into());
            let tokenizer = self.tokens.request.model.tokenizer();
            if !tokenizer.end_tokens().contains(&choice.token) {
                let text = self.decoder.push(tokenizer.token_bytes(choice.token));
                if !text.is_empty() {
                    return Poll::Ready(Some(Ok(text)));
                }
            }
        }
    }
}

impl Iterator for Reply {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Poll::Ready(item) = self.poll(None) { item } else { None }
    }
}

impl FusedIterator for Reply {}
