//! Every family's tiny model against transformers, on the CPU and on a GPU if there is one.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use castiron::{DeviceChoice, Model, Options, Settings};
use serde_json::{Value, from_value};

const TOLERANCE: f32 = 0.03;
/// The CPU rounds the activations of quantized matrices to int8.
const QUANTIZED_CPU_TOLERANCE: f32 = 0.3;

/// What is wrong with a model's reply, if anything.
fn problem(path: &Path, options: &Options, tolerance: f32) -> Option<String> {
    let expected: Value = serde_json::from_slice(&fs::read(path.with_file_name("expected.json")).unwrap()).unwrap();
    let [prompt, tokens] =
        ["prompt_tokens", "tokens"].map(|key| from_value::<Vec<u32>>(expected[key].clone()).unwrap());
    let logprobs: Vec<f32> = from_value(expected["logprobs"].clone()).unwrap();
    let reply = || -> Result<Vec<_>, castiron::Error> {
        Model::load(path, options)?.generate(&prompt, &Settings::greedy(tokens.len()))?.collect()
    };
    let problem = match reply() {
        Err(error) => error.to_string(),
        Ok(choices) if choices.iter().map(|choice| choice.token).ne(tokens.iter().copied()) => {
            format!("{choices:?} should be {tokens:?}")
        }
        Ok(choices) => {
            let mut pairs = choices.iter().zip(logprobs);
            let (choice, logprob) = pairs.find(|(choice, logprob)| (choice.logprob - logprob).abs() >= tolerance)?;
            format!("{choice:?} should have a logprob of {logprob}")
        }
    };
    Some(format!("{}: {problem}", path.display()))
}

fn assert_every_family_matches(device: DeviceChoice) {
    let mut problems = Vec::new();
    for family in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/families")).unwrap() {
        let family = family.unwrap().path();
        let is_quantized = fs::read_to_string(family.join("hf/config.json")).unwrap().contains("quantization_config");
        let tolerance = if is_quantized && device == DeviceChoice::Cpu { QUANTIZED_CPU_TOLERANCE } else { TOLERANCE };
        // The prompt runs in pieces from the folder, and whole from the file.
        for (path, batch) in [(family.join("hf"), Some(32)), (family.join("model.gguf"), None)] {
            if path.exists() {
                problems.extend(problem(&path, &Options { device, batch, ..Options::default() }, tolerance));
            }
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

#[test]
fn every_family_gives_transformers_tokens_on_the_cpu() {
    assert_every_family_matches(DeviceChoice::Cpu);
}

#[test]
fn every_family_gives_transformers_tokens_on_a_gpu() {
    let mut usable = castiron::devices().unwrap().into_iter().filter(|device| device.problem.is_none());
    match usable.find(|device| device.id != DeviceChoice::Cpu) {
        Some(gpu) => assert_every_family_matches(gpu.id),
        // The test harness would hide what `eprintln!` writes.
        None => io::stderr().write_all(b"SKIPPED every family on a GPU: no usable GPU\n").unwrap(),
    }
}
