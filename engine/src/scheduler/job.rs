//! One request, and how it is cut into spans.

use std::{ops::Range, sync::Arc, time::Instant};

use castiron_graph::{Choice, EXACT_ROWS, Input, Limits, Readback, Shaping, Span, StateSlots};

use super::{
    Generation, Goal, Order, Reuse,
    guess::Guesser,
    history::{History, Layers},
    pool::Lease,
};
use crate::{
    Finish, Result,
    events::{Event, Token},
};

pub(super) struct Job {
    /// Its tokens are the prompt, then the choices that have come back.
    order: Order,
    prompt_len: usize,
    /// How many tokens are read in chunks: the prompt, or all that were known when the job became long.
    reading: usize,
    /// Its length is the rows that steps have taken.
    pub history: History,
    /// Positions in the prompt at which the cache is to keep its history.
    marks: Vec<usize>,
    /// How many tokens the cache had when it first began. It takes no more if it begins again, lest its bits change.
    reused: Option<usize>,
    /// It began from others' work, and no step has yet shown that to be sound.
    pub is_borrowing: bool,
    /// Where the newest choice is among those of its step.
    choice_index: usize,
    pub mask: Mask,
    guesser: Guesser,
    /// What may follow the tokens that have come back.
    guesses: Vec<u32>,
    /// Its span in flight, if that has guesses.
    trial: Option<Trial>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mask {
    /// Or the job has none.
    Ready,
    /// The next step of decoding waits for it.
    Expected,
    /// Steps go on without this job.
    Late,
}

struct Trial {
    guesses: Vec<u32>,
    /// The span's position, and the recurrent state there.
    position: usize,
    state: Option<Lease>,
}

impl Job {
    pub fn new(order: Order) -> Self {
        let prompt_len = order.tokens.len();
        Self {
            order,
            prompt_len,
            reading: prompt_len,
            history: History::default(),
            marks: Vec::new(),
            reused: None,
            is_borrowing: false,
            choice_index: 0,
            mask: Mask::Ready,
            guesser: Guesser::default(),
            guesses: Vec::new(),
            trial: None,
        }
    }

    /// Goes on from a history. `fork` is where its tokens part from the most alike in the cache.
    pub fn begin(&mut self, history: History, fork: usize) {
        if self.reused.is_none() {
            self.marks = match self.order.reuse {
                Reuse::Any(marks) => vec![marks.shared, fork, marks.turn],
                Reuse::Own { len, .. } if self.generation().is_some() => vec![len],
                _ => Vec::new(),
            };
            self.reused = Some(history.len);
            self.send(Ok(Event::Started { reused: history.len }));
        }
        (self.is_borrowing, self.history) = (history.len > 0, history);
    }

    pub fn id(&self) -> u64 {
        self.order.id
    }

    pub fn tokens(&self) -> &[u32] {
        &self.order.tokens
    }

    pub fn reuse(&self) -> Reuse {
        self.order.reuse
    }

    pub fn owner(&self) -> Option<u64> {
        if let Reuse::Own { owner, .. } = self.order.reuse { Some(owner) } else { None }
    }

    /// The tokens that may come from the cache.
    pub fn reusable(&self) -> &[u32] {
        let len = match self.order.reuse {
            Reuse::Nothing => 0,
            Reuse::Own { len, .. } => len,
            Reuse::Any(_) => usize::MAX,
        };
        &self.tokens()[..len.min(self.reused.unwrap_or(self.first_output()))]
    }

    /// The marks that a span of these positions reaches.
    pub fn marks_in(&self, span: Range<usize>) -> impl Iterator<Item = usize> {
        self.marks.iter().copied().filter(move |&mark| span.start < mark && mark <= span.end)
    }

    /// How many of its tokens are worth keeping when it ends. A sequence does not take on what it generates from.
    pub fn worth_keeping(&self) -> usize {
        match (self.order.reuse, &self.order.goal) {
            (Reuse::Nothing, _) => 0,
            (Reuse::Own { len, .. }, Goal::Generate(_)) => len,
            _ => self.history.len.min(self.tokens().len()),
        }
    }

