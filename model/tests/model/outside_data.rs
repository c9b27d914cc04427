//! Tests on data that is not part of the project. Run them with `--ignored`, and the variable that each names.

use std::{env, fs, path::PathBuf};

use castiron_model::{ChatOptions, LoadOptions, Message, ModelFile, Tokenizer};
use serde::Deserialize;

use crate::support::{Case, assert_continues, read_json};

fn folder(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

#[test]
#[ignore = "needs llama.cpp's source folder in CASTIRON_LLAMA_CPP"]
fn llama_cpp_vocabulary_cases_pass() {
    for name in ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "refact", "starcoder"] {
        let path = |suffix| folder("CASTIRON_LLAMA_CPP").join(format!("models/ggml-vocab-{name}.gguf{suffix}"));
        let tokenizer = Tokenizer::open(path("")).unwrap();
        let (texts, ids) = (fs::read_to_string(path(".inp")).unwrap(), fs::read_to_string(path(".out")).unwrap());
        let texts: Vec<&str> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
        assert_eq!(texts.len(), ids.lines().count());
        for (text, ids) in texts.into_iter().zip(ids.lines()) {
            let ids: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text).unwrap(), ids, "{text:?} in {name}");
            assert_eq!(tokenizer.decode(&ids).trim_start(), text.trim_start(), "{name}");
        }
    }
}

/// The folder holds SmolLM2-135M-Instruct as `smol135/` and `smol135-BF16.gguf`, and transformers' output for it as
/// `smol135-greedy.json`: a list of the fixtures' cases, each with a flag `chat`.
#[test]
#[ignore = "needs SmolLM2-135M-Instruct in CASTIRON_MODELS"]
fn a_real_model_gives_transformers_tokens_and_logprobs() {
    #[derive(Deserialize)]
    struct Flagged {
        chat: bool,
        #[serde(flatten)]
        case: Case,
    }

    let models = folder("CASTIRON_MODELS");
    let cases: Vec<Flagged> = read_json(&models.join("smol135-greedy.json"));
    for file in ["smol135", "smol135-BF16.gguf"] {
        let model = ModelFile::open(models.join(file)).unwrap();
        let (tokenizer, template) = (model.tokenizer().unwrap(), model.chat_template().unwrap().unwrap());
        let graph = model.graph(&LoadOptions::default()).unwrap();
        for Flagged { chat, case } in &cases {
            let ids = match chat {
                true => template.encode(&tokenizer, &[Message::user(&case.prompt)], &ChatOptions::default()),
                false => tokenizer.encode_prompt(&case.prompt),
            };
            assert_eq!(ids.unwrap(), case.prompt_tokens, "{file}");
            assert_continues(&graph, case, 1e-3);
        }
    }
}
