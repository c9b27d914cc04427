//! Leads a reply to the answer that a grammar describes, along a few fixed runs of tokens.
//!
//! It goes by ids and not by text, so the mask and the reader cannot disagree on where the answer begins.

use super::{
    Event,
    convention::{Convention, Opening, harmony},
    prose::Prose,
};
use crate::{Error, Result, Tokenizer};

/// What may come next in a reply whose answer follows a grammar.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expected {
    /// Any token that does not end the reply.
    Thinking,
    /// One of these, which frame the thinking or the answer.
    Frame(Vec<u32>),
    /// The answer's next token.
    Answer {
        /// Or one of these, which are then no part of it.
        or: Vec<u32>,
    },
}

#[derive(Clone, Debug)]
pub(super) struct Gate {
    phase: Phase,
    /// The token that ends thinking, and what follows it.
    close: Option<(u32, Phase)>,
    thinking: Prose,
}

#[derive(Clone, Debug)]
enum Phase {
    /// What is left of each run of tokens that may come, with where it leads. If they are optional, any other token
    /// begins the answer.
    Frame {
        runs: Vec<(Vec<u32>, Phase)>,
        is_optional: bool,
    },
    Thinking,
    Answer,
}

impl Gate {
    pub fn new(convention: Convention, opening: Opening, tokenizer: &Tokenizer) -> Result<Self> {
        use harmony::{CHANNEL, END, MESSAGE, START};

        let run = |parts: &[&str], phase| Ok::<_, Error>((tokenizer.encode_with_controls(&parts.concat())?, phase));
        let frame = |runs, is_optional| Phase::Frame { runs, is_optional };
        let (phase, close) = match convention {
            Convention::Harmony => {
                let think = run(&[CHANNEL, "analysis", MESSAGE], Phase::Thinking)?;
                let answer = run(&[CHANNEL, "final", MESSAGE], Phase::Answer)?;
                let after = run(&[START, "assistant", CHANNEL, "final", MESSAGE], Phase::Answer)?;
                (frame(vec![think, answer], false), tokenizer.token_named(END).zip(Some(frame(vec![after], false))))
            }
            Convention::Tags { thinking: None, .. } => (Phase::Answer, None),
            Convention::Tags { thinking: Some(tags), .. } => {
                let gaps = ["\n", "\n\n"].into_iter().filter_map(|gap| tokenizer.token_named(gap));
                let gap = frame(gaps.map(|token| (vec![token], Phase::Answer)).collect(), true);
                let close = tokenizer.token_named(tags.close).zip(Some(gap));
                let phase = match (opening, tokenizer.token_named(tags.open).filter(|_| close.is_some())) {
                    (Opening::ThinkingBegun, _) => Phase::Thinking,
                    (Opening::Nothing, Some(open)) => {
                        let label = tokenizer.encode(tags.label)?;
                        frame(vec![([vec![open], label].concat(), Phase::Thinking)], true)
                    }
                    _ => Phase::Answer,
                };
                (phase, close)
            }
        };
        if close.is_none() && !matches!(phase, Phase::Answer) {
            return Err(Error::template(
                "the vocabulary has no token that ends its thinking, so no grammar can follow",
            ));
        }
        Ok(Self { phase, close, thinking: Prose::new(true) })
    }

    pub fn expected(&self) -> Expected {
        match &self.phase {
            Phase::Frame { runs, is_optional } => {
                let next = runs.iter().filter_map(|(run, _)| run.first().copied()).collect();
                if *is_optional { Expected::Answer { or: next } } else { Expected::Frame(next) }
            }
            Phase::Thinking => Expected::Thinking,
            Phase::Answer => Expected::Answer { or: Vec::new() },
        }
    }

    /// Whether the token is thinking or answer, and not a part of their frame.
    pub fn push(&mut self, token: u32) -> bool {
        match (&mut self.phase, &self.close) {
            (Phase::Frame { runs, is_optional }, _) => {
                runs.retain_mut(|(run, _)| !run.is_empty() && run.remove(0) == token);
                *is_optional = false;
                let is_frame = !runs.is_empty();
                match runs.iter().find(|(run, _)| run.is_empty()) {
                    Some((_, next)) => self.phase = next.clone(),
                    None if !is_frame => self.phase = Phase::Answer,
                    None => {}
                }
                !is_frame
            }
            (Phase::Thinking, Some((close, next))) if token == *close => {
                self.phase = next.clone();
                false
            }
            _ => true,
        }
    }

    pub fn sort(&mut self, text: &str) -> Event {
        match self.phase {
            Phase::Thinking => Event::Thinking(self.thinking.write(text)),
            _ => Event::Text(text.into()),
        }
    }
}
