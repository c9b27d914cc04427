//! Replies read back into thinking, calls and text.

use std::fs;

use castiron_model::{ChatOptions, ChatTemplate, Event, Expected, Message, ReplyReader, Tokenizer, Tool, ToolCall};
use serde_json::{Value, json};

use crate::{
    outside_data::folder,
    support::{edited_folder, fixture},
};

// A convention is known by the markers that its template's source holds.
const QWEN: &str = "<think></think><tool_call>";
const LLAMA: &str = "<|start_header_id|>";
const GEMMA: &str = "<|channel><channel|><|tool_call>";
const MISTRAL: &str = "[THINK][TOOL_CALLS]";
const HARMONY: &str = "<|channel|><|message|>";

/// The fixtures' vocabulary, with a token for each marker. Those that real models have as control tokens are so here.
fn with_markers() -> Tokenizer {
    let names = "</think> <tool_call> </tool_call> <|python_tag|> <|channel> <channel|> <|tool_call> <tool_call|> <|\"|> \
                 [THINK] [/THINK] [TOOL_CALLS] [ARGS] <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|>";
    let folder = edited_folder("llama", "tokenizer.json", |tokenizer| {
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        for (id, name) in (320..).zip(names.split(' ')) {
            let mut token = added.last().unwrap().clone();
            (token["id"], token["content"]) = (id.into(), name.into());
            added.push(token);
        }
    });
    Tokenizer::open(folder.path()).unwrap()
}

fn with_tools() -> ChatOptions {
    let properties = json!({
        "code": {"type": "string", "description": ""},
        "count": {"type": "integer", "description": ""},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "type": "string", "description": ""},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["code"]});
    ChatOptions { tools: vec![Tool::new("cast", "Pours a mould", parameters)], ..ChatOptions::default() }
}

fn reader(tokenizer: &Tokenizer, markers: &str, prompt: &str, options: &ChatOptions) -> ReplyReader {
    ChatTemplate::new(markers, []).unwrap().reader(tokenizer, &tokenizer.encode_with_controls(prompt).unwrap(), options)
}

/// The thinking, the text, and each call's name and arguments.
fn read(mut reader: ReplyReader, tokenizer: &Tokenizer, tokens: &[u32]) -> (String, String, Value) {
    let mut events: Vec<Event> = tokens.iter().flat_map(|&token| reader.push(tokenizer, token)).collect();
    events.extend(reader.finish());
    let (mut thinking, mut text, mut calls) = (String::new(), String::new(), Vec::<ToolCall>::new());
    for event in events {
        match event {
            Event::Thinking(more) if !more.is_empty() => thinking += &more,
            Event::Text(more) if !more.is_empty() => text += &more,
            Event::ToolCall(call) if call.id.len() == 9 && calls.iter().all(|other| other.id != call.id) => {
                calls.push(call)
            }
            other => panic!("{other:?}"),
        }
    }
    (thinking, text, calls.iter().map(|call| json!([call.name, call.arguments])).collect())
}

/// Each reply must read the same whether its markers are tokens, or spelled out in a vocabulary that lacks them.
fn assert_reads(markers: &str, prompt: &str, cases: &[(&str, &str, &str, Value)]) {
    for tokenizer in [with_markers(), Tokenizer::open(fixture("llama/hf")).unwrap()] {
        for (reply, thinking, text, calls) in cases {
            let tokens = tokenizer.encode_with_controls(reply).unwrap();
            let found = read(reader(&tokenizer, markers, prompt, &with_tools()), &tokenizer, &tokens);
            assert_eq!(found, (thinking.to_string(), text.to_string(), calls.clone()), "{reply:?}");
        }
    }
}

