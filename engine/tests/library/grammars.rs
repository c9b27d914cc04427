//! The tiny models have random weights, so all the form in their answers comes from the masks.

use castiron::Grammar;

use super::*;

on_each_device!(
    answers_match_each_kind_of_grammar,
    the_mask_applies_before_narrow_sampling,
    a_grammar_waits_for_the_thinking,
    a_constrained_request_and_a_free_one_do_not_change_each_other,
);

fn following(grammar: Grammar, seed: u64) -> Settings {
    Settings {
        grammar: Some(grammar),
        seed: Some(seed),
        temperature: Some(2.0),
        reuse_prefix: false,
        ..Settings::default()
    }
}

fn ask(model: &Model, settings: &Settings) -> castiron::Result<Reply> {
    model.chat(&[Message::user("the furnace")], settings)
}

fn answer(model: &Model, settings: &Settings) -> String {
    let mut reply = ask(model, settings).unwrap();
    let text = reply.text().unwrap();
    assert_eq!(reply.finish(), Some(Finish::Stop), "{text:?}");
    text
}

fn answers_match_each_kind_of_grammar(device: DeviceChoice) {
    let schema = json!({
        "$defs": {"metal": {"enum": ["tin", "étain 🔥"]}},
        "type": "object",
        "properties": {"metal": {"$ref": "#/$defs/metal"}, "note": {"type": "string", "maxLength": 6}},
        "required": ["metal", "note"],
        "additionalProperties": false,
    });
    let lark = "start: sum\nsum: DIGIT | \"(\" DIGIT \"+\" DIGIT \")\"\nDIGIT: /[1-3]/";
    for model in ["llama/model.gguf", "llama-spm/model.gguf"].map(|path| load_from(&fixture(path), device)) {
        for seed in 0..4 {
            let text = answer(&model, &following(Grammar::JsonSchema(schema.clone()), seed));
            let found: Value = serde_json::from_str(&text).unwrap();
            assert!(schema["$defs"]["metal"]["enum"].as_array().unwrap().contains(&found["metal"]), "{text}");
            assert!(found["note"].as_str().unwrap().chars().count() <= 6, "{text}");

            let text = answer(&model, &following(Grammar::Regex(r" [0-9]{3}/<\|im_end\|>".into()), seed));
            assert!(text.len() == 15 && text[1..4].parse::<u32>().is_ok() && text.ends_with("/<|im_end|>"), "{text}");

            let text = answer(&model, &following(Grammar::Lark(lark.into()), seed));
            assert!(["1", "(1+1)"].contains(&text.replace(['2', '3'], "1").as_str()), "{text}");
        }
    }
}

fn the_mask_applies_before_narrow_sampling(device: DeviceChoice) {
    let (model, grammar) = (load(device, Options::default()), || following(Grammar::Regex("yes|no".into()), 1));
    for settings in [
        Settings { top_p: Some(0.001), ..grammar() },
        Settings { top_k: Some(2), min_p: Some(0.99), ..grammar() },
        Settings { logit_bias: [(THINK, 100.0)].into(), ..grammar() },
    ] {
        assert!(["yes", "no"].contains(&answer(&model, &settings).as_str()));
    }
}

fn a_grammar_waits_for_the_thinking(device: DeviceChoice) {
    for opening in ["", "<think>\n"] {
        let (model, mut thought) = (edited(device, "</think>", "</think>", opening), 0);
        for seed in 0..6 {
            // It would like to end at once, which the mask forbids until there is an answer.
            let logit_bias = [(THINK, if opening.is_empty() { 6.0 } else { 0.0 }), (SPARE, 7.0), (318, 100.0)].into();
            let mut reply =
                ask(&model, &Settings { logit_bias, ..following(Grammar::Regex("\n?[0-9]{4}".into()), seed) }).unwrap();
            let text = reply.text().unwrap();
            assert!(text.trim_start().len() == 4 && text.trim_start().parse::<u32>().is_ok(), "{text:?}");
            thought += reply.thinking().len();
        }
        assert!(thought > 0);
    }
}

fn a_constrained_request_and_a_free_one_do_not_change_each_other(device: DeviceChoice) {
    let model = load(device, Options::default());
    let bound = following(Grammar::Regex("[a-z]{30}".into()), 1);
    let both = [Settings { grammar: None, max_tokens: Some(30), ..bound.clone() }, bound];
    let read = |mut reply: Reply| reply.text().map(|_| reply.choices().to_vec()).unwrap();
    let together = both.each_ref().map(|settings| ask(&model, settings).unwrap()).map(read);
    assert_eq!(together, both.each_ref().map(|settings| read(ask(&model, settings).unwrap())));
}

