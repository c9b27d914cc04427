//! Any order of requests, cancellations and faults keeps the pools' books straight.

use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

use super::*;

const MOST_PROMPT: usize = 190;
const MOST_COUNT: usize = 194;

#[derive(Clone, Debug)]
enum Action {
    /// A prompt that goes on from an earlier text, or from a part of one.
    Start {
        text: Index,
        part: Option<Index>,
        more: usize,
        is_repetitive: bool,
        count: usize,
        reuses: bool,
    },
    /// The same from one of two sequences, which takes on what it is fed.
    Feed {
        owner: usize,
        part: Option<Index>,
        more: usize,
        count: Option<usize>,
    },
    Forget {
        owner: usize,
    },
    Cancel(Index),
    Turns(usize),
    Refuse,
    Fail,
}

fn action() -> impl Strategy<Value = Action> {
    let (part, count) =
        (|| proptest::option::weighted(0.3, any::<Index>()), || prop_oneof![3 => 1..40usize, 1 => 1..=MOST_COUNT]);
    prop_oneof![
        16 => (any::<Index>(), part(), 0..70usize, any::<bool>(), count(), proptest::bool::weighted(0.8)).prop_map(
            |(text, part, more, is_repetitive, count, reuses)| Action::Start { text, part, more, is_repetitive, count, reuses }
        ),
        6 => (0..2usize, part(), 1..70usize, proptest::option::of(count()))
            .prop_map(|(owner, part, more, count)| Action::Feed { owner, part, more, count }),
        1 => (0..2usize).prop_map(|owner| Action::Forget { owner }),
        4 => any::<Index>().prop_map(Action::Cancel),
        12 => (1..50usize).prop_map(Action::Turns),
        1 => prop_oneof![Just(Action::Refuse), Just(Action::Fail)],
    ]
}

struct Run {
    rig: Rig,
    /// Each prompt so far, without and with its reply.
    texts: Vec<Vec<u32>>,
    sequences: [Vec<u32>; 2],
    /// By id: what each gives alone, and whether it may end early.
    requests: Vec<(Events, Vec<u32>, bool)>,
}

impl Run {
    fn act(&mut self, action: Action) {
        let seed = self.requests.len() as u32;
        let grown = |text: &[u32], part: Option<Index>, more: usize| {
            let len = part.map_or(text.len(), |part| part.index(text.len() + 1)).min(MOST_PROMPT - 1 - more);
            ([&text[..len], &prompt(seed, more)].concat(), len)
        };
        match action {
            Action::Start { text, part, more, is_repetitive, count, reuses } => {
                let (turns, _) = grown(text.get::<Vec<u32>>(&self.texts), part, more);
                let tokens = [&turns[..], &[if is_repetitive { REPETITIVE } else { 5 }]].concat();
                let marks = Marks { shared: turns.len().min(64) / 64 * 64, turn: turns.len() };
                self.texts.extend([turns, [&tokens[..], &continuation(&tokens, count)].concat()]);
                self.start(&tokens, if reuses { Reuse::Any(marks) } else { Reuse::Nothing }, Some(count));
            }
            Action::Feed { owner, part, more, count } => {
                let (tokens, len) = grown(&self.sequences[owner], part, more);
                self.start(&tokens, Reuse::Own { owner: owner as u64, len }, count);
                self.sequences[owner] = if count.is_none() { tokens } else { tokens[..len].into() };
            }
            Action::Forget { owner } => self.rig.scheduler.handle(Command::Forget { owner: owner as u64 }),
            Action::Cancel(_) if self.requests.is_empty() => {}
            Action::Cancel(job) => {
                let job = job.index(self.requests.len());
                self.requests[job].2 = true;
                self.rig.scheduler.handle(Command::Cancel { job: job as u64 });
            }
            Action::Turns(count) => (0..count).for_each(|_| _ = self.turn()),
            Action::Refuse => {
                if self.rig.scheduler.next_step().is_some() {
                    self.strike(|rig, error| rig.scheduler.refuse(&error));
                }
            }
            Action::Fail => {
                if self.rig.outputs.pop_front().is_some() {
                    self.strike(|rig, error| rig.scheduler.finish(Err(error)));
                }
            }
        }
        self.rig.assert_books_balance();
    }

    fn start(&mut self, tokens: &[u32], reuse: Reuse, count: Option<usize>) {
        let goal = count.map_or(Goal::Logits { rows: 1 }, |count| generation(count, &[]));
        self.requests.push((self.rig.start(tokens, reuse, goal), continuation(tokens, count.unwrap_or(1)), false));
    }

    fn turn(&mut self) -> bool {
        let has_turned = self.rig.turn();
        self.rig.assert_books_balance();
        has_turned
    }

    /// A fault may end the jobs that run, and no others.
    fn strike(&mut self, fault: impl FnOnce(&mut Rig, Error)) {
        self.rig.scheduler.running.iter().for_each(|job| self.requests[job.id() as usize].2 = true);
        fault(&mut self.rig, Error::Device("a fault".into()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default() })]

    #[test]
    fn no_page_is_lost_or_lent_twice_and_every_request_ends_as_it_would_alone(
        layers in proptest::sample::select(&MODELS[..]),
        sequences in prop_oneof![1..5usize, Just(18)],
        more_pages in prop_oneof![0..4usize, 0..50usize],
        spare_seats in 0..4usize,
        actions in vec(action(), 1..60),
    ) {
        let pages = (MOST_PROMPT + MOST_COUNT).div_ceil(PAGE_POSITIONS) + more_pages;
        let rig = Rig::of(layers, sequences, pages, spare_seats);
        let mut run = Run { rig, texts: vec![prompt(999, 70)], sequences: Default::default(), requests: Vec::new() };
        actions.into_iter().for_each(|action| run.act(action));
        while run.turn() {}
        run.rig.assert_all_is_free();
        for (events, alone, may_end_early) in run.requests {
            let events = Vec::from_iter(received(&events));
            prop_assert!(matches!(events.last(), Some(Ok(Event::Done(_)) | Err(_))));
            let found = Vec::from_iter(events.into_iter().flatten().flat_map(tokens_in));
            prop_assert_eq!(&found[..], &alone[..if may_end_early { found.len() } else { alone.len() }]);
        }
    }
}