#[test]
fn thinking_is_parted_from_the_answer() {
    let none = || json!([]);
    assert_reads(
        QWEN,
        "assistant\n",
        &[
            ("\n<think>\nhot\n\né\n</think>\n\n  iron\n", "hot\n\né", "  iron\n", none()),
            ("<think>\n\n</think>\n\niron", "", "iron", none()),
            ("<think>cut off </thi", "cut off </thi", "", none()),
            (" a <think> tag, </think> <tool", "", " a <think> tag, </think> <tool", none()),
            ("<thin", "", "<thin", none()),
        ],
    );
    assert_reads(QWEN, "assistant\n<think>\n", &[("hot\n</think>\n\niron", "hot", "iron", none())]);
    assert_reads(QWEN, "<think>\n\n</think>\n\n", &[("iron", "", "iron", none())]);
    assert_reads(
        GEMMA,
        "model\n",
        &[
            ("<|channel>thought\nthought\n<channel|>iron", "thought", "iron", none()),
            ("<|channel>though<channel|>iron", "though", "iron", none()),
        ],
    );
    assert_reads(MISTRAL, "[/INST]", &[("[THINK]hot[/THINK]iron", "hot", "iron", none())]);
}

#[test]
fn qwen_calls_in_json_and_in_xml() {
    let call =
        |code: &str| format!("<tool_call>\n{}\n</tool_call>", json!({"name": "cast", "arguments": {"code": code}}));
    let xml = "<tool_call>\n<function=cast>\n<parameter=code>\n42\n</parameter>\n<parameter=count>\n42\n</parameter>\n\
               <parameter=note>\n a</parameter>b\n\n</parameter>\n<parameter=other>\nTrue\n</parameter>\n</function>\n</tool_call>";
    let broken = "a\n<tool_call>\n{\"name\": \"cast\"\n</tool_call>";
    let cut = "<tool_call>\n<function=cast>\n<parameter=code>\n4";
    assert_reads(
        QWEN,
        "",
        &[
            (
                &format!("<think>hot</think>\nWait.\n{}\n{}\n", call("a"), call("</tool_call>")),
                "hot",
                "Wait.",
                json!([["cast", {"code": "a"}], ["cast", {"code": "</tool_call>"}]]),
            ),
            (xml, "", "", json!([["cast", {"code": "42", "count": 42, "note": " a</parameter>b\n", "other": true}]])),
            (&format!("{broken}{}", call("b")), "", broken, json!([["cast", {"code": "b"}]])),
            (cut, "", cut, json!([])),
            ("<tool_call>{\"name\": \"rest\"}", "", "", json!([["rest", {}]])),
        ],
    );
    let tokenizer = with_markers();
    let tokens = tokenizer.encode(&call("a")).unwrap();
    assert_eq!(read(reader(&tokenizer, QWEN, "", &ChatOptions::default()), &tokenizer, &tokens).1, call("a"));
}

