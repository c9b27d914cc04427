//! Text to ids and back.

use castiron_model::{TextDecoder, Tokenizer};
use serde_json::{Value, json};

use crate::support::{Gguf, edited_folder, every_model, fixture};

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
