//! Tensor parallelism on the CPU, with a thread for each rank.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use castiron::{
    DeviceChoice, Model, Options, Ranks, Result, Settings, WeightType,
    graph::{self, Collective, ranks_on_threads},
};

const LLAMA: &str = "llama/model.gguf";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

fn alone() -> Options {
    Options { device: DeviceChoice::Cpu, threads: Some(1), batch: Some(32), logit_rows: 32, ..Options::default() }
}

fn ranks(size: usize) -> Vec<Options> {
    ranks_on_threads(size).into_iter().map(|rank| Options { ranks: Some(Ranks::over(rank)), ..alone() }).collect()
}

fn follower(path: &Path, options: Options) -> JoinHandle<Result<()>> {
    let path = path.to_owned();
    thread::spawn(move || castiron::follow(path, &options, |_| {}))
}

/// Uses a model that is cut among these ranks, and checks that dropping it ends the others without an error.
fn with_model<T>(path: &Path, mut ranks: Vec<Options>, work: impl FnOnce(&Model) -> T) -> T {
    let followers: Vec<_> = ranks.drain(1..).map(|options| follower(path, options)).collect();
    let result = work(&Model::load(path, &ranks[0]).unwrap());
    followers.into_iter().for_each(|follower| follower.join().unwrap().unwrap());
    result
}

fn prompt(length: u32) -> Vec<u32> {
    (0..length).map(|index| (index * index * 7 + length) % 300).collect()
}

fn tokens(model: &Model, settings: &Settings) -> Result<Vec<u32>> {
    model.generate(&prompt(90), settings)?.map(|choice| Ok(choice?.token)).collect()
}

/// Those of a prompt that takes several steps and outgrows every window, and then the greedy tokens.
fn logits_and_tokens(model: &Model) -> (Vec<f32>, Vec<u32>) {
    let logits = model.sequence(200).logits(&prompt(150), 150).unwrap();
    (logits, tokens(model, &Settings::greedy(12)).unwrap())
}

fn assert_cut_model_is_whole(path: &Path, size: usize, tolerance: f32) {
    let whole = logits_and_tokens(&Model::load(path, &alone()).unwrap());
    let cut = with_model(path, ranks(size), logits_and_tokens);
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>();
    let differences = &mut whole.0.iter().zip(&cut.0).map(|(a, b)| a - b);
    let error = (squares(differences) / squares(&mut whole.0.iter().copied())).sqrt();
    assert!(error < tolerance, "{} in {size}: the logits are off by {error}", path.display());
    assert_eq!((cut.0.len(), cut.1), (whole.0.len(), whole.1), "{} in {size}", path.display());
}

#[test]
fn every_family_gives_the_logits_and_tokens_of_one_rank() {
    for family in fs::read_dir(fixture("families")).unwrap() {
        let family = family.unwrap().path();
        // The CPU rounds the activations of quantized matrices to int8, which turns a last bit into a whole step.
        let is_quantized = fs::read_to_string(family.join("hf/config.json")).unwrap().contains("quantization_config");
        for path in [family.join("hf"), family.join("model.gguf")].iter().filter(|path| path.exists()) {
            assert_cut_model_is_whole(path, 2, if is_quantized { 2e-2 } else { 1e-3 });
        }
    }
    assert_cut_model_is_whole(&fixture("families/qwen3/model.gguf"), 3, 1e-3);
}

#[test]
fn requests_run_together_with_sampling_and_guesses() {
    let sampled = |seed: u32| Settings {
        temperature: Some(0.3 * seed as f32),
        seed: Some(seed.into()),
        repetition_penalty: (seed == 3).then_some(1.2),
        speculate: true,
        ..Settings::greedy(24)
    };
    let replies = |model: &Model| {
        let together: Vec<_> = (0..4).map(|seed| model.generate(&prompt(40 + seed), &sampled(seed)).unwrap()).collect();
        together.into_iter().map(|reply| reply.map(|choice| choice.unwrap().token).collect()).collect::<Vec<Vec<_>>>()
    };
    let path = fixture("families/qwen3.5/hf");
    assert_eq!(with_model(&path, ranks(2), replies), replies(&Model::load(&path, &alone()).unwrap()));
}

#[test]
fn rank_zero_sizes_the_steps_of_all() {
    let mut ranks = ranks(2);
    (ranks[0].context, ranks[1].context, ranks[1].batch) = (Some(200), Some(64), Some(1));
    with_model(&fixture(LLAMA), ranks, |model| {
        assert_eq!((model.context(), model.limits().rows), (200, 32));
        assert_eq!(tokens(model, &Settings::greedy(4)).unwrap().len(), 4);
    });
}

fn with_timeout(seconds: u64, mut ranks: Vec<Options>) -> Vec<Options> {
    ranks
        .iter_mut()
        .flat_map(|options| &mut options.ranks)
        .for_each(|rank| rank.timeout = Duration::from_secs(seconds));
    ranks
}

#[test]
fn ranks_may_idle_for_longer_than_their_timeout() {
    with_model(&fixture(LLAMA), with_timeout(4, ranks(2)), |model| {
        let before = tokens(model, &Settings::greedy(4)).unwrap();
        thread::sleep(Duration::from_secs(5));
        assert_eq!(tokens(model, &Settings::greedy(4)).unwrap(), before);
    });
}