    /// The positions that it takes if nothing stops it.
    pub fn most_positions(&self) -> usize {
        self.prompt_len + self.generation().map_or(0, |generation| generation.count - 1)
    }

    pub fn is_all_submitted(&self) -> bool {
        self.history.len == self.most_positions()
    }

    /// Whether it has read its prompt, but perhaps for a last row.
    pub fn is_decoding(&self) -> bool {
        self.generation().is_some() && self.history.len + 1 >= self.reading
    }

    /// Whether its next row would be the first to make it long, so that all before it must be computed again.
    pub fn outgrows_rope(&self, layers: &Layers) -> bool {
        !self.history.long && !self.is_all_submitted() && layers.is_long(self.history.len + 1)
    }

    /// Whether the token of its next row is still on the device.
    pub fn awaits_token(&self) -> bool {
        self.history.len >= self.tokens().len()
    }

    /// Whether the host must see the step in flight before it can make this job's next span.
    pub fn needs_results(&self) -> bool {
        let is_masked = self.shaping().is_some_and(|shaping| shaping.mask.is_some());
        self.trial.is_some() || (is_masked && self.awaits_token() && !self.is_all_submitted())
    }

    pub fn has_guesses(&self) -> bool {
        !self.guesses.is_empty()
    }

    pub fn start_again_as_long(&mut self) {
        (self.history, self.reading) = (History { long: true, ..History::default() }, self.tokens().len());
        self.marks.clear();
    }

    /// When it begins again, its prompt is cut as before, and its choices are read as rows of decoding.
    pub fn give_up_memory(&mut self, layers: &Layers) {
        if !self.history.long && layers.is_long(self.tokens().len()) {
            self.start_again_as_long();
        }
        self.history = History::default();
    }

    pub fn set_mask(&mut self, mask: Vec<u32>) {
        self.mask = Mask::Ready;
        if let Some(shaping) = self.shaping_mut() {
            shaping.mask = Some(mask);
        }
    }

    pub fn readback(&self) -> Readback {
        if self.generation().is_some() { Readback::Choices } else { Readback::Values }
    }

    /// The position after the next chunk of its prompt. Cuts fall on multiples of the step's rows, whatever else is
    /// running, and on marks if there is a state to keep there.
    pub fn chunk_end(&self, limits: &Limits, layers: &Layers) -> usize {
        let start = self.history.len;
        let end = (start + 1).next_multiple_of(limits.rows).min(self.reading);
        let end = end.min(self.first_output().max(start) + limits.outputs);
        self.marks_in(start..end).filter(|_| layers.recurrent).fold(end, usize::min)
    }

    /// The position after its next rows of decoding, of which there may be `spare` more than one. Those are tokens that
    /// have to be read again, as after a wrong guess with a recurrent state, or else guesses.
    pub fn decoding_end(&self, spare: usize, may_guess: bool, layers: &Layers) -> usize {
        let (next, known) = (self.history.len + 1, self.tokens().len());
        let end = if may_guess && next == known { known + self.guesses.len() } else { known.max(next) };
        let short = layers.long_after.filter(|_| !self.history.long).unwrap_or(usize::MAX);
        end.min(next + spare).min(self.most_positions()).min(short)
    }

    /// Whether the rows before `end` include guesses.
    pub fn guesses_before(&self, end: usize) -> bool {
        end > self.tokens().len() && !self.awaits_token()
    }

    /// Holds on to the point to go back to if the guesses before `end` are wrong.
    pub fn begin_trial(&mut self, end: usize) {
        let guesses = self.guesses[..end - self.tokens().len()].to_vec();
        self.trial = Some(Trial { guesses, position: self.history.len, state: self.history.state.clone() });
    }

    pub fn abandon_trial(&mut self) {
        self.trial = None;
    }

    /// The first position that it may yet compute.
    pub fn settled(&self) -> usize {
        self.trial.as_ref().map_or(self.history.len, |trial| trial.position)
    }

