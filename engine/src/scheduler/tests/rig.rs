//! A simulated device, whose choices depend on a sequence's tokens, and which checks every kind of memory against them.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    task::{Poll, Waker},
};

use castiron_graph::{Choice, Footprint, Input, PAGE_POSITIONS, Readback, Span};

use crate::{events, scheduler::*, sizing};

pub const PLAIN: Layers = Layers { paged: true, window: None, recurrent: false, long_after: None };
pub const SLIDING: Layers = Layers { paged: false, window: Some(70), ..PLAIN };
pub const RECURRENT: Layers = Layers { recurrent: true, ..PLAIN };
pub const EVERYTHING: Layers = Layers { paged: true, window: Some(65), recurrent: true, long_after: Some(100) };
pub const MODELS: [Layers; 5] = [PLAIN, SLIDING, Layers { paged: true, ..SLIDING }, RECURRENT, EVERYTHING];

/// Tokens from here up count round and round, but for a slip now and then, so that guesses are mostly right.
pub const REPETITIVE: u32 = 1_000_000;

/// Any change to the tokens or their order changes what comes next.
pub fn next_token(tokens: &[u32]) -> u32 {
    let hash = tokens.iter().fold(7, |hash, token| (hash * 31 + token + 1) % 100_003);
    match tokens[tokens.len() - 1] {
        last @ REPETITIVE.. => REPETITIVE + (last + 1 + u32::from(hash % 19 == 0)) % 8,
        _ => hash,
    }
}

pub fn prompt(seed: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| seed * 1000 + index).collect()
}

/// What a prompt generates alone.
pub fn continuation(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(next_token(&tokens)));
    tokens.split_off(prompt.len())
}

pub type Events = events::Receiver;

pub fn received(events: &Events) -> impl Iterator<Item = crate::Result<Event>> {
    let next = || if let Poll::Ready(event) = events.poll(Some(Waker::noop())) { Some(event) } else { None };
    std::iter::from_fn(next).take_while(|event| !matches!(event, Err(crate::Error::Stopped)))
}

/// How many tokens a job reused, and its tokens or logits. It must have ended well.
pub fn outcome(events: &Events) -> (usize, Vec<u32>) {
    let mut events: VecDeque<_> = received(events).map(Result::unwrap).collect();
    assert!(matches!(events.pop_back(), Some(Event::Done(_))), "the job has not ended");
    let Some(Event::Started { reused }) = events.pop_front() else { panic!("the job has not started") };
    assert!(events.iter().all(|event| matches!(event, Event::Token(_) | Event::Logits(_))), "{events:?}");
    (reused, events.into_iter().flat_map(tokens_in).collect())
}

/// The device's logits are the token that it would choose.
pub fn tokens_in(event: Event) -> Vec<u32> {
    match event {
        Event::Token(token) => vec![token.choice.token],
        Event::Logits(values) => values.into_iter().map(|value| value as u32).collect(),
        Event::Started { .. } | Event::Done(_) => Vec::new(),
    }
}

pub fn results(events: &Events) -> Vec<u32> {
    outcome(events).1
}

pub fn generation(count: usize, stop: &[u32]) -> Goal {
    Goal::Generate(Generation { count, stop: stop.into(), speculates: true, ..Generation::default() })
}

/// What a row leaves in memory: the tokens through its own, and whether it was long.
type Trace = (Vec<u32>, bool);

pub struct Rig {
    pub scheduler: Scheduler,
    /// By whether the pool is the windows', and the slot.
    cached: HashMap<(bool, usize), Trace>,
    states: HashMap<u32, Trace>,
    last_choices: Vec<Choice>,
    pub outputs: VecDeque<StepOutput>,
    pub steps: Vec<Step>,
    ids: std::ops::RangeFrom<u64>,
}

impl Rig {
    pub fn new(sequences: usize, pages: usize) -> Self {
        Self::of(PLAIN, sequences, pages, 0)
    }

    /// With as few window pages and states as sizing gives to so many sequences and spare seats.
    pub fn of(layers: Layers, sequences: usize, pages: usize, spare: usize) -> Self {
        let footprint = Footprint::default();
        let room = sizing::Room { trained_context: 512, layers, footprint, spare_bytes: 0, default_batch: 32 };
        let seated = room.seated(sequences + spare, 512, 32);
        let pages = if layers.paged { pages } else { 0 };
        let scheduler = Scheduler::new(Limits { outputs: sequences.max(16), sequences, pages, ..seated }, layers);
        let (cached, states, last_choices, outputs, steps) = Default::default();
        Self { scheduler, cached, states, last_choices, outputs, steps, ids: 0.. }
    }

    pub fn start(&mut self, tokens: &[u32], reuse: Reuse, goal: Goal) -> Events {
        let (id, (sender, events)) = (self.ids.next().unwrap(), events::channel());
        self.scheduler.handle(Command::Run(Order { id, tokens: tokens.to_vec(), reuse, goal, events: sender }));
        events
    }

    pub fn generate(&mut self, prompt: &[u32], count: usize, stop: &[u32]) -> Events {
        self.start(prompt, Reuse::Nothing, generation(count, stop))
    }

    /// Submits a step or else finishes one, as the worker does. False if there is nothing to do.
    pub fn turn(&mut self) -> bool {
        if let Some(step) = self.scheduler.next_step() {
            let output = self.execute(&step);
            self.last_choices.clone_from(&output.choices);
            self.outputs.push_back(output);
            assert!(self.outputs.len() <= 2);
            self.steps.push(step);
            return true;
        }
        self.outputs.pop_front().map(|output| self.scheduler.finish(Ok(output))).is_some()
    }

