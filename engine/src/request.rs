//! Checks a request, hands it to the scheduler, and cancels it.

use std::sync::Arc;

use castiron_graph::Shaping;

use crate::{
    Error, Finish, Model, Prompt, Result, Settings, Tokens,
    constraint::Masks,
    events::{self, Event, Receiver},
    scheduler::{Command, Generation, Goal, Order, Reuse},
    sequence::Owner,
    worker::Commands,
};

/// Ends a request from any thread, also in the middle of its prompt. Its reader then sees [`Finish::Cancelled`].
///
/// It does not keep the model loaded.
#[derive(Clone, Debug)]
pub struct Canceller {
    pub(crate) commands: Commands,
    pub(crate) id: u64,
}

impl Canceller {
    /// Does nothing if the request has ended.
    pub fn cancel(&self) {
        self.commands.send(Command::Cancel { job: self.id });
    }
}

/// The owner's end of a job. Dropping it cancels the job.
#[derive(Debug)]
pub(crate) struct Request {
    pub model: Model,
    pub canceller: Canceller,
    pub events: Receiver,
    /// The sequence that it goes on from, which is not to be forgotten meanwhile.
    pub sequence: Option<Arc<Owner>>,
}

impl Request {
    /// With no goal there is nothing to run, and the request is done at once.
    pub fn start(
        model: &Model,
        tokens: Vec<u32>,
        reuse: Reuse,
        goal: Option<Goal>,
        masks: Option<Masks>,
    ) -> Result<Self> {
        let (id, commands, (sender, events)) = (model.worker().new_id(), model.worker().commands(), events::channel());
        let canceller = Canceller { commands: commands.clone(), id };
        match goal {
            Some(goal) => {
                let events = match masks {
                    Some(masks) => masks.relay(canceller.clone(), sender)?,
                    None => sender,
                };
                commands.send(Command::Run(Order { id, tokens, reuse, goal, events }));
            }
            None => sender.send(Ok(Event::Done(None))),
        }
        Ok(Self { model: model.clone(), canceller, events, sequence: None })
    }

    /// Starts to generate after a prompt, within `capacity` positions.
    pub fn generate(
        model: &Model,
        prompt: Prompt,
        reuse: Reuse,
        capacity: usize,
        settings: &Settings,
    ) -> Result<Tokens> {
        let (Prompt { tokens, constraint, reader, stop_text, .. }, width) = (prompt, model.info().vocabulary_size);
        if !settings.stop.is_empty() {
            return Err(Error::Option("stop strings apply to text, so ask for a reply and not for tokens".into()));
        }
        if tokens.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        let room = room_after(model, &tokens, capacity)?;
        let (count, limit) = match settings.max_tokens {
            Some(count) if count <= room => (count, Finish::Length),
            _ => (room, Finish::Context),
        };
        let (sampling, mut shaping) = settings.resolve(model.sampling_defaults(), width, &tokens)?;
        let constraint = match &settings.grammar {
            None => constraint,
            Some(_) if constraint.is_some() || settings.ignore_end => {
                return Err(Error::Option("a grammar cannot go with another constraint, or with `ignore_end`".into()));
            }
            Some(grammar) => Some(grammar.compile(model.grammar_compiler()?, reader)?),
        };
        let mut masks = constraint.map(|constraint| Masks { constraint, width });
        shaping.mask = masks.as_mut().map(|masks| masks.next(None)).transpose()?;
        let generation = Generation {
            count,
            sampling,
            shaping: (shaping != Shaping::default()).then(|| shaping.into()),
            stop: if settings.ignore_end { Vec::new() } else { model.tokenizer().end_tokens().into() },
            stop_text,
            speculates: settings.speculate && masks.is_none(),
        };
        Ok(Tokens::new(
            Self::start(model, tokens, reuse, (count > 0).then_some(Goal::Generate(generation)), masks)?,
            limit,
        ))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}

/// The positions that these tokens leave of `capacity`. A bad id is caught here, lest it fail others in its step.
pub(crate) fn room_after(model: &Model, tokens: &[u32], capacity: usize) -> Result<usize> {
    let vocabulary = model.info().vocabulary_size;
    if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
        return Err(Error::UnknownToken { token, vocabulary });
    }
    capacity.checked_sub(tokens.len()).ok_or(Error::PromptTooLong { tokens: tokens.len(), context: capacity })
}
