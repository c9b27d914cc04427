//! Lets the caller say which tokens may come next.

use std::{error, thread};

use castiron_graph::Shaping;

use crate::{
    Error, Result,
    events::{self, Event, Receiver, Sender},
    request::Canceller,
    scheduler::Command,
};

/// Why a [`Constraint`] cannot go on.
pub type ConstraintError = Box<dyn error::Error + Send + Sync>;

/// Says which tokens may come next, as a grammar does. Its mask applies before every other setting.
///
/// It runs on a thread of its own, whether or not the reply is being read, and holds up other requests for a millisecond
/// a token at most. To end the text, it allows an [end token](crate::Tokenizer::end_tokens).
///
/// ```
/// /// Allows only the first 64 tokens.
/// struct Few;
///
/// impl castiron::Constraint for Few {
///     fn allow(&mut self, _last: Option<u32>, mask: &mut [u32]) -> Result<(), castiron::ConstraintError> {
///         mask[..2].fill(u32::MAX);
///         Ok(())
///     }
/// }
/// ```
pub trait Constraint: Send + 'static {
    /// Sets bit `t % 32` of `mask[t / 32]` for each token `t` that may follow. The mask starts as zeros, and has a bit for
    /// each of the model's logits. `last` is the token that was chosen under the mask before, if there was one.
    fn allow(&mut self, last: Option<u32>, mask: &mut [u32]) -> Result<(), ConstraintError>;
}

/// A constraint on rows of `width` logits.
pub(crate) struct Masks {
    pub constraint: Box<dyn Constraint>,
    pub width: usize,
}

/// Cancels the job when the relay ends, also if its constraint panics.
struct Relay(Canceller);

impl Masks {
    pub fn next(&mut self, last: Option<u32>) -> Result<Vec<u32>> {
        let mut mask = vec![0; self.width.div_ceil(32)];
        self.constraint.allow(last, &mut mask).map_err(Error::Constraint)?;
        let shaping = Shaping { mask: Some(mask), ..Shaping::default() };
        match shaping.problem(self.width) {
            Some(problem) => Err(Error::Constraint(problem.into())),
            None => Ok(shaping.mask.unwrap_or_default()),
        }
    }

    /// Stands between a job and its owner, and answers each token with a mask. Gives the job's end of the events.
    pub fn relay(mut self, job: Canceller, owner: Sender) -> Result<Sender> {
        let (sender, events) = events::channel();
        let relay = move || {
            let relay = Relay(job);
            self.serve(&relay.0, &events, &owner).unwrap_or_else(|error| owner.send(Err(error)));
        };
        let started = thread::Builder::new().name("castiron-mask".into()).spawn(relay);
        started.map(|_| sender).map_err(Error::no_thread)
    }

    fn serve(&mut self, job: &Canceller, events: &Receiver, owner: &Sender) -> Result<()> {
        loop {
            let event = events.wait()?;
            let is_done = matches!(event, Event::Done(_));
            let last =
                if let Event::Token(token) = &event { (!token.is_last).then_some(token.choice.token) } else { None };
            owner.send(Ok(event));
            if is_done {
                return Ok(());
            } else if last.is_some() {
                job.commands.send(Command::Mask { job: job.id, mask: self.next(last)? });
            }
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
