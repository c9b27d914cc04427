//! Text to ids and back.

use castiron_model::{ModelFile, TextDecoder, Tokenizer};
use serde_json::{Value, json};

use crate::support::{Gguf, edited_folder, every_model, expected, fixture};

#[test]
fn ids_are_those_of_transformers() {
    for (model, expected) in every_model() {
        let tokenizer = model.tokenizer().unwrap();
        assert_eq!(tokenizer.encode_prompt(&expected.raw.prompt).unwrap(), expected.raw.prompt_tokens, "{model:?}");
        for case in expected.texts {
            assert_eq!(tokenizer.encode(&case.text).unwrap(), case.tokens, "{:?} in {model:?}", case.text);
        }
    }
}

#[test]
fn every_byte_and_long_runs_survive_a_round_trip() {
    let latin: String = ('\0'..'\u{800}').collect();
    let texts = [latin, " ".repeat(100_000), "e".repeat(100_000), "<think>🔥 <|im_end|></s> \u{fdd0}".into()];
    for (model, _) in every_model() {
        let tokenizer = model.tokenizer().unwrap();
        let prefix = tokenizer.decode(&tokenizer.encode("a").unwrap()).replace('a', "");
        for text in &texts {
            assert!(tokenizer.decode(&tokenizer.encode(text).unwrap()) == prefix.clone() + text, "{model:?}");
        }
    }
}

#[test]
fn a_stream_holds_characters_back_until_they_are_whole() {
    let tokenizer = Tokenizer::open(fixture("llama/model.gguf")).unwrap();
    let mut decoder = TextDecoder::default();
    let tokens = tokenizer.encode("é🔥").unwrap();
    let pieces: Vec<String> = tokens.iter().map(|&token| decoder.push(tokenizer.token_bytes(token))).collect();
    assert_eq!(pieces, ["", "é", "", "", "", "🔥"]);
    assert_eq!(decoder.finish(), "");
}

#[test]
fn a_stream_of_invalid_bytes_equals_their_lossy_text_wherever_it_is_cut() {
    let bytes = b"a\xff\xe2\x82b\xf0\x9f\x94\xa5\x80\xed\xa0\x80\xf0\x9f";
    for size in 1..bytes.len() {
        let mut decoder = TextDecoder::default();
        let text: String = bytes.chunks(size).map(|piece| decoder.push(piece)).collect();
        assert_eq!(text + &decoder.finish(), String::from_utf8_lossy(bytes));
    }
}

#[test]
fn the_end_of_a_turn_stops_and_is_not_printed() {
    for (model, expected) in every_model() {
        let tokenizer = model.tokenizer().unwrap();
        let end = *expected.stop.tokens.last().unwrap();
        assert!(tokenizer.end_tokens().contains(&end), "{model:?}");
        assert_eq!(tokenizer.decode(&[end, u32::MAX]), "");
    }
}

#[test]
fn end_tokens_include_a_list_in_the_generation_settings() {
    let folder =
        edited_folder("llama", "generation_config.json", |settings| settings["eos_token_id"] = json!([317, 9]));
    assert_eq!(Tokenizer::open(&folder).unwrap().end_tokens(), [9, 316, 317, 318]);
}

#[test]
fn bos_follows_the_file_or_else_the_tokenizer_family() {
    let key = "tokenizer.ggml.add_bos_token";
    let bos = |file: Gguf| Tokenizer::open(file.save()).unwrap().bos();
    assert_eq!(bos(Gguf::new().set(key, false)), None);
    assert_eq!(bos(Gguf::new().hide(key)), Some(315));
    assert_eq!(bos(Gguf::new().hide(key).set("tokenizer.ggml.pre", "smollm")), None);

    let unframed = |name| edited_folder(name, "tokenizer.json", |tokenizer| tokenizer["post_processor"] = Value::Null);
    assert_eq!(Tokenizer::open(unframed("llama")).unwrap().bos(), None);
    assert_eq!(Tokenizer::open(unframed("llama-spm")).unwrap().bos(), Some(1));
}

#[test]
fn padding_and_truncation_left_in_a_tokenizer_file_are_ignored() {
    let folder = edited_folder("llama", "tokenizer.json", |tokenizer| {
        tokenizer["truncation"] =
            json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
        tokenizer["padding"] = json!({
            "strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!",
        });
    });
    assert_eq!(Tokenizer::open(&folder).unwrap().encode("1912").unwrap(), [16, 24, 16, 17]);
}

#[test]
fn a_control_token_that_matches_after_normalization_still_stays_text() {
    let folder =
        edited_folder("llama-spm", "tokenizer.json", |file| file["added_tokens"][2]["normalized"] = true.into());
    let tokenizer = Tokenizer::open(&folder).unwrap();
    assert_eq!(tokenizer.decode(&tokenizer.encode("a </s>").unwrap()), " a </s>");
}

/// The `llama` fixture's tokenizer with more added tokens, from the id 320 on.
fn with_tokens(names: &[&str], special: bool) -> Tokenizer {
    let folder = edited_folder("llama", "tokenizer.json", |file| {
        let added = file["added_tokens"].as_array_mut().unwrap();
        for (id, name) in (320..).zip(names) {
            let mut token = added[0].clone();
            (token["id"], token["content"], token["special"]) = (id.into(), (*name).into(), special.into());
            added.push(token);
        }
    });
    Tokenizer::open(&folder).unwrap()
}

