//! The scheduler against a simulated device, whose choices depend on all that a sequence's pages hold.

use std::sync::mpsc::{self, Receiver};

use castiron_graph::{Choice, Input, Readback, Sampling};

use super::*;

/// Any change to the tokens or their order changes what comes next.
fn next_token(tokens: &[u32]) -> u32 {
    tokens.iter().fold(7, |hash, token| (hash * 31 + token + 1) % 100_003)
}

fn prompt(seed: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| seed * 1000 + index).collect()
}

/// What a prompt generates alone.
fn continuation(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(next_token(&tokens)));
    tokens.split_off(prompt.len())
}

type Events = Receiver<Result<Event>>;

/// The tokens or logits of a job that has ended well.
fn results(events: &Events) -> Vec<u32> {
    let mut events: Vec<_> = events.try_iter().map(Result::unwrap).collect();
    assert!(matches!(events.pop(), Some(Event::Done { .. })), "the job has not ended");
    let tokens = events.into_iter().flat_map(|event| match event {
        Event::Token(choice, _) => vec![choice.token],
        Event::Logits(values) => values.into_iter().map(|value| value as u32).collect(),
        Event::Done { .. } => panic!("the job ended twice"),
    });
    tokens.collect()
}

struct Rig {
    scheduler: Scheduler,
    cache: Vec<u32>,
    last_choices: Vec<Choice>,
    outputs: VecDeque<StepOutput>,
    steps: Vec<Step>,
    ids: std::ops::RangeFrom<u64>,
}

impl Rig {
    fn new(sequences: usize, pages: usize) -> Self {
        let limits = Limits { outputs: sequences, sequences, context: 512, pages, ..Limits::for_rows(32) };
        let (scheduler, cache) = (Scheduler::new(limits), vec![0; pages * PAGE_POSITIONS]);
        Self { scheduler, cache, last_choices: Vec::new(), outputs: VecDeque::new(), steps: Vec::new(), ids: 0.. }
    }

    fn open(&mut self, capacity: usize) -> u64 {
        let sequence = self.ids.next().unwrap();
        self.scheduler.handle(Command::Open { sequence, capacity });
        sequence
    }

    fn start(&mut self, sequence: u64, position: usize, tokens: &[u32], goal: Goal) -> Events {
        let (sender, events) = mpsc::channel();
        let job = Job::new(self.ids.next().unwrap(), position, tokens.to_vec(), goal, sender);
        self.scheduler.handle(Command::Run { sequence, job });
        events
    }

    /// A request on a sequence of its own. Their ids are the next two.
    fn generate(&mut self, prompt: &[u32], count: usize, stop: &[u32]) -> Events {
        let sequence = self.open(prompt.len() + count);
        let goal = Goal::Generate { count, sampling: Sampling::default(), stop: stop.into() };
        let events = self.start(sequence, 0, prompt, goal);
        self.scheduler.handle(Command::Close { sequence });
        events
    }

