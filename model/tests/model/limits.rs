//! Files that are past a limit of `docs/limits.md`. The large ones are sparse.

use std::fs::{self, File};

use castiron_model::Tokenizer;
use serde_json::{Value, json};

use crate::support::{Gguf, assert_rejected, copy_folder, edited_folder, string};

const MIB: u64 = 1 << 20;
const STRING: [u8; 4] = 8u32.to_le_bytes();
const ARRAY: [u8; 4] = 9u32.to_le_bytes();

fn header(tensors: u64, keys: u64, rest: &[&[u8]]) -> Gguf {
    Gguf([&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes(), &rest.concat()].concat())
}

#[test]
fn a_gguf_header() {
    let (key, many) = (string("key"), (200 * MIB).to_le_bytes());
    for (file, cause) in [
        (header(0, 65_537, &[]), "65536 keys"),
        (header(0, 1, &[&1025u64.to_le_bytes()]), "1024 bytes in the name"),
        (header(0, 1, &[&key, &STRING, &many]), "134217728 bytes of metadata"),
        (header(0, 1, &[&key, &ARRAY, &[0; 4], &(9 * MIB).to_le_bytes()]), "8388608 elements"),
        (Gguf::new().write(Gguf::TENSOR_COUNT, &524_289u64.to_le_bytes()), "524288 tensors"),
    ] {
        let file = file.save();
        file.as_file().set_len(256 * MIB).unwrap();
        assert_rejected(&file, &format!("past the limit of {cause}"));
    }
}

#[test]
fn a_folders_files() {
    for (name, length) in [
        ("config.json", 16 * MIB),
        ("tokenizer_config.json", 16 * MIB),
        ("chat_template.jinja", 16 * MIB),
        ("tokenizer.json", 128 * MIB),
        ("model.safetensors.index.json", 128 * MIB),
        ("model-00001-of-00002.safetensors", 32 * MIB),
    ] {
        let folder = copy_folder("llama-spm");
        let path = folder.path().join(name);
        fs::write(&path, (length + 1).to_le_bytes()).unwrap();
        File::options().write(true).open(path).unwrap().set_len(2 * length).unwrap();
        assert_rejected(&folder, &format!("{name}: it is past the limit of {length} bytes"));
    }
}

#[test]
fn a_tokenizers_definition() {
    let tenfold = json!({"type": "Replace", "pattern": {"String": "a"}, "content": "a".repeat(10)});
    let digits = json!({"type": "Digits", "individual_digits": true});
    let cases: [(&str, Value, &str); 5] = [
        ("/normalizer", json!({"type": "Sequence", "normalizers": vec![tenfold; 3]}), "256 bytes that its normalizer"),
        ("/normalizer", json!({"type": "Precompiled", "precompiled_charsmap": "AAAA"}), "a precompiled normalizer"),
        ("/pre_tokenizer/pretokenizers/0", json!({"type": "Sequence", "pretokenizers": vec![digits; 33]}), "32 steps"),
        ("/added_tokens/0/content", json!("a".repeat(513)), "512 bytes in an added token"),
        ("/post_processor", json!({"type": "Sequence", "processors": vec![0; 9000]}), "16384 bytes in a normalizer"),
    ];
    for (pointer, value, cause) in cases {
        let folder = edited_folder("llama", "tokenizer.json", |file| *file.pointer_mut(pointer).unwrap() = value);
        assert_rejected(&folder, cause);
    }
}

/// A SentencePiece vocabulary, all of one type and one score.
fn vocabulary(tokens: impl Iterator<Item = String>, kind: u8) -> Gguf {
    let texts = Vec::from_iter(tokens.map(|token| string(&token)));
    let array = |name: &str, element: [u8; 4], bytes: Vec<u8>| {
        let (key, length) = (string(&format!("tokenizer.ggml.{name}")), (texts.len() as u64).to_le_bytes());
        [&key[..], &ARRAY, &element, &length, &bytes].concat()
    };
    let model = [string("tokenizer.ggml.model"), STRING.into(), string("llama")].concat();
    let [kinds, scores] = ["token_type", "scores"].map(|name| array(name, [0; 4], vec![kind; texts.len()]));
    header(0, 4, &[&model, &array("tokens", STRING, texts.concat()), &kinds, &scores])
}

#[test]
fn a_vocabulary_in_gguf() {
    let (normal, control) = (1, 3);
    let runs = ["a", "b"].into_iter().flat_map(|letter| (1..=512).map(|length| letter.repeat(length)));
    for (file, cause) in [
        (vocabulary(["a".repeat(4097)].into_iter(), control), "4096 bytes in a token"),
        (vocabulary(["a".repeat(513)].into_iter(), control), "512 bytes in an added token"),
        (vocabulary(["a".repeat(513)].into_iter(), normal), "512 bytes in a token without merges"),
        (vocabulary((0..=65_536).map(|id| id.to_string()), control), "65536 added tokens"),
        (vocabulary(runs, normal), "bytes of merges"),
    ] {
        let message = Tokenizer::open(file.save()).unwrap_err().to_string();
        assert!(message.contains("past the limit") && message.contains(cause), "{message}");
    }
}
