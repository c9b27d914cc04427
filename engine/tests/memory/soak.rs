//! Threads that start, cancel and drop requests of mixed sizes.
//!
//! `CASTIRON_SOAK_MODEL` names a model in place of the tiny ones, and `CASTIRON_SOAK_SECONDS` how long to go on for in
//! all. Without that each load runs a few rounds.

use std::{
    env,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use castiron::{Choice, DeviceChoice, Grammar, Tokens, graph::EXACT_ROWS};
use fastrand::Rng;

use super::*;

/// Between them: pages, windows, states, experts and long RoPE.
const TINY_MODELS: [&str; 3] = ["gemma3", "qwen3.5-moe", "phi3"];
const THREADS: usize = 24;
const CASES: usize = 36;
const REQUESTS_IN_A_ROUND: usize = 3;
const LEAST_ROUNDS: u64 = 3;
/// No request takes nearly this long, even on a simulated GPU.
const DEADLOCK: Duration = Duration::from_secs(900);

/// Tokens, each with the log-probability of the likeliest in its place.
type Reading = Vec<(Choice, f32)>;

/// A request, and what it gives alone.
struct Case {
    prompt: Vec<u32>,
    /// How much of the prompt a sequence holds beforehand.
    fed: usize,
    settings: Settings,
    alone: Reading,
}

/// How a request compared with its case.
#[derive(Debug, Default)]
struct Tally {
    requests: usize,
    same_bits: usize,
    guessed: usize,
    reused: usize,
    /// Tokens that need not have the same bits, and the sum of their estimates of the KL divergence.
    close: usize,
    divergence: f32,
}

impl Case {
    fn new(model: &Model, seed: usize) -> Self {
        let (mut random, context) = (Rng::with_seed(seed as u64), model.context());
        let len = random.usize(1..=[4, 70, context / 3, context * 3 / 4][seed % 4]);
        // Each starts as one of three texts, so that the prefix cache has something to find.
        let common = random.usize(len / 2..=len);
        let prompt = [prompt(seed % 3, common), prompt(3 + seed, len - common)].concat();
        let count = if seed.is_multiple_of(12) { context * 3 / 4 } else { random.usize(1..context / 4) };
        let plain = Settings { speculate: false, top_logprobs: 1, ..sampled(seed, count) };
        let settings = match random.usize(..6) {
            0 => Settings { temperature: Some(0.0), ..plain },
            1 => Settings { top_k: Some(20), top_p: Some(0.9), repetition_penalty: Some(1.2), ..plain },
            2 => Settings { grammar: Some(Grammar::Regex("[a-z ]{2,30}[0-9]".into())), ignore_end: false, ..plain },
            // A text that repeats itself, though not always, so that guesses are both right and wrong.
            3 | 4 => Settings { logit_bias: [(7, 60.0), (8, 56.0)].into(), frequency_penalty: Some(0.05), ..plain },
            _ => plain,
        };
        let mut case = Self { prompt, fed: if seed % 5 == 2 { len / 2 } else { 0 }, settings, alone: Vec::new() };
        case.alone = read(&mut case.start(model, &case.settings), usize::MAX);
        case
    }

    fn start(&self, model: &Model, settings: &Settings) -> Tokens {
        if self.fed == 0 {
            return model.generate(&self.prompt, settings).unwrap();
        }
        let mut sequence = model.sequence(model.context());
        sequence.feed(&self.prompt[..self.fed]).unwrap();
        sequence.generate(&self.prompt[self.fed..], settings).unwrap()
    }

    /// Runs it to its end, or cancels or drops it on the way.
    fn run(&self, model: &Model, random: &mut Rng) -> Tally {
        let settings =
            Settings { speculate: random.bool(), reuse_prefix: random.u8(..3) == 0, ..self.settings.clone() };
        let mut tokens = self.start(model, &settings);
        let mut found = read(&mut tokens, random.usize(..self.alone.len()) * random.usize(..2));
        let is_dropped = random.u8(..4) == 0;
        if !is_dropped {
            let is_cancelled = random.u8(..3) == 0;
            is_cancelled.then(|| tokens.canceller().cancel());
            found.extend(read(&mut tokens, usize::MAX));
            assert!(is_cancelled || tokens.finish() != Some(Finish::Cancelled));
        }
        let (guessed, reused) = (tokens.guessed_tokens(), tokens.reused_tokens());
        let tally = Tally { requests: 1, guessed, reused, ..Tally::default() };
        // A sequence that had to leave the cache is read again in other chunks.
        if model.limits().sequences <= EXACT_ROWS && !settings.reuse_prefix && reused == self.fed {
            let is_whole = !is_dropped && tokens.finish() != Some(Finish::Cancelled);
            let len = if is_whole { self.alone.len() } else { found.len() };
            assert_eq!(found, self.alone[..len], "{} tokens, {settings:?}", self.prompt.len());
            return Tally { same_bits: len, ..tally };
        }
        // Once two tokens differ, the texts have nothing more in common.
        let pairs = || found.iter().zip(&self.alone);
        let close = pairs().position(|(a, b)| a.0.token != b.0.token).map_or(pairs().len(), |last| last + 1);
        Tally { close, divergence: pairs().take(close).map(|(a, b)| (a.1 - b.1).powi(2) / 2.0).sum(), ..tally }
    }
}

impl Tally {
    fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.same_bits += other.same_bits;
        self.guessed += other.guessed;
        self.reused += other.reused;
        self.close += other.close;
        self.divergence += other.divergence;
    }
}

