//! The tokens that a request streams back.

use std::{
    fmt,
    iter::FusedIterator,
    task::{Poll, Waker, ready},
    time::{Duration, Instant},
};

use crate::{Canceller, Choice, Error, Result, events::Event, request::Request};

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
    /// A [`Canceller`] ended it.
    Cancelled,
}

impl fmt::Display for Finish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Context => "context",
            Self::Cancelled => "cancelled",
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
    pub(crate) request: Request,
    /// The reason for ending if the model does not stop first.
    limit: Finish,
    /// Set at the end, to `None` if that was an error.
    outcome: Option<Option<Finish>>,
    started: Instant,
    first_and_latest: Option<(Instant, Instant)>,
    reused: usize,
    guessed: usize,
    top_logprobs: Vec<Choice>,
}

impl Tokens {
    pub(crate) fn new(request: Request, limit: Finish) -> Self {
        let (outcome, first_and_latest, top_logprobs) = Default::default();
        Self { request, limit, outcome, started: Instant::now(), first_and_latest, reused: 0, guessed: 0, top_logprobs }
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

    /// How many tokens of the prompt came from the cache, once the first token has been read.
    pub fn reused_tokens(&self) -> usize {
        self.reused
    }

    /// How many of the tokens read so far had been [guessed](crate::Settings::speculate), each of which saved a step.
    pub fn guessed_tokens(&self) -> usize {
        self.guessed
    }

    /// The likeliest tokens in the place of the last one read, in order: as many as
    /// [`Settings::top_logprobs`](crate::Settings::top_logprobs).
    pub fn top_logprobs(&self) -> &[Choice] {
        &self.top_logprobs
    }

    /// What ends the request from another thread.
    pub fn canceller(&self) -> Canceller {
        self.request.canceller.clone()
    }

    /// Without a waker it waits, and is never pending.
    pub(crate) fn poll(&mut self, waker: Option<&Waker>) -> Poll<Option<Result<Choice>>> {
        while self.outcome.is_none() {
            let received = ready!(self.request.events.poll(waker)).and_then(|event| self.receive(event));
            if let Some(item) = received.inspect_err(|_| self.outcome = Some(None)).transpose() {
                return Poll::Ready(Some(item));
            }
        }
        Poll::Ready(None)
    }

    fn receive(&mut self, event: Event) -> Result<Option<Choice>> {
        match event {
            Event::Started { reused } => self.reused = reused,
            Event::Token(token) if token.choice.logprob.is_nan() => return Err(Error::NotFinite),
            Event::Token(token) => {
                self.first_and_latest.get_or_insert((token.time, token.time)).1 = token.time;
                self.guessed += usize::from(token.was_guessed && !token.is_last);
                self.top_logprobs = token.likeliest;
                return Ok(Some(token.choice));
            }
            Event::Done(finish) => self.outcome = Some(finish.or(Some(self.limit))),
            Event::Logits(_) => return Err(Error::Stopped),
        }
        Ok(None)
    }
}

impl Iterator for Tokens {
    type Item = Result<Choice>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Poll::Ready(item) = self.poll(None) { item } else { None }
    }
}

impl FusedIterator for Tokens {}
