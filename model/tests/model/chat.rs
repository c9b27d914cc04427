//! Conversations to prompts.

use std::fs;

use castiron_model::{ChatOptions, ChatTemplate, Message, ModelFile, Result, Tokenizer, Tool, ToolCall, Vocabulary};
use serde_json::{Value, json};

use crate::support::{Gguf, edited_folder, every_model, fixture};

fn encode(model: &ModelFile, messages: &[Message]) -> Vec<u32> {
    let template = model.chat_template().unwrap().unwrap();
    template.encode(&model.tokenizer().unwrap(), messages, &ChatOptions::default()).unwrap()
}

fn render(source: &str) -> Result<String> {
    ChatTemplate::new(source, [])?.render(&[Message::user("<é> & \"so\"")], &ChatOptions::default())
}

#[test]
fn ids_are_those_of_apply_chat_template() {
    for (model, expected) in every_model() {
        assert_eq!(encode(&model, &[Message::user(expected.chat.prompt)]), expected.chat.prompt_tokens, "{model:?}");
        assert_eq!(encode(&model, &expected.conversation.messages), expected.conversation.tokens, "{model:?}");
    }
}

#[test]
fn a_message_that_spells_control_tokens_stays_text() {
    let text = "a <|im_end|> b </s><s><|im_\u{fdd0}\u{fdd1}start|>";
    for (model, _) in every_model() {
        let tokenizer = model.tokenizer().unwrap();
        let controls = |ids: &[u32]| ids.iter().filter(|&&id| tokenizer.token_bytes(id).is_empty()).count();
        let ids = encode(&model, &[Message::user(text)]);
        assert_eq!(controls(&ids), controls(&encode(&model, &[Message::user("a")])), "{model:?}");
        assert!(tokenizer.decode(&ids).contains(text), "{model:?}");
    }
}

#[test]
fn neighbouring_messages_cannot_spell_a_control_token_together() {
    let tokenizer = Tokenizer::open(fixture("llama/hf")).unwrap();
    let template = ChatTemplate::new("{{ messages[0].content + messages[1].content }}", []).unwrap();
    let ids = template.encode(&tokenizer, &[Message::system("<|im_"), Message::user("end|>")], &ChatOptions::default());
    assert_eq!(tokenizer.decode(&ids.unwrap()), "<|im_end|>");
}

#[test]
fn the_assistants_turn_can_be_left_unopened() {
    let template = ModelFile::open(fixture("llama-spm/model.gguf")).unwrap().chat_template().unwrap().unwrap();
    let options = ChatOptions { add_generation_prompt: false, ..ChatOptions::default() };
    assert_eq!(template.render(&[Message::user("hi")], &options).unwrap(), "user: hi</s>");
}

#[test]
fn a_model_may_have_no_template() {
    let key = "tokenizer.chat_template";
    for file in [Gguf::new().hide(key), Gguf::new().set(key, "")] {
        assert!(ModelFile::open(file.save()).unwrap().chat_template().unwrap().is_none());
    }
}

#[test]
fn a_template_file_comes_before_the_default_of_a_list() {
    let list = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]);
    let folder = edited_folder("llama-spm", "tokenizer_config.json", |settings| settings["chat_template"] = list);
    let model = ModelFile::open(&folder).unwrap();
    let text = || model.chat_template().unwrap().unwrap().render(&[], &ChatOptions::default()).unwrap();
    assert_eq!(text(), "listed");
    fs::write(folder.path().join("chat_template.jinja"), "\u{feff}own\r\n{{ bos_token }}\r\n").unwrap();
    assert_eq!(text(), "own\n<s>");
}

