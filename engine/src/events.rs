//! How a job's results reach its owner, who may block or poll. The queue has no bound, so no reader holds up a step.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, TryRecvError},
    },
    task::{Poll, Waker},
    time::Instant,
};

use crate::{Choice, Error, Finish, Result};

/// What a job's owner hears. `Done` or an error comes last.
#[derive(Debug)]
pub(crate) enum Event {
    /// The job has a place in the cache, where it found this many of its tokens.
    Started {
        reused: usize,
    },
    Token(Token),
    Logits(Vec<f32>),
    /// With no reason if it reached its limit.
    Done(Option<Finish>),
}

#[derive(Debug)]
pub(crate) struct Token {
    pub choice: Choice,
    pub likeliest: Vec<Choice>,
    pub time: Instant,
    /// Whether it had been guessed, so that the next token came in the same step.
    pub was_guessed: bool,
    pub is_last: bool,
}

pub(crate) struct Sender {
    // First, so that the reader is woken only once the queue has closed.
    queue: mpsc::Sender<Result<Event>>,
    bell: Bell,
}

#[derive(Debug)]
pub(crate) struct Receiver {
    queue: mpsc::Receiver<Result<Event>>,
    bell: Bell,
}

/// Wakes a reader that polls, also when it is dropped.
#[derive(Clone, Debug, Default)]
struct Bell(Arc<Mutex<Option<Waker>>>);

pub(crate) fn channel() -> (Sender, Receiver) {
    let ((sender, receiver), bell) = (mpsc::channel(), Bell::default());
    (Sender { queue: sender, bell: bell.clone() }, Receiver { queue: receiver, bell })
}

impl Sender {
    pub fn send(&self, event: Result<Event>) {
        // An owner that has left has also sent a cancellation.
        let _ = self.queue.send(event);
        self.bell.ring();
    }
}

impl Receiver {
    pub fn wait(&self) -> Result<Event> {
        self.queue.recv().map_err(|_| Error::Stopped)?
    }

    /// Without a waker it waits, and is never pending.
    pub fn poll(&self, waker: Option<&Waker>) -> Poll<Result<Event>> {
        let Some(waker) = waker else { return Poll::Ready(self.wait()) };
        self.bell.swap(Some(waker.clone()));
        match self.queue.try_recv() {
            Ok(event) => Poll::Ready(event),
            Err(TryRecvError::Empty) => Poll::Pending,
            Err(TryRecvError::Disconnected) => Poll::Ready(Err(Error::Stopped)),
        }
    }
}

impl Bell {
    fn swap(&self, waker: Option<Waker>) -> Option<Waker> {
        std::mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), waker)
    }

    fn ring(&self) {
        self.swap(None).into_iter().for_each(Waker::wake);
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        self.ring();
    }
}
