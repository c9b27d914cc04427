//! Hugging Face folders that are damaged, or need what is not implemented.

use std::fs;

use castiron_model::{ChatOptions, ModelFile};
use serde_json::{Value, json};

use crate::support::{assert_rejected, copy_folder, edited_folder, expected, fixture};

const SHARD: &str = "model-00002-of-00002.safetensors";
const INDEX: &str = "model.safetensors.index.json";

#[test]
fn a_missing_file_is_named() {
    for file in [SHARD, INDEX, "config.json", "tokenizer.json"] {
        let folder = copy_folder("llama-spm");
        fs::remove_file(folder.path().join(file)).unwrap();
        assert_rejected(&folder, file);
    }
}

#[test]
fn a_damaged_file_is_named_with_its_cause() {
    let shard = fs::read(fixture("llama-spm/hf").join(SHARD)).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\n";
    for (file, contents, cause) in [
        (SHARD, &shard[..shard.len() - 1], "download it again"),
        (SHARD, &shard[..100], "download it again"),
        (SHARD, pointer, "git lfs pull"),
        ("model-00001-of-00002.safetensors", &shard, "is in another shard too"),
        ("tokenizer.json", pointer, "git lfs pull"),
        ("tokenizer.json", b"{}", "tokenizer.json: "),
        ("config.json", b"{\"a\": 1,\n}", "trailing comma at line 2"),
        ("config.json", b"{\"caf\xe9\": 1}", "config.json: not a text file: save it as UTF-8"),
        ("tokenizer_config.json", b"", "tokenizer_config.json: not a valid JSON file: it is empty"),
    ] {
        let folder = copy_folder("llama-spm");
        fs::write(folder.path().join(file), contents).unwrap();
        assert_rejected(&folder, cause);
    }
}

#[test]
fn a_setting_that_is_absurd_or_not_implemented_is_named() {
    for (key, value, cause) in [
        ("model_type", json!("mamba"), "the architecture \"mamba\""),
        ("hidden_act", json!("gelu"), "hidden_act = \"gelu\" is not supported"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor = 0.5 is not supported"),
        ("rope_scaling", json!({"type": "dynamic", "factor": 4}), "rope_scaling.type = \"dynamic\" is not supported"),
        ("rope_parameters", json!({"rope_type": "ntk"}), "rope_parameters.rope_type = \"ntk\" is not supported"),
        ("rope_parameters", json!({"rope_type": "llama3"}), "rope_parameters.factor is missing"),
        ("quantization_config", json!({"quant_method": "hqq"}), "quant_method = \"hqq\" is not supported"),
        ("tie_word_embeddings", json!(false), "the tensor lm_head.weight is missing"),
        ("hidden_size", Value::Null, "hidden_size is missing"),
        ("hidden_size", json!(-64), "hidden_size: invalid value"),
        ("head_dim", json!(u32::MAX - 1), "a head size of 4294967294"),
        ("vocab_size", json!(321), "model.embed_tokens.weight is [320, 64]"),
    ] {
        assert_rejected(edited_folder("llama", "config.json", |config| config[key] = value), cause);
    }
}

#[test]
fn an_index_cannot_reach_outside_its_folder() {
    for name in ["../other", "/other", "inner/other", "other/", "..", ""] {
        let folder = edited_folder("llama-spm", INDEX, |index| index["weight_map"]["lm_head.weight"] = name.into());
        assert_rejected(&folder, &format!("{name:?} is not a file of this folder"));
    }
}

#[test]
fn a_damaged_tokenizer_is_an_error() {
    for (pointer, value, cause) in [
        ("/model/vocab/a", json!(u32::MAX), "4294967295 is too large for a token id"),
        ("/model/vocab/a", json!(0), "two tokens have the id 0"),
        ("/model/merges/0", json!(["no", "such"]), "out of vocabulary"),
        ("/model", json!({"type": "WordLevel", "vocab": {}, "unk_token": "a"}), "\"WordLevel\" is not supported"),
        ("/added_tokens/0", json!(7), "tokenizer.json: "),
    ] {
        let folder = edited_folder("llama-spm", "tokenizer.json", |file| *file.pointer_mut(pointer).unwrap() = value);
        assert_rejected(&folder, cause);
    }
}

#[test]
fn text_files_as_windows_saves_them_give_the_same_model() {
    for name in ["llama", "llama-spm"] {
        for is_wide in [false, true] {
            let folder = copy_folder(name);
            for path in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
                let Ok(text) = fs::read_to_string(&path) else { continue };
                let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
                let wide = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
                fs::write(path, if is_wide { wide } else { text.into_bytes() }).unwrap();
            }
            let (model, wanted) = (ModelFile::open(&folder).unwrap(), expected(name).conversation);
            let template = model.chat_template().unwrap().unwrap();
            let ids = template.encode(&model.tokenizer().unwrap(), &wanted.messages, &ChatOptions::default());
            assert_eq!(ids.unwrap(), wanted.tokens);
            assert_eq!(model.info().types, ModelFile::open(fixture(name).join("hf")).unwrap().info().types);
        }
    }
}

#[test]
fn no_escape_in_a_shards_name_reaches_an_error() {
    let name = "a\x1b[2J\u{9b}\u{202e}";
    let folder = edited_folder("llama-spm", INDEX, |index| index["weight_map"]["lm_head.weight"] = name.into());
    assert_rejected(&folder, r"a\u{1b}[2J\u{9b}\u{202e}: ");
}

#[cfg(unix)]
#[test]
fn a_link_to_a_device_is_not_read() {
    for file in ["config.json", SHARD] {
        let folder = copy_folder("llama-spm");
        fs::remove_file(folder.path().join(file)).unwrap();
        std::os::unix::fs::symlink("/dev/zero", folder.path().join(file)).unwrap();
        assert_rejected(&folder, "not a regular file");
    }
}
