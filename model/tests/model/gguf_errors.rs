//! GGUF files that are damaged, or need what is not implemented.

use std::{fs, path::PathBuf};

use castiron_model::{LoadOptions, ModelFile};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{Gguf, assert_continues, assert_rejected, expected, fixture, graph_of, load};

const HUGE: [u8; 8] = (u64::MAX / 3).to_le_bytes();
const MATRIX: &str = "blk.0.attn_q.weight";
// Distances from the end of a matrix's name.
const COLUMNS: usize = 4;
const ROWS: usize = 12;
const TYPE: usize = 20;
const OFFSET: usize = 24;

#[test]
fn a_missing_file_is_named() {
    assert_rejected(fixture("absent.gguf"), "absent.gguf: ");
}

#[test]
fn a_file_cut_anywhere_says_so() {
    let file = Gguf::new().save();
    for length in (4..Gguf::new().0.len() as u64).rev().step_by(37) {
        file.as_file().set_len(length).unwrap();
        assert_rejected(&file, "download it again");
    }
}

#[test]
fn another_kind_of_file_is_called_what_it_is() {
    for (contents, cause) in [
        (Vec::new(), "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n".into(), "git lfs pull"),
        (b"<!DOCTYPE html>".into(), "a web page"),
        (fs::read(fixture("llama/hf/model.safetensors")).unwrap(), "name its folder"),
        (b"GGUF\x01\0\0\0".into(), "GGUF version 1 is not supported"),
        (b"GGUF\0\0\0\x03".into(), "big-endian"),
    ] {
        assert_rejected(Gguf(contents).save(), cause);
    }
}

#[test]
fn damaged_fields_are_named() {
    let matrix = |distance, bytes: &[u8]| Gguf::new().write_after(MATRIX, distance, bytes);
    for (file, cause) in [
        (Gguf::new().write(Gguf::TENSOR_COUNT, &HUGE), "the table of tensors: needs"),
        (Gguf::new().write(Gguf::KEY_COUNT, &HUGE), "the metadata: needs"),
        (Gguf::new().write_after("general.name", 0, &[77]), "general.name: 77 is not a type"),
        (Gguf::new().write_after("general.name", 4, &HUGE), "general.name: needs"),
        (Gguf::new().write_after("tokenizer.ggml.tokens", 8, &HUGE), "tokenizer.ggml.tokens: needs"),
        (matrix(0, &[200]), "has 200 dimensions"),
        (matrix(COLUMNS, &[65]), "[128, 65] is no shape for Q8_0 blocks"),
        (matrix(ROWS, &HUGE), "is no shape for Q8_0 blocks"),
        (matrix(ROWS, &[64]), "blk.0.attn_q.weight is [64, 64], but the model's settings make it [128, 64]"),
        (matrix(TYPE, &[99]), "tensor type 99, of blk.0.attn_q.weight, is not supported"),
        (matrix(OFFSET, &[1]), "is not a multiple of 32"),
        (matrix(OFFSET, &(u64::MAX - 31).to_le_bytes()), "needs 8704 bytes, but the file ends after 0"),
        (matrix(OFFSET, &[0; 8]), "lies within another tensor"),
        (matrix(COLUMNS, &[[0; 8], HUGE].concat()), "blk.0.attn_q.weight is [0], but"),
        (Gguf::new().hide(MATRIX), "the tensor blk.0.attn_q.weight is missing"),
        (Gguf::new().with_scalar(MATRIX), "blk.0.attn_q.weight: occurs twice"),
        (Gguf::new().with_scalar("blk.0.attn_q_norm.weight"), "the tensor blk.0.attn_q_norm.weight in a 2-layer"),
        (Gguf::new().hide("llama.block_count"), "llama.block_count is missing"),
        (Gguf::new().hide("tokenizer.ggml.pre"), "tokenizer.ggml.pre is missing"),
    ] {
        assert_rejected(file.save(), cause);
    }
}

#[test]
fn absurd_settings_are_named() {
    for (key, value, cause) in [
        ("general.architecture", json!("mamba"), "the architecture \"mamba\" (known: llama, mistral3, "),
        ("general.alignment", json!(0), "general.alignment: "),
        ("llama.block_count", json!(u32::MAX), "llama.block_count = 4294967295 is not supported"),
        ("llama.block_count", json!(3), "the tensor blk.2.attn_norm.weight is missing"),
        ("llama.block_count", json!(1), "blk.1.attn_k.weight in a 1-layer llama model"),
        ("llama.block_count", json!("two"), "llama.block_count: invalid type"),
        ("llama.attention.head_count", json!(0), "llama.attention.head_count: "),
        ("llama.attention.head_count_kv", json!(3), "2 heads cannot share 3 key heads"),
        ("llama.rope.freq_base", json!(-1.0), "llama.rope.freq_base: -1 is not above zero"),
        ("tokenizer.ggml.eos_token_id", json!(320), "320 is beyond the 320 tokens"),
    ] {
        assert_rejected(Gguf::new().set(key, value).save(), cause);
    }
}

