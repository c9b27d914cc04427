//! Reads a reply's tokens back into thinking, tool calls and the answer's text.

mod calls;
mod convention;
mod gate;
mod gemma;
mod parser;
mod prose;
mod scan;

use std::mem;

pub(crate) use convention::Convention;
pub use gate::Expected;

use self::{gate::Gate, parser::Parser, scan::Scan};
use crate::{Result, TextDecoder, Tokenizer, Tool, ToolCall};

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// More of the answer, in whole characters.
    Text(String),
    /// More of what the model thinks before it answers.
    Thinking(String),
    /// A whole call. One that is cut off or malformed comes as text.
    ToolCall(ToolCall),
}

/// Turns a reply's tokens into [`Event`]s, as they come.
///
/// [`ChatTemplate::reader`](crate::ChatTemplate::reader) gives one that knows how a model marks its thinking and its
/// calls. To the default one, everything is text.
#[derive(Clone, Debug, Default)]
pub struct ReplyReader {
    decoder: TextDecoder,
    sorter: Sorter,
    stops: Vec<String>,
    /// The end of the answer, while it may be the start of a stop string.
    held: String,
    has_stopped: bool,
}

/// What tells the parts of a reply apart.
#[derive(Clone, Debug, Default)]
enum Sorter {
    #[default]
    Plain,
    Free(Parser),
    Gated(Gate),
}

impl ReplyReader {
    pub(crate) fn new(convention: Convention, tokenizer: &Tokenizer, prompt: &[u32], tools: &[Tool]) -> Self {
        let parser = Parser::new(convention, tokenizer, prompt, tools);
        Self { sorter: parser.map_or(Sorter::Plain, Sorter::Free), ..Self::default() }
    }

    /// Ends the answer before the first of these strings that it completes. Thinking and calls are not searched.
    pub fn stopping_at(self, stops: &[String]) -> Self {
        Self { stops: stops.into(), ..self }
    }

    /// For a reply whose tokens are all [expected](Self::expected): any thinking, then an answer that is passed on
    /// exactly as it is, and no calls.
    pub fn for_grammar(self, tokenizer: &Tokenizer) -> Result<Self> {
        let Sorter::Free(parser) = &self.sorter else { return Ok(self) };
        Ok(Self { sorter: Sorter::Gated(Gate::new(parser.convention, parser.opening, tokenizer)?), ..self })
    }

    /// What may come next in a reply that is read [for a grammar](Self::for_grammar).
    pub fn expected(&self) -> Expected {
        match &self.sorter {
            Sorter::Gated(gate) => gate.expected(),
            _ => Expected::Answer { or: Vec::new() },
        }
    }

    /// Whether a stop string has been met. Nothing comes after it.
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// Takes the next token, and gives what it completes.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Vec<Event> {
        if tokenizer.end_tokens().contains(&token) {
            return Vec::new();
        }
        let mut events = Vec::new();
        match (&mut self.sorter, tokenizer.control_name(token)) {
            (Sorter::Plain, _) => events.push(Event::Text(self.decoder.push(tokenizer.token_bytes(token)))),
            (Sorter::Free(parser), None) => parser.text(&self.decoder.push(tokenizer.token_bytes(token)), &mut events),
            (Sorter::Free(parser), Some(name)) => {
                parser.text(&self.decoder.finish(), &mut events);
                parser.control(name, !tokenizer.token_bytes(token).is_empty(), &mut events);
            }
            (Sorter::Gated(gate), _) => match gate.push(token) {
                true => events.push(gate.sort(&self.decoder.push(tokenizer.token_bytes(token)))),
                false => drop(self.decoder.finish()),
            },
        }
        self.cut_at_stops(events)
    }

    /// Ends the reply, and gives what was held back.
    pub fn finish(&mut self) -> Vec<Event> {
        let (rest, mut events) = (self.decoder.finish(), Vec::new());
        match &mut self.sorter {
            Sorter::Plain => events.push(Event::Text(rest)),
            Sorter::Free(parser) => parser.finish(&rest, &mut events),
            Sorter::Gated(gate) => events.push(gate.sort(&rest)),
        }
        let mut events = self.cut_at_stops(events);
        events.extend(self.release(self.held.len()));
        events
    }

    fn cut_at_stops(&mut self, events: Vec<Event>) -> Vec<Event> {
        let mut passed = Vec::new();
        for event in events {
            match event {
                _ if self.has_stopped => break,
                Event::Text(text) | Event::Thinking(text) if text.is_empty() => {}
                Event::Text(text) => {
                    self.held.push_str(&text);
                    match scan::first(&self.held, &self.stops) {
                        Scan::Clear(len) => passed.extend(self.release(len)),
                        Scan::Found { at, .. } => {
                            self.held.truncate(at);
                            self.has_stopped = true;
                            passed.extend(self.release(at));
                        }
                    }
                }
                other => passed.extend(self.release(self.held.len()).into_iter().chain([other])),
            }
        }
        passed
    }

    fn release(&mut self, len: usize) -> Option<Event> {
        let rest = self.held.split_off(len);
        Some(mem::replace(&mut self.held, rest)).filter(|text| !text.is_empty()).map(Event::Text)
    }
}