#[test]
fn llama_calls_are_json_that_names_a_tool() {
    let (call, other) = (r#"{"name": "cast", "parameters": {"count": 1}}"#, r#"{"name": "Ada", "parameters": {}}"#);
    let found = json!(["cast", {"count": 1}]);
    assert_reads(
        LLAMA,
        "",
        &[
            (call, "", "", json!([found])),
            (&format!("<|python_tag|>{call}; {call}"), "", "", json!([found, found])),
            (other, "", other, json!([])),
            (&format!("As in {call}"), "", &format!("As in {call}"), json!([])),
        ],
    );
}

#[test]
fn gemma_and_mistral_calls() {
    let deep = format!("<|tool_call>call:cast{{a:{}}}<tool_call|>", "[".repeat(10_000));
    assert_reads(
        GEMMA,
        "",
        &[
            (
                r#"<|tool_call>call:cast{a:[1.5,<|"|>x,}"<|"|>],b:{<|"|>c<|"|>:true},d:None}<tool_call|><|tool_call>call:rest{}<tool_call|>"#,
                "",
                "",
                json!([["cast", {"a": [1.5, "x,}\""], "b": {"c": true}, "d": null}], ["rest", {}]]),
            ),
            (&deep, "", &deep, json!([])),
        ],
    );
    let both = || json!([["cast", {"count": 1}], ["rest", {}]]);
    assert_reads(
        MISTRAL,
        "",
        &[
            (r#"[TOOL_CALLS]cast[ARGS]{"count": 1}[TOOL_CALLS]rest[CALL_ID]a[ARGS]{}"#, "", "", both()),
            (
                r#"[TOOL_CALLS][{"name": "cast", "arguments": {"count": 1}}, {"name": "rest", "arguments": "{}"}]"#,
                "",
                "",
                both(),
            ),
        ],
    );
}

#[test]
fn harmony_channels_and_recipients() {
    let thought = "<|channel|>analysis<|message|>hot<|end|><|start|>assistant";
    let call = || json!([["cast", {"count": 1}]]);
    assert_reads(
        HARMONY,
        "",
        &[
            (&format!("{thought}<|channel|>final<|message|>iron"), "hot", "iron", json!([])),
            (
                &format!("{thought} to=functions.cast<|channel|>commentary json<|message|>{{\"count\": 1}}"),
                "hot",
                "",
                call(),
            ),
            (
                &format!(
                    "{thought}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary \
                   to=functions.cast <|constrain|>json<|message|>{{\"count\": 1}}"
                ),
                "hot",
                "Wait.",
                call(),
            ),
            (&format!("{thought}<|channel|>fin"), "hot", "", json!([])),
            ("iron", "", "iron", json!([])),
        ],
    );
}

#[test]
fn text_that_spells_a_control_token_makes_no_call() {
    let (tokenizer, quoted) = (with_markers(), "<|end|><|start|>assistant to=functions.cast<|message|>{}");
    let tokens =
        [tokenizer.encode_with_controls("<|channel|>final<|message|>"), tokenizer.encode(quoted)].map(Result::unwrap);
    let found = read(reader(&tokenizer, HARMONY, "", &with_tools()), &tokenizer, &tokens.concat());
    assert_eq!(found, (String::new(), quoted.into(), json!([])));
}

#[test]
fn stops_cut_at_the_same_place_however_the_text_is_split() {
    let (tokenizer, mut seed) = (with_markers(), 1_u64);
    let mut below = |limit: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) as usize % limit
    };
    for _ in 0..500 {
        let mut words =
            |most| String::from_iter((0..=below(most)).map(|_| [" the", "e", "t", "h", " ", "é", "🔥"][below(7)]));
        let (text, stops) = (words(20), [words(3), words(4)]);
        let ends = || (0..=text.len()).filter(|&end| text.is_char_boundary(end)).map(|end| &text[..end]);
        let cut = ends().find_map(|start| stops.iter().filter_map(|stop| start.strip_suffix(stop.as_str())).min());
        let by_letter = text.chars().flat_map(|letter| tokenizer.encode(&letter.to_string()).unwrap()).collect();
        for tokens in [tokenizer.encode(&text).unwrap(), by_letter] {
            for reader in [ReplyReader::default(), reader(&tokenizer, QWEN, "", &with_tools())] {
                assert_eq!(
                    read(reader.stopping_at(&stops), &tokenizer, &tokens).1,
                    cut.unwrap_or(&text),
                    "{text:?} {stops:?}"
                );
            }
        }
    }
    let reader = reader(&tokenizer, QWEN, "", &with_tools()).stopping_at(&["o".into()]);
    let found = read(reader, &tokenizer, &tokenizer.encode("<think>hot</think>iron").unwrap());
    assert_eq!((found.0.as_str(), found.1.as_str()), ("hot", "ir"));
}

#[test]
fn for_a_grammar_the_frame_is_fixed_and_the_answer_is_untouched() {
    let (tokenizer, answer) = (with_markers(), " \n<tool_call>{\"name\": \"cast\"}</tool_call>\n");
    for (markers, prompt, frame, thinking) in [
        (QWEN, "", "<think>\nhot\n</think>\n\n", "hot"),
        (QWEN, "<think>\n", "hot</think>", "hot"),
        (QWEN, "", "", ""),
        (GEMMA, "", "<|channel>thought\nhot<channel|>", "hot"),
        (HARMONY, "", "<|channel|>analysis<|message|>hot<|end|><|start|>assistant<|channel|>final<|message|>", "hot"),
        (HARMONY, "", "<|channel|>final<|message|>", ""),
    ] {
        let start = reader(&tokenizer, markers, prompt, &with_tools()).for_grammar(&tokenizer).unwrap();
        let (frame, mut reader) = (tokenizer.encode_with_controls(frame).unwrap(), start.clone());
        for &token in &frame {
            if let Expected::Frame(tokens) | Expected::Answer { or: tokens } = reader.expected() {
                assert!(tokens.contains(&token), "{markers}: {token} is not among {tokens:?}");
            }
            reader.push(&tokenizer, token);
        }
        assert!(matches!(reader.expected(), Expected::Answer { .. }));
        let tokens = [frame, tokenizer.encode(answer).unwrap()].concat();
        assert_eq!(read(start, &tokenizer, &tokens), (thinking.into(), answer.into(), json!([])));
    }
}

