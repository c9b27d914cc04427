//! Replies for async code. The model's own thread wakes the reader, so any runtime will do.

use std::{
    ops::Deref,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::Stream;

use crate::{Choice, Event, Events, Reply, Result, Tokens};

/// A [`Reply`], [`Events`] or [`Tokens`] as a [`Stream`], which derefs to it for its finish and timings. Dropping it cancels.
#[derive(Debug)]
pub struct Streaming<T>(T);

impl Reply {
    /// The same pieces of text, without blocking.
    pub fn into_stream(self) -> Streaming<Self> {
        Streaming(self)
    }
}

impl Events {
    /// The same events, without blocking.
    pub fn into_stream(self) -> Streaming<Self> {
        Streaming(self)
    }
}

impl Tokens {
    /// The same tokens, without blocking.
    pub fn into_stream(self) -> Streaming<Self> {
        Streaming(self)
    }
}

impl Stream for Streaming<Reply> {
    type Item = Result<String>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().0.poll(Some(context.waker()))
    }
}

impl Stream for Streaming<Events> {
    type Item = Result<Event>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().0.0.poll_event(Some(context.waker()))
    }
}

impl Stream for Streaming<Tokens> {
    type Item = Result<Choice>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().0.poll(Some(context.waker()))
    }
}

impl<T> Deref for Streaming<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
