//! The token-level API: ids in, and ids or logits out.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        mpsc::{self, Receiver},
    },
};

use castiron_graph::Sampling;

use crate::{
    Error, Finish, Model, Result, Settings, Tokens,
    scheduler::{Command, Event, Goal, Order, Reuse},
};

/// Tokens whose keys and values stay in the cache, so that what follows them does not read them again.
///
/// If running requests need the room, or a window or a recurrent state has moved past a point that the sequence goes
/// back to, the tokens are read again when next used.
///
/// ```no_run
/// # let model = castiron::Model::load("model.gguf", &Default::default())?;
/// let prompt = model.tokenizer().encode_prompt("The capital of France is")?;
/// let logits = model.sequence(prompt.len()).logits(&prompt, 1)?;
/// assert_eq!(logits.len(), model.info().vocabulary_size);
/// # Ok::<(), castiron::Error>(())
/// ```
#[derive(Debug)]
pub struct Sequence {
    owner: Arc<Owner>,
    tokens: Vec<u32>,
    capacity: usize,
}

/// A sequence's name in the cache, which forgets it once the sequence and its requests are gone.
#[derive(Debug)]
struct Owner {
    model: Model,
    id: u64,
}

impl Sequence {
    pub(crate) fn open(model: Model, capacity: usize) -> Self {
        Self { owner: Arc::new(Owner { id: model.worker().new_id(), model }), tokens: Vec::new(), capacity }
    }

    /// The number of tokens that it holds.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Forgets all but the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
    }

    /// Appends tokens. With none, it reads again whatever the cache has lost of the sequence.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.logits(tokens, 0).map(drop)
    }

    /// Appends tokens, and gives the logits that follow each of the last `rows` of them, row after row.
    pub fn logits(&mut self, tokens: &[u32], rows: usize) -> Result<Vec<f32>> {
        if rows > tokens.len() {
            return Err(Error::Option(format!("{} tokens do not have {rows} rows of logits", tokens.len())));
        }
        self.check(tokens)?;
        let request = self.start(tokens, (self.len() + tokens.len() > 0).then_some(Goal::Logits { rows }));
        let mut logits = Vec::new();
        while let Event::Logits(chunk) = request.next()? {
            if logits.is_empty() { logits = chunk } else { logits.extend(chunk) }
        }
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return Err(Error::NotFinite);
        }
        self.tokens.extend(tokens);
        Ok(logits)
    }

    /// Streams the tokens that follow the sequence and then `prompt`. Neither they nor the prompt are kept, so one
    /// prefix can serve many requests, which run one after another.
    pub fn generate(&self, prompt: &[u32], settings: &Settings) -> Result<Tokens> {
        let &Settings { max_tokens, temperature, seed, ignore_end } = settings;
        if !(temperature.is_finite() && temperature >= 0.0) {
            return Err(Error::Option(format!("the temperature is {temperature}; use zero or more")));
        }
        if prompt.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        let room = self.check(prompt)?;
        let (count, limit) = match max_tokens {
            Some(count) if count <= room => (count, Finish::Length),
            _ => (room, Finish::Context),
        };
        let sampling =
            Sampling { temperature, seed: seed.unwrap_or_else(|| RandomState::new().hash_one(self.owner.id)) };
        let stop = if ignore_end { &[] } else { self.owner.model.tokenizer().end_tokens() };
        let goal = (count > 0).then(|| Goal::Generate { count, sampling, stop: stop.into() });
        Ok(Tokens::new(self.start(prompt, goal), limit))
    }

    /// Gives the room that is left after these tokens. A bad id is caught here, lest it fail others in its step.
    fn check(&self, tokens: &[u32]) -> Result<usize> {
        let vocabulary = self.owner.model.info().vocabulary_size;
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::UnknownToken { token, vocabulary });
        }
        let total = self.len() + tokens.len();
        self.capacity.checked_sub(total).ok_or(Error::PromptTooLong { tokens: total, context: self.capacity })
    }

    /// With no goal there is nothing to run, and the request is done at once.
    fn start(&self, tokens: &[u32], goal: Option<Goal>) -> Request {
        let (model, (sender, events)) = (self.owner.model.clone(), mpsc::channel());
        let id = model.worker().new_id();
        match goal {
            Some(goal) => {
                let reuse = match goal {
                    Goal::Generate { .. } if self.is_empty() => Reuse::Nothing,
                    _ => Reuse::Own { owner: self.owner.id, len: self.len() },
                };
                let tokens = [&self.tokens, tokens].concat();
                model.worker().send(Command::Run(Order { id, tokens, reuse, goal, events: sender }));
            }
            None => drop(sender.send(Ok(Event::Done { stopped: false }))),
        }
        Request { model, _sequence: self.owner.clone(), id, events }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.model.worker().send(Command::Forget { owner: self.id });
    }
}

/// The owner's end of a job. Dropping it cancels the job.
#[derive(Debug)]
pub(crate) struct Request {
    pub model: Model,
    _sequence: Arc<Owner>,
    id: u64,
    events: Receiver<Result<Event, castiron_graph::Error>>,
}

impl Request {
    pub fn next(&self) -> Result<Event> {
        Ok(self.events.recv().map_err(|_| Error::Stopped)??)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.model.worker().send(Command::Cancel { job: self.id });
    }
}
