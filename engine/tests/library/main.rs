//! The library on the tiny models, on the CPU and on a GPU if there is one.

mod families;
mod limits;
mod sampling;

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    thread,
};

use castiron::{Choice, DeviceChoice, Error, Finish, Message, Model, Options, Reply, Settings, WeightType};
use families::*;
use limits::*;
use sampling::*;
use serde_json::{Value, from_value};

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(path)
}

fn load(device: DeviceChoice, options: Options) -> Model {
    Model::load(fixture("llama/model.gguf"), &Options { device, ..options }).unwrap()
}

fn prompt(seed: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| ((seed * 101 + index * 37) % 300) as u32).collect()
}

fn sampled(seed: usize, count: usize) -> Settings {
    Settings {
        max_tokens: Some(count),
        temperature: Some(1.0),
        seed: Some(seed as u64),
        ignore_end: true,
        reuse_prefix: false,
        ..Settings::default()
    }
}

fn generate(model: &Model, prompt: &[u32], settings: &Settings) -> Vec<Choice> {
    model.generate(prompt, settings).unwrap().collect::<Result<_, _>>().unwrap()
}

fn ids(choices: &[Choice]) -> Vec<u32> {
    choices.iter().map(|choice| choice.token).collect()
}

/// A copy of a folder of safetensors, each of which `change` is shown by its name.
fn copy_of(name: &str, change: impl Fn(&str, &mut [u8])) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixture(name)).unwrap() {
        let (path, mut bytes) = entry.map(|entry| (entry.path(), fs::read(entry.path()).unwrap())).unwrap();
        if path.extension().unwrap() == "safetensors" {
            let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
            let header: serde_json::Map<_, _> = serde_json::from_slice(&bytes[8..data]).unwrap();
            for (name, tensor) in header {
                if let Ok([start, end]) = from_value::<[usize; 2]>(tensor["data_offsets"].clone()) {
                    change(&name, &mut bytes[data + start..data + end]);
                }
            }
        }
        fs::write(folder.path().join(path.file_name().unwrap()), bytes).unwrap();
    }
    folder
}

fn assert_matches(model: &Model, mut reply: Reply, expected: &Value, finish: Finish) {
    let text = reply.text().unwrap();
    let tokens = ids(reply.choices());
    assert_eq!(reply.prompt_tokens(), from_value::<Vec<u32>>(expected["prompt_tokens"].clone()).unwrap());
    assert_eq!(tokens, from_value::<Vec<u32>>(expected["tokens"].clone()).unwrap());
    assert_eq!(text, model.tokenizer().decode(&tokens));
    assert_eq!(reply.finish(), Some(finish));
    for (choice, logprob) in reply.choices().iter().zip(from_value::<Vec<f32>>(expected["logprobs"].clone()).unwrap()) {
        assert!((choice.logprob - logprob).abs() < 0.2, "{choice:?} against {logprob}");
    }
}

fn greedy_tokens_equal_transformers(device: DeviceChoice) {
    for name in ["llama", "llama-spm"] {
        let expected: Value = serde_json::from_slice(&fs::read(fixture(name).join("expected.json")).unwrap()).unwrap();
        let text = |case: &str| expected[case]["prompt"].as_str().unwrap();
        for (file, quantize) in [("model.gguf", None), ("hf", None), ("hf", Some(WeightType::Q8_0))] {
            let options = Options { device, quantize, batch: Some(32), ..Options::default() };
            let (model, greedy) = (Model::load(fixture(name).join(file), &options).unwrap(), Settings::greedy(16));
            assert_matches(&model, model.complete(text("raw"), &greedy).unwrap(), &expected["raw"], Finish::Length);
            for (case, finish) in [("chat", Finish::Length), ("stop", Finish::Stop)] {
                let reply = model.chat(&[Message::user(text(case))], &greedy).unwrap();
                assert_matches(&model, reply, &expected[case], finish);
            }
        }
    }
}