#[test]
fn a_setting_that_is_not_implemented_is_named() {
    for (key, value) in [
        ("llama.expert_weights_scale", json!(2.5)),
        ("llama.attention.causal", json!(false)),
        ("llama.pooling_type", json!(3)),
        ("llama.attention.value_length", json!(32)),
        ("llama.rope.dimension_count", json!(32)),
        ("llama.rope.scaling.type", json!("dynamic")),
        ("llama.rope.scaling.alpha", json!(4.0)),
        ("tokenizer.ggml.model", json!("bert")),
        ("tokenizer.ggml.pre", json!("default")),
    ] {
        assert_rejected(Gguf::new().set(key, value.clone()).save(), &format!("{key} = {value} is not supported"));
    }
}

#[test]
fn a_setting_with_no_effect_is_accepted() {
    let file = Gguf::new().set("llama.expert_count", 0).set("llama.rope.scaling.type", "none").save();
    assert!(load(&file).is_ok());
}

#[test]
fn no_damaged_byte_in_the_header_causes_a_panic_or_a_long_message() {
    let header = Gguf::new().after("output_norm.weight").unwrap();
    let mut rejected = 0;
    for at in (0..header).step_by(7) {
        let file = Gguf::new().write(at, &[0xff]).save();
        if let Err(error) = ModelFile::open(&file).and_then(|model| model.graph(&LoadOptions::default())) {
            let message = error.to_string();
            assert!(message.len() < 500 && !message.contains(char::is_control), "{message:?}");
            rejected += 1;
        }
    }
    assert!(rejected > 0);
}

#[test]
fn no_escape_in_a_models_name_reaches_its_caller() {
    let file = Gguf::new().set("general.name", "a\x1b]0;b\x07\u{202e}").save();
    assert_eq!(ModelFile::open(&file).unwrap().info().name, r"a\u{1b}]0;b\u{7}\u{202e}");
}

/// The fixture as three files, of which only the second has tensors.
fn split_folder() -> (TempDir, [PathBuf; 3]) {
    let folder = TempDir::new().unwrap();
    let paths = [1, 2, 3].map(|number| folder.path().join(format!("tiny-0000{number}-of-00003.gguf")));
    for (index, path) in paths.iter().enumerate() {
        fs::write(path, shard(index, index == 1).0).unwrap();
    }
    (folder, paths)
}

fn shard(index: usize, has_tensors: bool) -> Gguf {
    let file = Gguf::new().set("split.no", index).set("split.count", 3);
    let file = if index == 0 { file } else { file.hide("general.architecture") };
    if has_tensors { file } else { file.write(Gguf::TENSOR_COUNT, &[0; 8]) }
}

#[test]
fn a_split_model_opens_by_any_of_its_files() {
    let (_folder, paths) = split_folder();
    paths.iter().for_each(|path| assert_continues(&graph_of(path), &expected("llama").raw, 1e-3));
}

#[test]
fn a_split_model_names_the_file_that_is_missing_or_wrong() {
    let cut_short = shard(1, true).0.split_last().unwrap().1.to_vec();
    for (index, contents, cause) in [
        (0, None, "tiny-00001-of-00003.gguf: "),
        (2, None, "tiny-00003-of-00003.gguf: "),
        (1, Some(cut_short), "download it again"),
        (2, Some(b"<!DOCTYPE html>".to_vec()), "tiny-00003-of-00003.gguf: not a GGUF file: it is a web page"),
        (2, Some(shard(1, false).0), "tiny-00003-of-00003.gguf: it is not file 3 of 3"),
        (2, Some(shard(2, true).0), "occurs twice"),
        (0, Some(shard(0, false).set("split.tensors.count", 99).0), "split.tensors.count: 99, but"),
    ] {
        let (_folder, paths) = split_folder();
        contents.map_or_else(|| fs::remove_file(&paths[index]), |contents| fs::write(&paths[index], contents)).unwrap();
        assert_rejected(&paths[1], cause);
    }
    assert_rejected(shard(0, true).save(), "its name must end in -00001-of-00003.gguf");
}
