//! The token-level API: ids in, and ids or logits out.

use std::sync::Arc;

use crate::{
    Error, Model, Result, Settings, Tokens,
    events::Event,
    request::{Request, room_after},
    scheduler::{Command, Goal, Reuse},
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
pub(crate) struct Owner {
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

    /// The tokens that it holds.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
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
        let (model, all) = (&self.owner.model, [&self.tokens, tokens].concat());
        room_after(model, &all, self.capacity)?;
        let goal = (!all.is_empty()).then_some(Goal::Logits { rows });
        let (request, mut logits) = (Request::start(model, all, self.reuse(), goal, None)?, Vec::new());
        loop {
            match request.events.wait()? {
                Event::Logits(chunk) if logits.is_empty() => logits = chunk,
                Event::Logits(chunk) => logits.extend(chunk),
                Event::Done(_) => break,
                Event::Started { .. } | Event::Token(_) => (),
            }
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
        if prompt.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        let prompt = [&self.tokens, prompt].concat().into();
        let mut tokens = Request::generate(&self.owner.model, prompt, self.reuse(), self.capacity, settings)?;
        tokens.request.sequence = Some(self.owner.clone());
        Ok(tokens)
    }

    fn reuse(&self) -> Reuse {
        Reuse::Own { owner: self.owner.id, len: self.len() }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.model.worker().commands().send(Command::Forget { owner: self.id });
    }
}