#[test]
fn each_family_ends_where_its_turn_does() {
    for (names, ends, shown) in [
        (&["<|end|>", "<|user|>"][..], &[320][..], ""),
        (&["<|end|>", "<|channel|>", "<|return|>", "<|call|>"], &[322, 323], "<|end|><|channel|>"),
        (&["<start_of_turn>", "<end_of_turn>", "<eos>"], &[321, 322], ""),
        (&["<turn|>", "<|tool_call>", "<|tool_response>"], &[320, 322], "<|tool_call>"),
    ] {
        for special in [true, false] {
            let tokenizer = with_tokens(names, special);
            assert_eq!(Vec::from_iter(tokenizer.end_tokens().iter().copied().filter(|&id| id >= 320)), ends);
            assert_eq!(tokenizer.decode(&tokenizer.encode_with_controls(&names.concat()).unwrap()), shown);
            assert!(tokenizer.encode(&names.concat()).unwrap().iter().all(|&id| id < 315), "{names:?}");
        }
    }
}

#[test]
fn a_user_defined_token_is_matched_in_plain_text() {
    for file in ["llama/hf", "llama/model.gguf"] {
        assert_eq!(Tokenizer::open(fixture(file)).unwrap().encode("<think>").unwrap(), [319]);
    }
}

#[test]
fn a_space_after_a_control_token_follows_the_files_scheme() {
    let text = |edit: fn(Gguf) -> Gguf| {
        let file = edit(Gguf(std::fs::read(fixture("llama-spm/model.gguf")).unwrap())).save();
        let tokenizer = Tokenizer::open(&file).unwrap();
        tokenizer.decode(&tokenizer.encode_with_controls("a</s>b</s> c").unwrap())
    };
    assert_eq!(text(|file| file), " a b  c");
    assert_eq!(text(|file| file.set("tokenizer.ggml.add_space_prefix", false)), "ab c");
    assert_eq!(text(|file| file.set("tokenizer.ggml.metaspace.prepend_scheme", "first")), " ab c");
    assert_eq!(text(|file| file.set("tokenizer.ggml.metaspace.prepend_scheme", "always")), " a b c");
    assert_eq!(text(|file| file.set("general.name", "Phi-3 mini")), " a b c");
}

#[test]
fn every_pre_tokenizer_takes_long_runs_on_a_small_stack() {
    let names = "gpt-2 smollm dbrx qwen2 qwen35 tekken gpt-4o falcon deepseek-coder deepseek-llm";
    let check = || {
        for name in names.split(' ') {
            let tokenizer = Tokenizer::open(Gguf::new().set("tokenizer.ggml.pre", name).save()).unwrap();
            let text = " ".repeat(100_000) + "a";
            assert!(tokenizer.decode(&tokenizer.encode(&text).unwrap()) == text, "{name}");
        }
    };
    std::thread::scope(|scope| {
        drop(std::thread::Builder::new().stack_size(2 << 20).spawn_scoped(scope, check).unwrap())
    });
}

#[test]
fn sampling_defaults_come_from_either_format() {
    let of_folder = |settings: Value| {
        let folder = edited_folder("llama", "generation_config.json", |file| *file = settings);
        ModelFile::open(&folder).unwrap().sampling_defaults()
    };
    let folder =
        of_folder(json!({"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05})).unwrap();
    assert_eq!((folder.temperature, folder.top_k, folder.top_p, folder.min_p), (Some(0.6), Some(20), Some(0.95), None));
    let keys = [("temp", json!(0.6)), ("top_k", json!(20)), ("top_p", json!(0.95)), ("penalty_repeat", json!(1.05))];
    let file =
        keys.into_iter().fold(Gguf::new(), |file, (key, value)| file.set(&format!("general.sampling.{key}"), value));
    assert_eq!(ModelFile::open(file.save()).unwrap().sampling_defaults().unwrap(), folder);

    assert_eq!(of_folder(json!({"do_sample": false, "temperature": 0.6})).unwrap().temperature, Some(0.0));
    assert_eq!(of_folder(json!({"do_sample": true})).unwrap().temperature, Some(1.0));
    assert_eq!(of_folder(json!({"top_k": -1})).unwrap(), Default::default());
    assert_eq!(of_folder(json!({"suppress_tokens": [7, 9]})).unwrap().suppressed, [7, 9]);
    assert!(of_folder(json!({"top_p": 95})).unwrap_err().to_string().contains("top_p"));
}

#[test]
fn merges_may_be_spelled_as_in_merges_txt() {
    let folder = edited_folder("llama", "tokenizer.json", |file| {
        let merges: Vec<[String; 2]> = serde_json::from_value(file["model"]["merges"].take()).unwrap();
        file["model"]["merges"] =
            ["#version: 0.2".into()].into_iter().chain(merges.iter().map(|pair| pair.join(" "))).collect();
    });
    let tokenizer = Tokenizer::open(&folder).unwrap();
    expected("llama").texts.iter().for_each(|case| assert_eq!(tokenizer.encode(&case.text).unwrap(), case.tokens));
}

#[test]
fn sentencepieces_text_is_cut_only_where_no_token_could_span() {
    let with_tokens = |more: &[&str]| {
        let folder = edited_folder("llama-spm", "tokenizer.json", |file| {
            let model = &mut file["model"];
            (1000..).zip(["e▁", "e▁▁"].iter().chain(more)).for_each(|(id, token)| model["vocab"][token] = id.into());
            model["merges"].as_array_mut().unwrap().splice(..0, [json!(["e", "▁"]), json!(["e▁", "▁"])]);
        });
        Tokenizer::open(&folder).unwrap()
    };
    // Such a token rules out any cut.
    let (cut, whole) = (with_tokens(&[]), with_tokens(&["<0x0A>▁"]));
    let text = "e the  iron is  the\n furnace   of 🔥 the ";
    let ids = cut.encode(text).unwrap();
    assert!(ids.contains(&1000) && ids.contains(&1001), "{ids:?}");
    assert_eq!(ids, whole.encode(text).unwrap());
}