fn read(tokens: &mut Tokens, most: usize) -> Reading {
    let next = || Some((tokens.next()?.unwrap(), tokens.top_logprobs()[0].logprob));
    std::iter::from_fn(next).take(most).collect()
}

/// The threads are not scoped, so that one which hangs fails the test.
fn round(model: &Model, cases: &'static [Case], seed: u64) -> Tally {
    let (sender, results) = mpsc::channel();
    let start = |index: u64| {
        let (model, sender, mut random) = (model.clone(), sender.clone(), Rng::with_seed(seed << 8 | index));
        thread::spawn(move || {
            for _ in 0..REQUESTS_IN_A_ROUND {
                sender.send(cases[random.usize(..cases.len())].run(&model, &mut random)).unwrap();
            }
        })
    };
    let (threads, mut tally) = (Vec::from_iter((0..THREADS as u64).map(start)), Tally::default());
    drop(sender);
    while tally.requests < THREADS * REQUESTS_IN_A_ROUND {
        tally.add(&results.recv_timeout(DEADLOCK).expect("a request failed or hangs"));
    }
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    // It ends after the requests that were dropped.
    cases[0].start(model, &cases[0].settings).for_each(drop);
    tally
}

fn soak(model: &Model, length: Duration) -> Tally {
    let cases = Vec::from_iter((0..CASES).map(|seed| Case::new(model, seed))).leak();
    let (start, mut total) = (Instant::now(), round(model, cases, 0));
    let first = Usage::now(model.device());
    for seed in (1..).take_while(|&seed| seed < LEAST_ROUNDS || start.elapsed() < length) {
        total.add(&round(model, cases, seed));
        Usage::now(model.device()).assert_flat_since(first, THREADS);
    }
    let (kl, last) = (total.divergence / total.close as f32, Usage::now(model.device()));
    println!("{model:?}, {:?}\n  {total:?}, KL {kl:.1e}\n  from {first:?}\n  to {last:?}", model.limits());
    assert!(kl <= if model.device().id() == DeviceChoice::Cpu { 4e-3 } else { 1e-4 });
    total
}

#[test]
fn requests_that_come_and_go_equal_their_solo_runs_in_flat_memory() {
    let _turn = take_turn();
    let (paths, context) = match env::var_os("CASTIRON_SOAK_MODEL") {
        Some(path) => (vec![path.into()], 1024),
        None => (TINY_MODELS.map(|name| fixture(&format!("families/{name}/hf"))).into(), 256),
    };
    let seconds = env::var("CASTIRON_SOAK_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let mut total = Tally::default();
    for path in &paths {
        let (device, context, batch) = (best_device(), Some(context), Some(context / 4));
        let roomy = Options { device, context, batch, ..Options::default() };
        let one_sequence = castiron::inspect(path, &roomy, |_| ()).unwrap().memory.cache;
        let [tight, scarce] =
            [12, 7].map(|quarters| Options { cache_bytes: Some(one_sequence * quarters / 4), ..roomy.clone() });
        let crowded = Options { max_sequences: THREADS, ..roomy.clone() };
        let loads = [roomy, tight, scarce, crowded];
        let length = Duration::from_secs(seconds) / (paths.len() * loads.len()) as u32;
        loads.iter().for_each(|options| total.add(&soak(&Model::load(path, options).unwrap(), length)));
    }
    assert!(total.same_bits > 0 && total.guessed > 0 && total.reused > 0, "{total:?}");
}