/// The errors of both ranks.
fn refusals(paths: [&str; 2], mut ranks: Vec<Options>) -> [String; 2] {
    let second = follower(&fixture(paths[1]), ranks.remove(1));
    [Model::load(fixture(paths[0]), &ranks[0]).unwrap_err(), second.join().unwrap().unwrap_err()].map(|e| e.to_string())
}

#[test]
fn every_rank_hears_of_a_mismatch() {
    let mut quantizing = ranks(2);
    quantizing[1].quantize = Some(WeightType::Q8_0);
    for (paths, ranks) in [
        ([LLAMA, "families/qwen2/model.gguf"], ranks(2)),
        (["families/gemma3/hf"; 2], quantizing),
        (["families/qwen3-moe/hf", "families/qwen3-moe-unnormed/hf"], ranks(2)),
    ] {
        let errors = refusals(paths, ranks);
        assert!(errors.iter().all(|error| error.starts_with("rank 1 has other weights")), "{errors:?}");
    }
}

#[test]
fn every_rank_hears_why_one_cannot_load() {
    let mut ranks = ranks(2);
    (ranks[0].cache_bytes, ranks[0].context) = (Some(1), Some(64));
    assert!(refusals([LLAMA; 2], ranks).iter().all(|error| error.contains("cache_bytes is 1")));
}

#[test]
fn what_cannot_work_is_refused_before_any_wait() {
    let refusal =
        |ranks| Model::load(fixture(LLAMA), &Options { ranks: Some(ranks), ..alone() }).unwrap_err().to_string();
    assert!(refusal(Ranks::over(ranks_on_threads(64).remove(0))).contains("cannot be cut 64 ways: blk.0."));
    assert!(refusal(Ranks::over(ranks_on_threads(2).remove(1))).contains("must `follow`"));
    assert!(refusal(Ranks::new(0, 0, "127.0.0.1", 0)).contains("rank 0 of 0"));
    assert!(refusal(Ranks::new(0, 2, "127.0.0.1", 0)).contains("needs a GPU"));
    assert!(castiron::follow(fixture(LLAMA), &alone(), |_| {}).is_err());
}

/// A rank that falls silent when it is told to, as one whose process is killed: not even its abort reaches the others.
/// As on a GPU, a sum that is aborted seems to succeed.
#[derive(Debug)]
struct Mortal {
    inner: Arc<dyn Collective>,
    /// Whether it dies in its next sum, and in its next gather.
    dies: [AtomicBool; 2],
}

impl Mortal {
    fn unless_dead<T>(&self, place: usize, work: impl FnOnce() -> graph::Result<T>) -> graph::Result<T> {
        if !self.dies[place].load(SeqCst) {
            return work();
        }
        self.dies.iter().for_each(|dies| dies.store(true, SeqCst));
        Err(graph::Error::Device("killed".into()))
    }
}

impl Collective for Mortal {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn sum_on_host(&self, values: &mut [f32]) -> graph::Result<()> {
        if self.unless_dead(0, || Ok(self.inner.sum_on_host(values)))?.is_err() {
            values.fill(f32::NAN);
        }
        Ok(())
    }

    unsafe fn sum_on_device(&self, _: u64, _: u64, _: u64, _: usize) -> graph::Result<()> {
        unreachable!("it runs on the CPU")
    }

    fn gather(&self, message: &[u8]) -> graph::Result<Vec<Vec<u8>>> {
        self.unless_dead(1, || self.inner.gather(message))
    }

    fn abort(&self, reason: &str) {
        if !self.dies[1].load(SeqCst) {
            self.inner.abort(reason);
        }
    }

    fn check(&self) -> graph::Result<()> {
        self.inner.check()
    }
}

#[test]
fn a_lost_rank_ends_the_other_within_a_step_or_between_steps() {
    let lose = |victim: usize, place: usize| {
        let mortal = |inner| Arc::new(Mortal { inner, dies: Default::default() });
        let mortals: Vec<_> = ranks_on_threads(2).into_iter().map(mortal).collect();
        let ranks = mortals.iter().map(|rank| Options { ranks: Some(Ranks::over(rank.clone())), ..alone() });
        let mut ranks = with_timeout(2, ranks.collect());
        let second = follower(&fixture(LLAMA), ranks.remove(1));
        let model = Model::load(fixture(LLAMA), &ranks[0]).unwrap();
        mortals[victim].dies[place].store(true, SeqCst);
        let errors = [tokens(&model, &Settings::greedy(4)).unwrap_err(), second.join().unwrap().unwrap_err()];
        let (survivor, error) = (1 - victim, errors[1 - victim].to_string());
        assert!(error.starts_with(&format!("a rank is lost: rank {survivor} waited 2s")), "{error}");
        assert!(tokens(&model, &Settings::greedy(4)).is_err());
    };
    thread::scope(|scope| [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(a, b)| _ = scope.spawn(move || lose(a, b))));
}

#[test]
fn an_abort_needs_no_timeout() {
    let options = with_timeout(86_400, ranks(2)).remove(0);
    options.ranks.as_ref().unwrap().abort("rank 1 was seen to end");
    assert_eq!(Model::load(fixture(LLAMA), &options).unwrap_err().to_string(), "rank 1 was seen to end");
}
