//! The tiny models against what transformers gives for them.

use super::*;

on_each_device!(every_family_gives_transformers_tokens, greedy_tokens_equal_transformers,);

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

fn every_family_gives_transformers_tokens(device: DeviceChoice) {
    let mut problems = Vec::new();
    for family in fs::read_dir(fixture("families")).unwrap() {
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