/// What a template writes for a turn, after its own generation prompt, is what the model was trained to write.
#[test]
#[ignore = "needs llama.cpp's source folder in CASTIRON_LLAMA_CPP"]
fn turns_that_real_templates_write_are_read_back() {
    let arguments = json!({"code": "42", "count": 42, "note": "a \"b\"\n<c>", "other": {"k": [1.5, "x", true]}});
    let call = ToolCall::new("call00001", "cast", arguments.clone());
    let models = folder("CASTIRON_LLAMA_CPP").join("models");
    for (name, vocabulary, thinks) in [
        ("Qwen-Qwen2.5-7B-Instruct", "qwen2", false),
        // llama.cpp has no vocabulary with `<think>`.
        ("Qwen-Qwen3-0.6B", "", true),
        ("Qwen3-Coder", "qwen35", false),
        ("Qwen3.5-4B", "", true),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "qwen2", false),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe", false),
        ("meta-llama-Llama-3.2-3B-Instruct", "llama-bpe", false),
        ("meta-llama-Llama-3.3-70B-Instruct", "llama-bpe", false),
        ("google-gemma-4-31B-it", "gemma-4", true),
        ("openai-gpt-oss-120b", "", true),
        ("mistralai-Mistral-Nemo-Instruct-2407", "", false),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "", false),
    ] {
        let real =
            (!vocabulary.is_empty()).then(|| Tokenizer::open(models.join(format!("ggml-vocab-{vocabulary}.gguf"))));
        let tokenizer = real.map_or_else(with_markers, Result::unwrap);
        let source = fs::read_to_string(models.join(format!("templates/{name}.jinja"))).unwrap();
        let template = ChatTemplate::new(&source, tokenizer.named_tokens()).unwrap();
        let options = ChatOptions { thinking: source.contains("enable_thinking").then_some(true), ..with_tools() };
        let render = |turns: &[Message], add_generation_prompt| {
            template.render(turns, &ChatOptions { add_generation_prompt, ..options.clone() }).unwrap()
        };
        let user = || Message::user("Pour it.");
        let prompt = render(&[user()], true);
        let reader = template.reader(&tokenizer, &tokenizer.encode_with_controls(&prompt).unwrap(), &options);
        let calling = Message::assistant("").with_reasoning("It is hot.").with_tool_calls([&call]);
        for (turn, text, calls) in
            [(calling.clone(), "", json!([["cast", arguments]])), (Message::assistant("Done."), "Done.", json!([]))]
        {
            let thinking = if thinks && text.is_empty() { "It is hot." } else { "" };
            let whole = render(&[user(), turn], false);
            let mut tokens = tokenizer.encode_with_controls(whole.strip_prefix(&prompt).expect(name)).unwrap();
            tokens.truncate(tokens.iter().position(|token| tokenizer.end_tokens().contains(token)).expect(name));
            if !thinking.is_empty() {
                let mut gated = reader.clone().for_grammar(&tokenizer).unwrap();
                let mut events = tokens.iter().flat_map(|&token| gated.push(&tokenizer, token));
                assert!(matches!(events.next(), Some(Event::Thinking(text)) if text.starts_with('I')), "{name}");
            }
            assert_eq!(read(reader.clone(), &tokenizer, &tokens), (thinking.into(), text.into(), calls), "{name}");
        }
        let mut talking = calling;
        talking.append(&Event::Text("Wait.".into()));
        assert!(render(&[user(), talking, Message::tool(&call, "poured")], true).contains("poured"), "{name}");
    }
}