fn requests_from_many_threads_have_the_bits_of_their_solo_runs(device: DeviceChoice) {
    let model = load(device, Options { batch: Some(32), context: Some(192), ..Options::default() });
    let request = |seed: usize| generate(&model, &prompt(seed, 1 + seed * 29 % 90), &sampled(seed, 40 + seed));
    let together = thread::scope(|scope| {
        let threads: Vec<_> = (0..24).map(|seed| scope.spawn(move || request(seed))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });
    assert_eq!(together, (0..24).map(request).collect::<Vec<_>>());
}

fn a_dropped_or_unread_request_holds_up_no_other(device: DeviceChoice) {
    let model = load(device, Options { max_sequences: 1, context: Some(128), ..Options::default() });
    let expected = generate(&model, &prompt(1, 9), &sampled(1, 20));
    let mut dropped = model.generate(&prompt(2, 70), &sampled(2, 50)).unwrap();
    dropped.next().unwrap().unwrap();
    drop(dropped);
    let unread = model.generate(&prompt(1, 9), &sampled(1, 20)).unwrap();
    assert_eq!(generate(&model, &prompt(1, 9), &sampled(1, 20)), expected);
    drop(model);
    assert_eq!(unread.map(Result::unwrap).collect::<Vec<_>>(), expected);
}

fn a_sequence_gives_the_logits_that_generation_chooses_from(device: DeviceChoice) {
    let model = load(device, Options::default());
    let (mut sequence, mut next) = (model.sequence(100), prompt(3, 60));
    let choices = generate(&model, &next, &Settings { ignore_end: true, ..Settings::greedy(10) });
    for choice in &choices {
        let logits = sequence.logits(&next, 1).unwrap();
        assert!(logits.iter().all(|&logit| logit <= logits[choice.token as usize]));
        assert!((Choice::new(&logits, choice.token).logprob - choice.logprob).abs() < 1e-4);
        next = vec![choice.token];
    }
    sequence.truncate(60);
    let again = sequence.generate(&[choices[0].token], &Settings { ignore_end: true, ..Settings::greedy(9) }).unwrap();
    assert_eq!(again.map(Result::unwrap).collect::<Vec<_>>(), choices[1..]);
    assert_eq!(sequence.len(), 60);
}

/// Makes a test on the CPU and a test on the GPU of each function.
macro_rules! on_each_device {
    ($($test:ident),* $(,)?) => {
        mod cpu {
            $(#[test] fn $test() { super::$test(castiron::DeviceChoice::Cpu) })*
        }
        mod gpu {
            $(#[test] fn $test() { super::gpu(stringify!($test)).into_iter().for_each(super::$test) })*
        }
    };
}

on_each_device!(
    a_request_has_the_same_bits_alone_among_others_and_with_speculation,
    a_second_turn_reads_only_its_new_tokens,
    a_sequence_goes_back_past_its_window_or_state,
    penalties_count_every_token_as_a_sampler_on_the_logits_does,
    a_mask_applies_before_a_narrow_top_p,
    a_long_prompt_can_be_cancelled_and_the_model_goes_on,
    a_load_that_cannot_fit_gives_the_bytes_needed_and_free,
    greedy_tokens_equal_transformers,
    requests_from_many_threads_have_the_bits_of_their_solo_runs,
    a_dropped_or_unread_request_holds_up_no_other,
    a_sequence_gives_the_logits_that_generation_chooses_from,
);

fn gpu(test: &str) -> Option<DeviceChoice> {
    let mut usable = castiron::devices().unwrap().into_iter().filter(|device| device.problem.is_none());
    let gpu = usable.find(|device| device.id != DeviceChoice::Cpu);
    if gpu.is_none() {
        // The test harness would hide what `eprintln!` writes.
        io::stderr().write_all(format!("SKIPPED gpu::{test}: no usable GPU\n").as_bytes()).unwrap();
    }
    gpu.map(|gpu| gpu.id)
}

#[test]
fn the_conformance_table_passes_on_a_gpu() {
    let Some(device) = gpu("conformance") else { return };
    let device = castiron::Device::open(&Options { device, ..Options::default() }).unwrap();
    for case in castiron::graph::conformance::cases() {
        let outcome = case.run(device.backend());
        assert!(outcome.passed(), "{}: {outcome}", case.name());
    }
}

#[test]
fn handles_can_cross_threads() {
    fn shared<T: Clone + Send + Sync + 'static>(model: T) -> T {
        model
    }
    let reply = shared(load(DeviceChoice::Cpu, Options::default())).complete("the", &sampled(0, 3)).unwrap();
    let read = |mut reply: Reply| reply.text().map(|_| reply.choices().len());
    assert_eq!(thread::spawn(move || read(reply)).join().unwrap().unwrap(), 3);
}

#[test]
fn seeds_decide_what_is_sampled() {
    let model = load(DeviceChoice::Cpu, Options::default());
    let run = |seed| generate(&model, &[1], &Settings { seed, temperature: Some(3.0), ..sampled(0, 30) });
    assert_eq!(run(Some(1)), run(Some(1)));
    assert_ne!(run(Some(1)), run(Some(2)));
    assert_ne!(run(None), run(None));
}

#[test]
fn nothing_is_cut_silently_at_the_end_of_the_context() {
    let model = load(DeviceChoice::Cpu, Options { context: Some(70), ..Options::default() });
    for (len, asked, made, finish) in [
        (60, 0, 0, Finish::Length),
        (60, 10, 10, Finish::Length),
        (60, 11, 10, Finish::Context),
        (69, usize::MAX, 1, Finish::Context),
        (70, 5, 0, Finish::Context),
    ] {
        let mut tokens = model.generate(&prompt(0, len), &sampled(0, asked)).unwrap();
        assert_eq!((tokens.by_ref().map(Result::unwrap).count(), tokens.finish()), (made, Some(finish)));
    }
    let error = model.generate(&prompt(0, 71), &sampled(0, 1)).unwrap_err();
    assert!(matches!(error, Error::PromptTooLong { tokens: 71, context: 70 }));
}

#[test]
fn bad_requests_are_refused_before_they_reach_a_step() {
    let model = load(DeviceChoice::Cpu, Options::default());
    assert!(matches!(model.generate(&[], &Settings::default()), Err(Error::EmptyPrompt)));
    assert!(matches!(model.generate(&[1, 9999], &Settings::default()), Err(Error::UnknownToken { token: 9999, .. })));
    for temperature in [-1.0, f32::NAN, f32::INFINITY].map(Some) {
        assert!(matches!(
            model.generate(&[1], &Settings { temperature, ..Settings::default() }),
            Err(Error::Option(_))
        ));
    }
    assert!(matches!(model.sequence(9).logits(&[1], 2), Err(Error::Option(_))));
}

#[test]
fn nan_in_the_output_matrix_is_an_error_and_no_token() {
    let folder = copy_of("llama-spm/hf", |name, bytes| {
        if name == "lm_head.weight" {
            bytes[..2].fill(0xff);
        }
    });
    let model = Model::load(folder.path(), &Options { device: DeviceChoice::Cpu, ..Options::default() }).unwrap();
    let mut tokens = model.generate(&[1], &Settings::default()).unwrap();
    assert!(matches!(tokens.next(), Some(Err(Error::NotFinite))));
    assert!(tokens.next().is_none() && tokens.finish().is_none());
    assert!(matches!(model.sequence(1).logits(&[1], 1), Err(Error::NotFinite)));
}
