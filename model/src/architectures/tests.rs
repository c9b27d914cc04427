//! What the crate's public API does not show.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use super::{Architecture, Export, names::Naming};
use crate::{ModelFile, source::Source};

fn families() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/families")
}

fn values(export: Export) -> BTreeMap<String, Vec<f32>> {
    let tensors = export.tensors.into_iter();
    tensors.map(|(name, parts)| (name, parts.iter().flat_map(|part| part.decode().unwrap()).collect())).collect()
}

#[test]
fn a_folder_is_exported_with_the_values_that_the_converter_of_llama_cpp_gives() {
    let models = fs::read_dir(families()).unwrap().map(|entry| entry.unwrap().path());
    for model in models.chain([families().join("../llama")]).filter(|model| model.join("model.gguf").exists()) {
        println!("{}", model.display());
        let [ours, theirs] =
            ["hf", "model.gguf"].map(|file| ModelFile::open(model.join(file)).unwrap().export().unwrap());
        // The converter leaves these out where llama.cpp can do without them.
        let optional = ["attention.scale", "original_context_length", "phi3.rope.scaling.type"];
        for entry in ours.metadata.iter().filter(|(key, _)| !optional.iter().any(|ending| key.ends_with(ending))) {
            assert!(theirs.metadata.contains(entry), "{entry:?}");
        }
        let (mut ours, theirs) = (values(ours), values(theirs));
        // The converter joins these in a dense Qwen3.5, and llama.cpp reads them either way.
        for (whole, halves) in
            [("attn_qkv_gate", ["attn_qkv", "attn_gate"]), ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])]
        {
            for name in theirs.keys().filter(|name| name.contains(whole)) {
                let joined = halves.map(|half| ours.remove(&name.replace(whole, half)).unwrap()).concat();
                ours.insert(name.clone(), joined);
            }
        }
        assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
        for ((name, ours), theirs) in ours.iter().zip(theirs.values()) {
            let agree = ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() <= 1e-5 * theirs.abs());
            assert!(agree && ours.len() == theirs.len(), "{name}");
        }
    }
}

#[test]
fn a_setting_that_gguf_cannot_hold_stops_an_export() {
    let error = ModelFile::open(families().join("gpt-oss-bf16/hf")).unwrap().export().err().unwrap();
    assert!(error.to_string().contains("swiglu_limit"), "{error}");
}

#[test]
fn a_gemma_3_file_as_deep_as_the_27b_model_gets_its_query_scale() {
    let (mut bytes, key) = (fs::read(families().join("gemma3/model.gguf")).unwrap(), b"gemma3.block_count");
    let value = bytes.windows(key.len()).position(|window| window == key).unwrap() + key.len() + size_of::<u32>();
    bytes[value] = 62;
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let (_, config) = Architecture::read(&Source::open(file.path()).unwrap()).unwrap();
    // Two heads share a width of 32.
    assert_eq!(config.attention(0).scale, 0.25);
}

#[test]
fn the_first_gguf_files_of_mixtral_name_each_expert() {
    let place = Naming::Gguf.place("blk.3.ffn_down.7.weight").unwrap();
    assert_eq!((place.layer, &*place.name, place.expert), (Some(3), "ffn_down_exps.weight", Some(7)));
}