    pub fn turns(&mut self, count: usize) {
        (0..count).for_each(|_| assert!(self.turn()));
    }

    pub fn run(&mut self) {
        while self.turn() {}
    }

    fn execute(&mut self, step: &Step) -> StepOutput {
        let (limits, layers) = (self.scheduler.limits.clone(), self.scheduler.layers);
        let written: HashSet<_> = step.spans.iter().map(|span| span.state.write).collect();
        assert!(!layers.recurrent || written.len() == step.spans.len());
        // All spans write before any reads, which shows up memory that two of them use.
        let traces: Vec<_> = step.spans.iter().map(|span| self.write(span)).collect();
        let mut results = Vec::new();
        for (span, (tokens, _)) in step.spans.iter().zip(&traces) {
            assert!(tokens.len() <= layers.long_after.unwrap_or(usize::MAX) || span.long);
            assert!(!layers.recurrent || span.state.read == span.state.write || !written.contains(&span.state.read));
            for (windowed, first) in self.pools(span) {
                for position in first..tokens.len() {
                    let (held, long) = &self.cached[&slot(span, windowed, position)];
                    assert_eq!((&held[..], *long), (&tokens[..=position], span.long));
                }
            }
            results.extend((0..span.outputs).rev().map(|back| next_token(&tokens[..tokens.len() - back])));
        }
        let rows: usize = step.spans.iter().map(|span| span.input.rows(1)).sum();
        assert!(rows <= limits.rows && results.len() <= limits.outputs && step.spans.len() <= limits.sequences);
        assert!(rows <= EXACT_ROWS || step.spans.iter().all(|span| !span.stepwise));
        assert!(
            step.spans.len() == 1
                || limits.sequences > EXACT_ROWS
                || step.spans.iter().all(|span| span.stepwise || span.input.rows(1) == 1)
        );
        let mut output = StepOutput::default();
        match step.readback {
            Readback::Values => output.values.extend(results.iter().map(|&token| token as f32)),
            Readback::Choices => output.choices.extend(results.iter().map(|&token| Choice { token, logprob: -1.0 })),
        }
        output.likeliest.resize(output.choices.len(), Vec::new());
        output
    }

    /// Each pool of pages, with the first position that the span reads there.
    fn pools(&self, span: &Span) -> Vec<(bool, usize)> {
        let layers = self.scheduler.layers;
        let window = layers.window.map(|window| (true, (span.position + 1).saturating_sub(window)));
        layers.paged.then_some((false, 0)).into_iter().chain(window).collect()
    }

    fn write(&mut self, span: &Span) -> Trace {
        let pools = self.pools(span);
        let before = span.position.checked_sub(1).map(|last| self.cached[&slot(span, pools[0].0, last)].clone());
        if let Some(before) = before.as_ref().filter(|_| self.scheduler.layers.recurrent) {
            assert_eq!(&self.states[&span.state.read], before);
        }
        let mut trace = before.unwrap_or((Vec::new(), span.long));
        let chosen = if let Input::Chosen(index) = span.input { Some(self.last_choices[index].token) } else { None };
        for &token in span.input.tokens().iter().chain(&chosen) {
            trace.0.push(token);
            for &(windowed, _) in &pools {
                self.cached.insert(slot(span, windowed, trace.0.len() - 1), trace.clone());
            }
        }
        self.states.insert(span.state.write, trace.clone());
        trace
    }

    /// The position, rows and outputs of each step's first span.
    pub fn cuts(&self) -> Vec<(usize, usize, usize)> {
        self.steps.iter().map(|step| &step.spans[0]).map(|s| (s.position, s.input.rows(1), s.outputs)).collect()
    }

    pub fn widest_step(&self) -> usize {
        self.steps.iter().map(|step| step.spans.len()).max().unwrap()
    }

    /// The rows that have been computed since this was last asked.
    pub fn rows_computed(&mut self) -> usize {
        self.steps.drain(..).flat_map(|step| step.spans).map(|span| span.input.rows(1)).sum()
    }

    /// Each page and slot is either free or held by some history.
    pub fn assert_books_balance(&self) {
        let Scheduler { limits, cache, running, .. } = &self.scheduler;
        let histories = || running.iter().map(|job| &job.history).chain(cache.histories());
        let held = |leases: &mut dyn Iterator<Item = &Lease>| leases.map(Lease::index).collect::<HashSet<_>>().len();
        let [pages, window_pages, states] = cache.free();
        assert_eq!(pages + held(&mut histories().flat_map(|history| &history.pages.held)), limits.pages);
        assert_eq!(window_pages + held(&mut histories().flat_map(|all| &all.window_pages.held)), limits.window_pages);
        // A job that guesses may hold one more, to go back to.
        let unseen = limits.states - states - held(&mut histories().flat_map(|history| &history.state));
        assert!(unseen <= running.iter().filter(|job| job.needs_results()).count());
    }

    pub fn assert_all_is_free(&mut self) {
        let Scheduler { limits, cache, waiting, running, .. } = &mut self.scheduler;
        assert!(waiting.is_empty() && running.is_empty());
        cache.clear();
        assert_eq!(cache.free(), [limits.pages, limits.window_pages, limits.states]);
    }
}

fn slot(span: &Span, windowed: bool, position: usize) -> (bool, usize) {
    let pages = if windowed { &span.window_pages } else { &span.pages };
    (windowed, pages[position / PAGE_POSITIONS] as usize * PAGE_POSITIONS + position % PAGE_POSITIONS)
}
