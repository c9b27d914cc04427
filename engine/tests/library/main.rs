//! The library on the tiny models, on the CPU and on a GPU if there is one.

/// Makes a test on the CPU and a test on the GPU of each function.
macro_rules! on_each_device {
    ($($test:ident),* $(,)?) => {
        mod cpu {
            $(#[test] fn $test() { super::$test(castiron::DeviceChoice::Cpu) })*
        }
        mod gpu {
            $(#[test] fn $test() { crate::gpu(stringify!($test)).into_iter().for_each(super::$test) })*
        }
    };
}

mod examples;
mod families;
mod grammars;
mod limits;
mod placement;
mod replies;
mod requests;
mod sampling;
mod stops;
#[path = "../support/mod.rs"]
mod support;
mod transformers;

use std::{
    fs,
    io::{self, Write},
    path::Path,
    thread,
};

use castiron::{Choice, DeviceChoice, Error, Event, Finish, Message, Model, Options, Reply, Settings, WeightType};
use serde_json::{Value, from_value, json};
use support::*;

/// The ids of two ordinary added tokens in a model from [`edited`].
const THINK: u32 = 319;
const SPARE: u32 = 317;

fn gpu(test: &str) -> Option<DeviceChoice> {
    let gpu = Some(best_device()).filter(|&device| device != DeviceChoice::Cpu);
    if gpu.is_none() {
        // The test harness would hide what `eprintln!` writes.
        io::stderr().write_all(format!("SKIPPED gpu::{test}: no usable GPU\n").as_bytes()).unwrap();
    }
    gpu
}

fn load(device: DeviceChoice, options: Options) -> Model {
    Model::load(fixture("llama/model.gguf"), &Options { device, ..options }).unwrap()
}

fn load_from(path: &Path, device: DeviceChoice) -> Model {
    Model::load(path, &Options { device, context: Some(1024), ..Options::default() }).unwrap()
}

/// The model with [`SPARE`] spelling this text, and a template that mentions these markers and ends with `opening`.
fn edited(device: DeviceChoice, spare: &str, markers: &str, opening: &str) -> Model {
    let (original, folder) = (fixture("llama/hf"), tempfile::tempdir().unwrap());
    for name in ["config.json", "model.safetensors", "tokenizer_config.json"] {
        fs::copy(original.join(name), folder.path().join(name)).unwrap();
    }
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(original.join("tokenizer.json")).unwrap()).unwrap();
    let token = &mut tokenizer["added_tokens"][2];
    (token["content"], token["special"]) = (spare.into(), false.into());
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let turns = "{{ tools | length if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}";
    fs::write(folder.path().join("chat_template.jinja"), format!("{{# {markers} #}}{turns}{opening}")).unwrap();
    let model = load_from(folder.path(), device);
    model.chat_template().unwrap();
    model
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

#[test]
fn the_conformance_table_passes_on_a_gpu() {
    let Some(device) = gpu("conformance") else { return };
    let device = castiron::Device::open(&Options { device, ..Options::default() }).unwrap();
    for case in castiron::graph::conformance::cases() {
        let outcome = case.run(device.backend());
        assert!(outcome.passed(), "{}: {outcome}", case.name());
    }
}
