//! Each example's `run`, which its `main` calls with the arguments.

#![allow(dead_code, reason = "each example's `main`")]

#[path = "../../examples/stream.rs"]
mod stream;
#[path = "../../examples/threads.rs"]
mod threads;
#[path = "../../examples/tool.rs"]
mod tool;
#[path = "../../examples/typed_json.rs"]
mod typed_json;

use super::*;

#[test]
fn streaming_and_threads_give_the_same_answers() {
    let (model, prompts) =
        (load(DeviceChoice::Cpu, Options::default()), ["the furnace", "sand", "iron"].map(String::from));
    let settings = Settings { reuse_prefix: false, ..Settings::greedy(12) };
    for (prompt, answer) in prompts.iter().zip(threads::run(&model, &prompts, &settings).unwrap()) {
        let mut streamed = Vec::new();
        stream::run(&model, prompt, &settings, &mut streamed).unwrap();
        assert_eq!(String::from_utf8(streamed).unwrap(), answer + "\n");
    }
}

#[test]
fn a_tool_is_called_and_its_result_goes_back() {
    // Random weights write no call, so one token is made to spell it.
    let model = edited(
        DeviceChoice::Cpu,
        r#"<tool_call>{"name": "melting_point", "arguments": {"metal": "Tin"}}</tool_call>"#,
        "<tool_call>",
        "",
    );
    let settings = Settings { logit_bias: [(SPARE, 100.0)].into(), ..Settings::greedy(1) };
    let turns = json!(tool::run(&model, "When does tin melt?", &settings).unwrap());
    assert_eq!((&turns[1]["content"], &turns[2]["content"]), (&json!(""), &json!("232 °C")));
    assert_eq!(turns[1]["tool_calls"][0]["id"].as_str().unwrap(), turns[2]["tool_call_id"]);
    assert_ne!(turns[2]["tool_call_id"], turns[4]["tool_call_id"]);
}

#[test]
fn even_random_weights_fill_the_struct() {
    let alloy = typed_json::run(&load(DeviceChoice::Cpu, Options::default()), "bronze").unwrap();
    assert!(alloy.elements.len() <= 4 && alloy.melting_point <= 4000, "{alloy:?}");
}
