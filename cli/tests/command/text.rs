//! `tokenize`, `inspect`, and conversations.

use serde_json::json;
use tempfile::TempDir;

use super::*;

fn tokenize(words: &str) -> Command {
    castiron(&format!("tokenize {MODEL} {words}"))
}

pub fn ids(command: &mut Command) -> Value {
    serde_json::from_str(&succeed(command).0).unwrap()
}

fn folder_of(names: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in names {
        fs::copy(fixtures().join("llama/hf").join(name), folder.path().join(name)).unwrap();
    }
    folder
}

#[test]
fn a_text_has_one_bos_and_its_special_tokens_unless_it_is_plain() {
    let raw = expected("raw");
    assert_eq!(ids(tokenize("").arg(raw["prompt"].as_str().unwrap())), raw["prompt_tokens"]);
    assert_eq!(ids(&mut tokenize("<|im_end|>")), json!([315, 318]));
    assert_eq!(ids(&mut tokenize("<|begin_of_text|><|im_end|>")), json!([315, 318]));
    assert!(ids(&mut tokenize("--plain <|im_end|>")).as_array().unwrap().iter().all(|id| id.as_u64() < Some(315)));
    assert_eq!(ids(&mut tokenize("--plain")), json!([]));
    for case in expected("texts").as_array().unwrap() {
        let text = file(case["text"].as_str().unwrap());
        assert_eq!(ids(tokenize("--plain --file").arg(text.path())), case["tokens"]);
    }
}

#[test]
fn a_tokenizer_file_is_all_that_is_needed() {
    let folder = folder_of(&["tokenizer.json"]);
    assert_eq!(ids(castiron("tokenize").arg(folder.path()).arg("the iron")), ids(tokenize("").arg("the iron")));
    refuse(castiron("tokenize").arg(folder.path()).args(["a", "--system", "b"]), &["--chat-template"]);
}

#[test]
fn messages_give_the_ids_of_transformers_however_they_are_saved() {
    let conversation = expected("conversation");
    let text = serde_json::to_string_pretty(&conversation["messages"]).unwrap();
    for messages in as_saved(&text) {
        assert_eq!(ids(tokenize("--messages").arg(messages.path())), conversation["tokens"]);
        let mut run = castiron(&format!("run {MODEL} --device cpu -n 1 --messages"));
        assert_eq!(json_lines(run.arg(messages.path()))[0]["prompt_tokens"], conversation["tokens"]);
    }
}

#[test]
fn a_template_gets_every_option_and_run_uses_the_same_ids() {
    let template = file(
        "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}\
         {{ tools | tojson }} {{ enable_thinking }} {{ effort }} {{ budget + 1 }}",
    );
    let (messages, tools) = (file(r#"[{"role": "assistant", "content": "b"}]"#), file(r#"[{"z": 1, "a": 2}]"#));
    let with_options = |words: &str| {
        let mut command = castiron(&format!("{words} {MODEL} c --system a --thinking off --template-var effort=low"));
        command.args(["--template-var", "budget=1", "--chat-template"]).arg(template.path());
        command.arg("--messages").arg(messages.path()).arg("--tools").arg(tools.path());
        command
    };
    let text = succeed(&mut with_options("tokenize --text")).0;
    assert_eq!(text, r#"<|begin_of_text|>s:a;a:b;u:c;[{"z": 1, "a": 2}] False low 2"#);
    assert_eq!(ids(&mut with_options("tokenize")), ids(tokenize("").arg(&text)));
    assert_eq!(
        json_lines(&mut with_options("run --device cpu -n 1"))[0]["prompt_tokens"],
        ids(tokenize("").arg(&text))
    );
}

#[test]
fn a_conversation_that_makes_no_sense_is_refused() {
    for (messages, words, part) in [
        (r#"{"role": "user", "content": "a"}"#, "", "not a JSON array of messages"),
        (r#"[{"role": "user", "text": "a"}]"#, "", "`content`"),
        (r#"[{"role": "user", "content": [{"type": "image_url"}]}]"#, "", "image_url"),
        (r#"[{"role": "system", "content": "a"}]"#, "--system b", "--system"),
        ("[]", "", "no text"),
        ("[]", "a --thinking on", "thinking"),
    ] {
        refuse(tokenize(words).arg("--messages").arg(file(messages).path()), &[part]);
    }
}

#[test]
fn inspect_counts_the_types_and_the_cache() {
    let config: Value = serde_json::from_slice(&fs::read(fixtures().join("llama/hf/config.json")).unwrap()).unwrap();
    let size = |key: &str| config[key].as_u64().unwrap();
    let found = &json_lines(&mut castiron("inspect llama/hf --device cpu -c 128"))[0];
    assert_eq!((&found["architecture"], &found["layers"]), (&"llama".into(), &config["num_hidden_layers"]));
    let position = size("num_hidden_layers") * 2 * size("num_key_value_heads") * size("head_dim") * 2;
    assert_eq!(found["memory"]["cache"], 128 * position);

    let weights = fs::read(fixtures().join("llama/hf/model.safetensors")).unwrap();
    let data = weights.len() as u64 - 8 - u64::from_le_bytes(weights[..8].try_into().unwrap());
    let types = found["types"].as_array().unwrap();
    assert_eq!(types.iter().map(|share| share["bytes"].as_u64().unwrap()).sum::<u64>(), data);
    let text = succeed(&mut castiron("inspect llama/hf --device cpu -c 128")).0;
    assert!(text.contains(types[0]["type"].as_str().unwrap()) && text.contains("context of 128"), "{text}");
}

#[cfg(unix)]
#[test]
fn no_escape_from_a_file_reaches_the_terminal() {
    let (parent, name) = (tempfile::tempdir().unwrap(), "a\x1b[2J\u{9b}\u{202e}b");
    let path = parent.path().join(name);
    fs::rename(folder_of(&["config.json", "model.safetensors"]).path(), &path).unwrap();
    let spelled = r"a\u{1b}[2J\u{9b}\u{202e}b";
    assert!(succeed(castiron("inspect --device cpu").arg(&path)).0.contains(spelled));
    assert_eq!(json_lines(castiron("inspect --device cpu").arg(&path))[0]["name"], spelled);
    refuse(castiron("tokenize").arg(&path).arg("a"), &[spelled]);
}

#[test]
fn a_models_own_sampling_holds_until_it_is_overridden() {
    let folder = folder_of(&["config.json", "model.safetensors", "tokenizer.json"]);
    fs::write(folder.path().join("generation_config.json"), r#"{"temperature": 50, "top_k": 1}"#).unwrap();
    let raw = expected("raw");
    let tokens = |words: &str| {
        let mut command = castiron(&format!("run --device cpu -n 16 --seed 1 {words}"));
        json_lines(command.arg(folder.path()).arg(raw["prompt"].as_str().unwrap()))[0]["tokens"].take()
    };
    assert_eq!(tokens(""), raw["tokens"]);
    assert_ne!(tokens("--top-k 0"), raw["tokens"]);
    assert_eq!(tokens("--top-k 0 --temp 0"), raw["tokens"]);
}

#[test]
fn a_prompt_keeps_windows_line_ends_and_says_so() {
    let [plain, wide, marked] = as_saved("the\niron").map(|text| succeed(tokenize("--file").arg(text.path())));
    assert_eq!((&wide, &plain.1[..]), (&marked, ""));
    assert_eq!(wide.0, succeed(tokenize("").arg("the\r\niron\r\n\r\n")).0);
    assert!(wide.1.contains("carriage returns"), "{}", wide.1);
}
