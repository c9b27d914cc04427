//! The token-level API: ids in, and ids or logits out.

use std::{
    hash::{BuildHasher, RandomState},
    sync::mpsc::{self, Receiver},
};

use castiron_graph::Sampling;

use crate::{
    Error, Finish, Model, Result, Settings, Tokens,
    scheduler::{Command, Event, Goal, Job},
};

/// Tokens whose keys and values stay in the cache, so that what follows them does not read them again.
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
    model: Model,
    id: u64,
    len: usize,
    capacity: usize,
}

impl Sequence {
    pub(crate) fn open(model: Model, capacity: usize) -> Self {
        let id = model.worker().new_id();
        model.worker().send(Command::Open { sequence: id, capacity });
        Self { model, id, len: 0, capacity }
    }

    /// The number of tokens that it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets all but the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Appends tokens.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.logits(tokens, 0).map(drop)
    }

    /// Appends tokens, and gives the logits that follow each of the last `rows` of them, row after row.
    pub fn logits(&mut self, tokens: &[u32], rows: usize) -> Result<Vec<f32>> {
        if rows > tokens.len() {
            return Err(Error::Option(format!("{} tokens do not have {rows} rows of logits", tokens.len())));
        }
        self.check(tokens)?;
        let request = self.start(tokens, (!tokens.is_empty()).then_some(Goal::Logits { rows }));
        let mut logits = Vec::new();
        while let Event::Logits(chunk) = request.next()? {
            if logits.is_empty() { logits = chunk } else { logits.extend(chunk) }
        }
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return Err(Error::NotFinite);
        }
        self.len += tokens.len();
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
        let sampling = Sampling { temperature, seed: seed.unwrap_or_else(|| RandomState::new().hash_one(self.id)) };
        let stop = if ignore_end { &[] } else { self.model.tokenizer().end_tokens() };
        let goal = (count > 0).then(|| Goal::Generate { count, sampling, stop: stop.into() });
        Ok(Tokens::new(self.start(prompt, goal), limit))
    }

    /// Gives the room that is left after these tokens. A bad id is caught here, lest it fail others in its step.
    fn check(&self, tokens: &[u32]) -> Result<usize> {
        let vocabulary = self.model.info().vocabulary_size;
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::UnknownToken { token, vocabulary });
        }
        let total = self.len + tokens.len();
        self.capacity.checked_sub(total).ok_or(Error::PromptTooLong { tokens: total, context: self.capacity })
    }

    /// With no goal there is nothing to run, and the request is done at once.
    fn start(&self, tokens: &[u32], goal: Option<Goal>) -> Request {
        let (worker, (sender, events)) = (self.model.worker(), mpsc::channel());
        let id = worker.new_id();
        match goal {
            Some(goal) => {
                let job = Job::new(id, self.len, tokens.to_vec(), goal, sender);
                worker.send(Command::Run { sequence: self.id, job });
            }
            None => drop(sender.send(Ok(Event::Done { stopped: false }))),
        }
        Request { model: self.model.clone(), sequence: self.id, id, events }
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.model.worker().send(Command::Close { sequence: self.id });
    }
}

/// The owner's end of a job. Dropping it cancels the job.
#[derive(Debug)]
pub(crate) struct Request {
    pub model: Model,
    sequence: u64,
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
        self.model.worker().send(Command::Cancel { sequence: self.sequence, job: self.id });
    }
}