    /// Takes the rows before position `end`, as a span that `outputs_before` come before in its step.
    pub fn take_span(&mut self, end: usize, state: StateSlots, outputs_before: usize) -> Span {
        let position = self.history.len;
        let input = match &self.trial {
            Some(trial) => Input::Tokens([&self.tokens()[position..], &trial.guesses].concat()),
            // A token that has not come back is in the one step still in flight.
            None if self.awaits_token() => Input::Chosen(self.choice_index),
            None => Input::Tokens(self.tokens()[position..end].into()),
        };
        let outputs = end.saturating_sub(self.first_output().max(position));
        let span = Span {
            input,
            position,
            pages: self.history.pages.table(),
            window_pages: self.history.window_pages.table(),
            state,
            long: self.history.long,
            stepwise: self.is_decoding() && end > position + 1,
            outputs,
            sampling: self.generation().map(|generation| generation.sampling).unwrap_or_default(),
            shaping: self.shaping().filter(|_| outputs > 0).cloned(),
        };
        (self.history.len, self.choice_index) = (end, outputs_before);
        span
    }

    /// Passes on a span's choices as far as its guesses were right. If that ends the job, gives the event that says so.
    pub fn accept(&mut self, results: Vec<(Choice, Vec<Choice>)>, time: Instant, layers: &Layers) -> Option<Event> {
        let (trial, before, mut ending) = (self.trial.take(), self.tokens().len(), None);
        let mut guesses = trial.iter().flat_map(|trial| &trial.guesses);
        for (choice, likeliest) in results {
            ending = self.push(choice);
            let (was_guessed, is_last) = (guesses.next() == Some(&choice.token), ending.is_some());
            self.send(Ok(Event::Token(Token { choice, likeliest, time, was_guessed, is_last })));
            if is_last || !was_guessed {
                break;
            }
        }
        if let Some(trial) = trial {
            self.guesser.learn(trial.guesses.len(), self.tokens().len() - before - 1);
            self.roll_back(trial, layers);
        }
        if self.generation().is_some_and(|generation| generation.speculates) {
            self.guesses = self.guesser.guess(&self.order.tokens, EXACT_ROWS - 1);
        }
        ending
    }

    pub fn send(&self, event: Result<Event>) {
        self.order.events.send(event);
    }

    fn push(&mut self, choice: Choice) -> Option<Event> {
        self.order.tokens.push(choice.token);
        if self.shaping().is_some_and(|shaping| shaping.penalizes()) {
            self.shaping_mut()?.count(choice.token);
        }
        let Generation { stop, stop_text, .. } = self.generation_mut()?;
        let mut is_stop = |token| stop.contains(&token) || stop_text.as_mut().is_some_and(|has_met| has_met(token));
        if choice.logprob.is_nan() || is_stop(choice.token) {
            return Some(Event::Done(Some(Finish::Stop)));
        }
        if self.shaping().is_some_and(|shaping| shaping.mask.is_some()) {
            self.mask = Mask::Expected;
        }
        (self.tokens().len() > self.most_positions()).then_some(Event::Done(None))
    }

    /// Takes back the rows of wrong guesses. A state can only go back to the start of their span.
    fn roll_back(&mut self, trial: Trial, layers: &Layers) {
        let right = self.tokens().len() - 1;
        if right < self.history.len && layers.recurrent {
            (self.history.len, self.history.state) = (trial.position, trial.state);
        }
        self.history.len = self.history.len.min(right);
    }

    fn generation(&self) -> Option<&Generation> {
        if let Goal::Generate(generation) = &self.order.goal { Some(generation) } else { None }
    }

    fn generation_mut(&mut self) -> Option<&mut Generation> {
        if let Goal::Generate(generation) = &mut self.order.goal { Some(generation) } else { None }
    }

    fn shaping(&self) -> Option<&Arc<Shaping>> {
        self.generation()?.shaping.as_ref()
    }

    fn shaping_mut(&mut self) -> Option<&mut Shaping> {
        self.generation_mut()?.shaping.as_mut().map(Arc::make_mut)
    }

    /// The first row whose result is wanted and has not come back.
    fn first_output(&self) -> usize {
        match self.order.goal {
            Goal::Logits { rows } => self.prompt_len - rows,
            Goal::Generate(_) => self.tokens().len() - 1,
        }
    }
}