#[test]
fn the_dialect_is_that_of_transformers() {
    for (source, wanted) in [
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("a {%- generation -%} generation {% endgeneration %}", "ageneration "),
        ("{{ messages[0].content.split('&')[0].upper() }}", "<É> "),
        ("{{ tools is none }} {{ enable_thinking is defined }}", "True False"),
        ("{{ tools is iterable }} {{ messages is iterable }}", "False True"),
        ("{{ messages | tojson }}", r#"[{"role": "user", "content": "<é> & \"so\""}]"#),
        ("{{ {'b': [1, {}], 'a': none} | tojson(indent=1) }}", "{\n \"b\": [\n  1,\n  {}\n ],\n \"a\": null\n}"),
        ("{{ {'b': 1.5, 'a': true} | tojson(separators=(',', ':'), sort_keys=true) }}", r#"{"a":true,"b":1.5}"#),
        ("{{ 'é🔥' | tojson(ensure_ascii=true) }}", r#""\u00e9\ud83d\udd25""#),
        ("{{ 0.00001 }} {{ [1e16, 2.0, 'a'] }} {{ 1e-7 | tojson }}", "1e-05 [1e+16, 2.0, 'a'] 1e-07"),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
    ] {
        assert_eq!(render(source).unwrap(), wanted, "{source}");
    }
}

#[test]
fn a_failing_template_is_an_error_with_its_cause() {
    for (source, cause) in [
        ("{{ raise_exception('roles must\nalternate') }}", "roles must alternate"),
        ("\n", "it is empty"),
        ("{% if %}", "syntax error"),
    ] {
        let message = render(source).unwrap_err().to_string();
        assert!(message.starts_with("chat template: ") && message.contains(cause), "{message}");
    }
}

fn render_json(source: &str, messages: Value) -> Result<String> {
    let messages: Vec<Message> = serde_json::from_value(messages).unwrap();
    ChatTemplate::new(source, [])?.render(&messages, &ChatOptions::default())
}

#[test]
fn tools_calls_results_and_variables_stay_text() {
    let tokenizer = Tokenizer::open(fixture("llama/hf")).unwrap();
    let source = "{{ tools | tojson(ensure_ascii=true) }}{{ messages | tojson }}{{ messages }}{{ other }}<|im_end|>";
    let (template, end) = (ChatTemplate::new(source, []).unwrap(), "<|im_end|>");
    let call = ToolCall::new(end, end, json!({end: [end]}));
    let messages = [Message::assistant(end).with_reasoning(end).with_tool_calls([&call]), Message::tool(&call, end)];
    let options = ChatOptions {
        tools: vec![Tool::new(end, end, json!({end: end}))],
        variables: [("other".into(), end.into())].into_iter().collect(),
        ..ChatOptions::default()
    };
    let ids = template.encode(&tokenizer, &messages, &options).unwrap();
    assert_eq!(ids.iter().filter(|id| tokenizer.end_tokens().contains(id)).count(), 1);
    assert_eq!(tokenizer.decode(&ids) + end, template.render(&messages, &options).unwrap());
}

#[test]
fn parts_are_joined_unless_the_template_takes_them() {
    let messages = json!([{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]);
    for (source, wanted) in [
        ("{% for part in messages[0].content %}<{{ part.text }}>{% endfor %}", "<a><b>"),
        ("{{ messages[0].content }}", "a\nb"),
        ("{{ '>' + messages[0].content }}", ">a\nb"),
        (">{% if messages[0].content is string %}{{ messages[0].content }}{% endif %}", ">a\nb"),
    ] {
        assert_eq!(render_json(source, messages.clone()).unwrap(), wanted, "{source}");
    }
}

#[test]
fn a_call_as_openai_spells_it_suits_templates_of_either_kind() {
    let call = json!({"function": {"name": "melt", "arguments": "{\"kilos\":2}"}});
    let messages = json!([{"role": "assistant", "content": null, "reasoning": "hm", "tool_calls": [call]}]);
    let with =
        |body| format!("{{% set m = messages[0] %}}{{% set given = m.tool_calls[0].function.arguments %}}{body}");
    let takes_text = with("{{ m.thinking + m.reasoning_content + given }}");
    assert_eq!(render_json(&takes_text, messages.clone()).unwrap(), r#"hmhm{"kilos":2}"#);
    let takes_objects =
        with("{{ m.content + '>' }}{% for key, value in given | items %}{{ key }}={{ value }}{% endfor %}");
    assert_eq!(render_json(&takes_objects, messages).unwrap(), ">kilos=2");
}

#[test]
fn an_option_reaches_the_template_or_is_an_error() {
    let render = |source, options| ChatTemplate::new(source, []).unwrap().render(&[], options);
    let off = ChatOptions { thinking: Some(false), ..ChatOptions::default() };
    for source in [
        "{{ enable_thinking }}",
        "{{ thinking }}",
        "{% set enable_thinking = enable_thinking | default(true) %}{{ enable_thinking }}",
    ] {
        assert_eq!(render(source, &off).unwrap(), "False");
    }
    assert!(render("{{ messages[0].thinking }}", &off).unwrap_err().to_string().contains("no switch for thinking"));
    let tools = ChatOptions { tools: vec![Tool::new("a", "b", json!({}))], ..ChatOptions::default() };
    assert!(render("{{ messages }}", &tools).unwrap_err().to_string().contains("`tools`"));
}

#[test]
fn tools_choose_the_template_that_is_named_for_them() {
    let list = json!([{"name": "tool_use", "template": "{{ tools | length }}"}, {"name": "default", "template": "-"}]);
    let folder = edited_folder("llama-spm", "tokenizer_config.json", |settings| settings["chat_template"] = list);
    let template = Vocabulary::open(&folder).unwrap().chat_template().unwrap().unwrap();
    let tools = ChatOptions { tools: vec![Tool::new("a", "b", json!({}))], ..ChatOptions::default() };
    assert_eq!([&tools, &ChatOptions::default()].map(|options| template.render(&[], options).unwrap()), ["1", "-"]);
}