#[test]
fn a_faulty_or_endless_grammar_is_refused_in_a_line() {
    let model = load(DeviceChoice::Cpu, Options::default());
    for (grammar, part) in [
        (Grammar::Regex("(a".into()), "unclosed group"),
        (Grammar::Regex("a".repeat(2 << 20)), "limit"),
        (Grammar::Regex(r"[^\s\S]".into()), "no token"),
        (Grammar::Lark("a: b\n".repeat(10_001)), "limit"),
        (Grammar::Lark("start: absent".into()), "absent"),
        (Grammar::Lark("rule: \"a\"".into()), "start"),
        (Grammar::Lark(format!("start: {}\"a\"{}", "(".repeat(999), ")".repeat(999))), "nest"),
        (Grammar::JsonSchema(json!({"type": "metal"})), "metal"),
        (Grammar::JsonSchema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (Grammar::JsonSchema(json!({"$ref": "other.json"})), "other.json"),
        (Grammar::JsonSchema(json!(false)), "Unsatisfiable"),
    ] {
        let Err(Error::Grammar(message)) = ask(&model, &following(grammar, 0)) else { panic!("{part}") };
        assert!(message.contains(part) && !message.contains('\n') && message.len() < 400, "{part}: {message}");
    }
}

#[test]
fn a_long_chain_of_references_does_not_overflow_the_stack() {
    let (model, links) = (load(DeviceChoice::Cpu, Options::default()), 5000);
    let chain = |name: &str| String::from_iter((0..links).map(|link| format!("{name}{link}:{name}{}\n", link + 1)));
    let lark = |name| Grammar::Lark(format!("start: {name}0\n{}{name}{links}: \"7\"", chain(name)));
    let link = |link: usize| (link.to_string(), json!({"$ref": format!("#/$defs/{}", link + 1)}));
    let definitions = Value::from_iter((0..links).map(link).chain([(links.to_string(), json!({"const": 7}))]));
    for grammar in [lark("r"), lark("T"), Grammar::JsonSchema(json!({"$defs": definitions, "$ref": "#/$defs/0"}))] {
        assert_eq!(answer(&model, &following(grammar, 0)), "7");
    }
}

#[test]
fn a_schema_in_another_order_is_not_taken_for_the_last_one() {
    let model = load(DeviceChoice::Cpu, Options::default());
    for names in [["a", "b"], ["a", "b"], ["b", "a"]] {
        let properties = Value::from_iter(names.map(|name| (name, json!({"const": 1}))));
        let schema =
            json!({"type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": false});
        let text = answer(&model, &following(Grammar::JsonSchema(schema), 0));
        assert!(text.find(names[0]) < text.find(names[1]), "{text}");
    }
}

fn properties(count: usize, each: Value) -> Value {
    (0..count).map(|index| (format!("p{index}"), each.clone())).collect()
}

#[test]
fn a_small_schema_that_would_take_long_or_all_memory_is_refused() {
    let link = |link: usize| {
        let next = json!({"type": "object", "$ref": format!("#/$defs/a%20{}", link + 1)});
        (format!("a {link}"), if link < 40 { json!({"properties": properties(2, next)}) } else { json!({}) })
    };
    let doubling = json!({"$defs": Value::from_iter((0..=40).map(link)), "$ref": "#/$defs/a%200"});
    let nest = |inner, _| json!({"properties": properties(2, json!(true)), "allOf": [{"additionalProperties": inner}]});
    let hide = |schema| json!({"properties": {"a": schema}});
    let wide = json!({"properties": properties(3000, json!(true))});
    let schemas = [
        doubling.clone(),
        json!({"$ref": "#a", "$defs": {"a": {"$anchor": "a", "items": (0..30).fold(json!({"type": "null"}), nest)}}}),
        (0..30).fold(json!({"type": "null"}), nest),
        json!({"allOf": [hide(wide.clone()), hide(json!({"additionalProperties": wide}))]}),
        json!({"properties": properties(18_000, json!(true))}),
        json!({"properties": properties(300, json!(true)), "minProperties": 1, "additionalProperties": false}),
        json!({"patternProperties": properties(3000, json!(true))}),
    ];
    let model = load(DeviceChoice::Cpu, Options::default());
    for grammar in
        schemas.map(Grammar::JsonSchema).into_iter().chain([Grammar::Lark(format!("start: %json {doubling}"))])
    {
        let refusal = ask(&model, &following(grammar, 0)).unwrap_err().to_string();
        assert!(refusal.contains("over 500000 steps"), "{refusal}");
    }
}

#[test]
fn large_schemas_of_the_usual_kinds_are_within_the_limits() {
    let object =
        |count, each| json!({"type": "object", "properties": properties(count, each), "additionalProperties": false});
    let variant = |kind: usize| json!({"allOf": [{"$ref": "#/$defs/base"}, {"properties": {"p0": {"const": kind}}, "required": ["p0"]}]});
    let model = load(DeviceChoice::Cpu, Options::default());
    for schema in [
        object(900, json!({"type": "integer"})),
        json!({"$defs": {"base": object(30, json!({"type": "integer"}))}, "anyOf": Vec::from_iter((0..50).map(variant))}),
        json!({"$defs": {"a": {"$anchor": "a", "type": "null"}}, "type": "array", "items": {"$ref": "#a"}}),
    ] {
        let settings = Settings { max_tokens: Some(8), ..following(Grammar::JsonSchema(schema), 0) };
        assert!(ask(&model, &settings).unwrap().text().unwrap().starts_with(['{', '[']));
    }
}

#[test]
fn a_grammar_that_takes_too_much_work_for_a_token_ends_only_its_reply() {
    let model = load(DeviceChoice::Cpu, Options::default());
    let free = model.generate(&[1], &sampled(0, 20)).unwrap();
    let endless = following(Grammar::Lark("start: /[a-z]/ more\nmore: \"-\" more".into()), 0);
    let error = ask(&model, &endless).unwrap().text().unwrap_err();
    assert!(matches!(error, Error::Constraint(_)) && error.to_string().contains("limit"), "{error}");
    assert_eq!(free.map(Result::unwrap).count(), 20);
}
