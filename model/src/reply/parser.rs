//! Sorts a reply that the model writes freely, by the markers in it.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    mem,
};

use serde_json::{Value, json};

use super::{
    Event,
    calls::{self, Call},
    convention::{Convention, Opening, harmony},
    prose::Prose,
    scan::{self, Scan},
};
use crate::{Tokenizer, Tool, ToolCall};

#[derive(Clone, Debug)]
pub(super) struct Parser {
    pub convention: Convention,
    pub opening: Opening,
    state: State,
    /// The markers that are control tokens of the vocabulary. Text that spells one is only text.
    controls: Vec<&'static str>,
    /// Text that may be the start of a marker.
    held: String,
    /// The header or the call so far.
    body: String,
    thinking: Prose,
    answer: Prose,
    functions: Vec<Value>,
    next_id: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum State {
    /// Nothing but white space has come.
    Start,
    /// After the tag that opens thinking, where its label may stand.
    Label,
    Thinking,
    Answer,
    /// In a call that this marker opened.
    Call(&'static str),
    /// In the header of a harmony message.
    Header,
    /// In a harmony message to this tool.
    Arguments(String),
}

const BARE_CALL: &str = "{";

impl Parser {
    /// `None` if there is nothing to look for.
    pub fn new(mut convention: Convention, tokenizer: &Tokenizer, prompt: &[u32], tools: &[Tool]) -> Option<Self> {
        let opening = convention.opening(tokenizer, prompt);
        let (state, mut controls) = match &mut convention {
            Convention::Harmony => (State::Header, vec![harmony::MESSAGE, harmony::END]),
            Convention::Tags { thinking, calls } => {
                *calls = calls.filter(|_| !tools.is_empty());
                let thinking = thinking.iter().flat_map(|tags| [tags.open, tags.close]);
                let calls = calls.iter().flat_map(|tags| [tags.open].into_iter().chain(tags.close));
                let state = if opening == Opening::ThinkingBegun { State::Thinking } else { State::Start };
                (state, Some(Vec::from_iter(thinking.chain(calls))).filter(|markers| !markers.is_empty())?)
            }
        };
        controls.retain(|marker| tokenizer.has_control(marker));
        let function = |tool: Value| tool.get("function").cloned().unwrap_or(tool);
        Some(Self {
            convention,
            opening,
            state,
            controls,
            held: String::new(),
            body: String::new(),
            thinking: Prose::new(true),
            answer: Prose::new(opening != Opening::Nothing),
            functions: tools.iter().map(|tool| function(json!(tool))).collect(),
            next_id: BuildHasherDefault::<DefaultHasher>::default().hash_one(prompt),
        })
    }

    pub fn text(&mut self, text: &str, events: &mut Vec<Event>) {
        self.held.push_str(text);
        loop {
            let mut markers = self.markers();
            markers.retain(|marker| !self.controls.contains(marker));
            let (len, marker) = match scan::first(&self.held, &markers) {
                Scan::Found { at, index } => (at, Some(markers[index])),
                Scan::Clear(len) => (len, None),
            };
            if self.leaves_start(len) {
                continue;
            }
            self.release(len, events);
            let Some(marker) = marker else { return };
            self.held.drain(..marker.len());
            self.meet(marker, events);
        }
    }

    /// A control token that means nothing where it stands is text, if it is ever shown.
    pub fn control(&mut self, name: &str, is_shown: bool, events: &mut Vec<Event>) {
        self.leaves_start(self.held.len());
        self.release(self.held.len(), events);
        match self.markers().into_iter().find(|&marker| marker == name) {
            Some(marker) => self.meet(marker, events),
            None if is_shown => self.text(name, events),
            None => {}
        }
    }

    pub fn finish(&mut self, rest: &str, events: &mut Vec<Event>) {
        self.text(rest, events);
        self.release(self.held.len(), events);
        match self.state {
            State::Call(_) | State::Arguments(_) => self.end_call("", events),
            // The model wrote no header at all.
            State::Header if ![harmony::START, harmony::CHANNEL].iter().any(|tag| self.body.contains(tag)) => {
                events.push(Event::Text(self.answer.write(&mem::take(&mut self.body))));
            }
            _ => {}
        }
        events.push(Event::Text(self.answer.finish()));
    }

    /// Some markers count only at a start. Moves on if so many of the held bytes show that none stands there.
    fn leaves_start(&mut self, len: usize) -> bool {
        self.state = match self.state {
            State::Start if !self.held[..len].trim().is_empty() => State::Answer,
            State::Label if len > 0 => State::Thinking,
            _ => return false,
        };
        true
    }

    /// What can end the present state.
    fn markers(&self) -> Vec<&'static str> {
        let Convention::Tags { thinking, calls } = self.convention else {
            return vec![if self.state == State::Header { harmony::MESSAGE } else { harmony::END }];
        };
        let (think, call) = (thinking.map(|tags| tags.open), calls.map(|tags| tags.open));
        let markers = match self.state {
            State::Start => [think, call, calls.and_then(|tags| tags.may_be_bare.then_some(BARE_CALL))],
            // An answer may well speak of `<think>`.
            State::Answer => [think.filter(|open| self.controls.contains(open)), call, None],
            State::Label => [thinking.map(|tags| tags.close), thinking.map(|tags| tags.label), None],
            State::Thinking => [thinking.map(|tags| tags.close), None, None],
            _ => [calls.and_then(|tags| tags.close), None, None],
        };
        markers.into_iter().flatten().filter(|marker| !marker.is_empty()).collect()
    }

    fn release(&mut self, len: usize, events: &mut Vec<Event>) {
        let text = self.held.drain(..len);
        match self.state {
            State::Start | State::Answer => events.push(Event::Text(self.answer.write(text.as_str()))),
            State::Label | State::Thinking => events.push(Event::Thinking(self.thinking.write(text.as_str()))),
            State::Call(_) | State::Header | State::Arguments(_) => self.body.push_str(text.as_str()),
        }
    }

    fn meet(&mut self, marker: &'static str, events: &mut Vec<Event>) {
        let thinking = match self.convention {
            Convention::Tags { thinking, .. } => thinking,
            Convention::Harmony => return self.meet_in_harmony(events),
        };
        match self.state {
            State::Start | State::Answer if thinking.is_some_and(|tags| tags.open == marker) => {
                self.answer.part();
                self.state = State::Label;
            }
            State::Start | State::Answer => self.state = State::Call(marker),
            State::Label if thinking.is_some_and(|tags| tags.label == marker) => self.state = State::Thinking,
            State::Label | State::Thinking => {
                self.thinking.part();
                self.state = State::Answer;
            }
            _ if calls::is_unfinished_json(&[&self.body, marker].concat()) => self.body.push_str(marker),
            _ => self.end_call(marker, events),
        }
    }

    fn meet_in_harmony(&mut self, events: &mut Vec<Event>) {
        if self.state == State::Header {
            let header = mem::take(&mut self.body);
            let word_after = |mark| header.split_once(mark)?.1.trim_start().split([' ', '<']).next();
            self.state = match (word_after("to="), word_after(harmony::CHANNEL)) {
                (Some(tool), _) => State::Arguments(tool.strip_prefix("functions.").unwrap_or(tool).into()),
                (None, Some("analysis")) => State::Thinking,
                (None, _) => State::Answer,
            };
            return;
        }
        self.end_call("", events);
        self.thinking.part();
        self.answer.part();
        self.state = State::Header;
    }

    /// Gives the call that is open, if any. What cannot be read as one is text, tags and all.
    fn end_call(&mut self, close: &str, events: &mut Vec<Event>) {
        let body = mem::take(&mut self.body);
        let (open, calls) = match (mem::replace(&mut self.state, State::Answer), self.convention) {
            (State::Arguments(tool), _) => ("", calls::arguments(&body).map(|arguments| vec![(tool, arguments)])),
            (State::Call(BARE_CALL), _) => (BARE_CALL, self.bare_calls(&[BARE_CALL, &body].concat())),
            (State::Call(open), Convention::Tags { calls: Some(tags), .. }) => {
                (open, (tags.parse)(&body, &self.functions))
            }
            _ => return,
        };
        let Some(calls) = calls.filter(|calls| !calls.is_empty()) else {
            return events.push(Event::Text(self.answer.write(&[open, &body, close].concat())));
        };
        self.answer.part();
        for (name, arguments) in calls {
            // Nine letters and digits, which every template takes.
            let id = format!("{:09x}", self.next_id % (1 << 36));
            self.next_id = self.next_id.wrapping_add(1);
            events.push(Event::ToolCall(ToolCall::new(id, name, arguments.into())));
        }
    }

    /// With no tag to go by, JSON is a call only if it names a tool on offer.
    fn bare_calls(&self, text: &str) -> Option<Vec<Call>> {
        let is_offered = |(name, _): &Call| self.functions.iter().any(|function| function["name"] == name.as_str());
        calls::json(text, &self.functions).filter(|calls| calls.iter().all(is_offered))
    }
}