    /// Submits a step or else finishes one, as the worker does. False if there is nothing to do.
    fn turn(&mut self) -> bool {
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

    fn turns(&mut self, count: usize) {
        (0..count).for_each(|_| assert!(self.turn()));
    }

    fn run(&mut self) {
        while self.turn() {}
    }

    fn execute(&mut self, step: &Step) -> StepOutput {
        let (mut results, mut rows) = (Vec::new(), 0);
        for span in &step.spans {
            let tokens = match span.input {
                Input::Tokens(ref tokens) => tokens.clone(),
                Input::Chosen(index) => vec![self.last_choices[index].token],
                Input::Values(_) => panic!("a model takes tokens"),
            };
            let slot = |at: usize| span.pages[at / PAGE_POSITIONS] as usize * PAGE_POSITIONS + at % PAGE_POSITIONS;
            (span.position..).zip(&tokens).for_each(|(position, &token)| self.cache[slot(position)] = token);
            let held: Vec<_> = (0..span.position + tokens.len()).map(|position| self.cache[slot(position)]).collect();
            results.extend((0..span.outputs).rev().map(|back| next_token(&held[..held.len() - back])));
            rows += tokens.len();
        }
        let limits = &self.scheduler.limits;
        assert!(rows <= limits.rows && results.len() <= limits.outputs && step.spans.len() <= limits.sequences);
        let mut output = StepOutput::default();
        match step.readback {
            Readback::Values => output.values.extend(results.iter().map(|&token| token as f32)),
            Readback::Choices => output.choices.extend(results.iter().map(|&token| Choice { token, logprob: -1.0 })),
        }
        output
    }

    /// The position, rows and outputs of each step's first span.
    fn cuts(&self) -> Vec<(usize, usize, usize)> {
        self.steps.iter().map(|step| &step.spans[0]).map(|s| (s.position, s.input.rows(1), s.outputs)).collect()
    }

    fn widest_step(&self) -> usize {
        self.steps.iter().map(|step| step.spans.len()).max().unwrap()
    }

    fn assert_all_is_free(&mut self) {
        assert!(self.scheduler.sequences.is_empty() && self.scheduler.admitted.is_empty());
        assert!(self.scheduler.pool.take(self.scheduler.limits.pages, Vec::new()).is_some());
    }
}

#[test]
fn a_prompt_is_cut_at_fixed_positions_and_decoding_never_waits_for_a_token() {
    let mut rig = Rig::new(1, 2);
    let events = rig.generate(&prompt(1, 70), 4, &[]);
    rig.run();
    assert_eq!(results(&events), continuation(&prompt(1, 70), 4));
    assert_eq!(rig.cuts(), [(0, 32, 0), (32, 32, 0), (64, 6, 1), (70, 1, 1), (71, 1, 1), (72, 1, 1)]);
    assert!(rig.steps[3..].iter().all(|step| matches!(step.spans[0].input, Input::Chosen(0))));
    rig.assert_all_is_free();
}

#[test]
fn staggered_requests_equal_their_solo_runs_however_tight_the_pool() {
    for (sequences, pages) in [(1, 4), (3, 4), (8, 5), (8, 32), (32, 128)] {
        let mut rig = Rig::new(sequences, pages);
        let requests = (0..40).map(|index| {
            let (prompt, count) = (prompt(index as u32, 1 + index * 37 % 130), 1 + index * 53 % 120);
            let events = rig.generate(&prompt, count, &[]);
            (0..index % 7).for_each(|_| _ = rig.turn());
            (events, continuation(&prompt, count))
        });
        let requests: Vec<_> = requests.collect();
        rig.run();
        requests.iter().for_each(|(events, expected)| assert_eq!(&results(events), expected));
        assert!(rig.steps.iter().all(|step| step.spans.len() == 1 || step.spans.iter().all(|s| s.input.rows(1) == 1)));
        rig.assert_all_is_free();
    }
}

#[test]
fn decoding_sequences_share_steps_and_take_turns_with_a_long_prompt() {
    let mut rig = Rig::new(4, 16);
    let _decoders: Vec<_> = (0..3).map(|seed| rig.generate(&prompt(seed, 1), 20, &[])).collect();
    let _reader = rig.generate(&prompt(9, 96), 20, &[]);
    rig.run();
    let spans: Vec<_> = rig.steps.iter().map(|step| step.spans.len()).collect();
    assert_eq!(spans[..7], [1, 3, 1, 3, 1, 4, 4]);
}

#[test]
fn open_ended_requests_run_together_in_a_pool_too_small_for_all_their_ends() {
    let mut rig = Rig::new(4, 12);
    let requests: Vec<_> = (0..4).map(|seed| rig.generate(&prompt(seed, 2), 510, &[])).collect();
    rig.run();
    assert_eq!(rig.widest_step(), 4);
    (0..).zip(&requests).for_each(|(seed, events)| assert_eq!(results(events), continuation(&prompt(seed, 2), 510)));
}

#[test]
fn a_stop_token_ends_a_request_though_another_step_is_in_flight() {
    let (mut rig, expected) = (Rig::new(1, 1), continuation(&prompt(1, 5), 3));
    let stopped = rig.generate(&prompt(1, 5), 50, &expected[2..]);
    let next = rig.generate(&prompt(2, 9), 6, &[]);
    rig.run();
    assert_eq!(results(&stopped), expected);
    assert_eq!(results(&next), continuation(&prompt(2, 9), 6));
}

#[test]
fn cancelling_a_prompt_submits_no_more_of_it() {
    let mut rig = Rig::new(1, 8);
    let cancelled = rig.generate(&prompt(1, 500), 5, &[]);
    let next = rig.generate(&prompt(2, 3), 2, &[]);
    rig.turns(2);
    rig.scheduler.handle(Command::Cancel { sequence: 0, job: 1 });
    rig.run();
    assert_eq!(rig.cuts(), [(0, 32, 0), (32, 32, 0), (0, 3, 1), (3, 1, 1)]);
    assert_eq!(cancelled.try_iter().count(), 0);
    assert_eq!(results(&next), continuation(&prompt(2, 3), 2));
    rig.assert_all_is_free();
}

#[test]
fn a_sequence_keeps_its_prefix_and_gives_logits_within_the_limit_on_outputs() {
    let (mut rig, tokens) = (Rig::new(4, 2), prompt(1, 40));
    let sequence = rig.open(100);
    let fed = rig.start(sequence, 0, &tokens[..20], Goal::Logits { rows: 0 });
    let scored = rig.start(sequence, 20, &tokens[20..], Goal::Logits { rows: 14 });
    let goal = Goal::Generate { count: 2, sampling: Sampling::default(), stop: Vec::new() };
    let branch = rig.start(sequence, 20, &[5], goal);
    rig.run();
    assert!(results(&fed).is_empty());
    assert_eq!(results(&scored), (27..=40).map(|len| next_token(&tokens[..len])).collect::<Vec<_>>());
    assert_eq!(rig.cuts()[1..5], [(20, 10, 4), (30, 2, 2), (32, 4, 4), (36, 4, 4)]);
    assert_eq!(results(&branch), continuation(&[&tokens[..20], &[5]].concat(), 2));
}

#[test]
fn a_failed_or_refused_step_ends_only_its_own_requests() {
    let mut rig = Rig::new(3, 3);
    let [failed, refused, sound] = [1, 2, 3].map(|seed| rig.generate(&prompt(seed, 4), 1, &[]));
    rig.turns(1);
    rig.scheduler.next_step().unwrap();
    rig.scheduler.refuse(&Error::Device("refused".into()));
    rig.outputs.clear();
    rig.scheduler.finish(Err(Error::Device("failed".into())));
    rig.run();
    assert_eq!(failed.recv().unwrap().unwrap_err().to_string(), "failed");
    assert_eq!(refused.recv().unwrap().unwrap_err().to_string(), "refused");
    assert_eq!(results(&sound), continuation(&prompt(3, 4), 1));
    rig.assert_all_is_free();
}
