//! Tests on data that is not part of the project. Run them with `--ignored`, and the variable that each names.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use castiron_model::{ChatOptions, ChatTemplate, LoadOptions, Message, ModelFile, Tokenizer, Tool};
use serde::Deserialize;

use crate::support::{Case, assert_continues, read_json};

pub fn folder(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

/// Renders `conversations.json` with each template, here and by `render_templates.py`. Where Jinja2 fails, or is given
/// content in a form that the template cannot take, the results need not agree.
#[test]
#[ignore = "needs llama.cpp's source folder in CASTIRON_LLAMA_CPP, and a Python with transformers in CASTIRON_PYTHON"]
fn llama_cpp_chat_templates_render_as_in_transformers() {
    #[derive(Deserialize)]
    struct Rendering {
        template: PathBuf,
        conversation: String,
        messages: Vec<Message>,
        #[serde(default)]
        tools: Vec<Tool>,
        enable_thinking: Option<bool>,
        text: String,
    }

    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/render_templates.py");
    let mut python = Command::new(folder("CASTIRON_PYTHON"));
    let output = python.arg(script).arg(folder("CASTIRON_LLAMA_CPP").join("models/templates")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let renderings: Vec<Rendering> = serde_json::from_slice(&output.stdout).unwrap();
    assert!(!renderings.is_empty());

    let mut differences = Vec::new();
    for Rendering { template, conversation, messages, tools, enable_thinking, text } in &renderings {
        let named = [("bos_token", "<s>".into()), ("eos_token", "</s>".into())];
        let options = ChatOptions { tools: tools.clone(), thinking: *enable_thinking, ..ChatOptions::default() };
        let compiled = ChatTemplate::new(&fs::read_to_string(template).unwrap(), named);
        let ours =
            compiled.and_then(|compiled| compiled.render(messages, &options)).unwrap_or_else(|error| error.to_string());
        if ours != *text {
            let same = ours.chars().zip(text.chars()).take_while(|(ours, theirs)| ours == theirs).count();
            let [ours, theirs] = [&ours, text].map(|text| String::from_iter(text.chars().skip(same).take(160)));
            differences.push(format!("{}, {conversation}: {ours:?} for {theirs:?}", template.display()));
        }
    }
    assert!(differences.is_empty(), "of {} renderings:\n{}", renderings.len(), differences.join("\n"));
}

#[test]
#[ignore = "needs llama.cpp's source folder in CASTIRON_LLAMA_CPP"]
fn llama_cpp_vocabulary_cases_pass() {
    let names = "command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 \
                 refact starcoder";
    for name in names.split(' ') {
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
