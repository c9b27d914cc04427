//! A tokenizer from `tokenizer.json` and the settings beside it.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Parts, names, shield::MARKER};
use crate::{Error, Result, files, folder::Folder};

pub(super) const FILE: &str = "tokenizer.json";

/// Tables are indexed by id, so a damaged one must not be believed.
const MAX_ID: u64 = 1 << 24;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

pub(super) fn read(folder: &Folder) -> Result<Parts> {
    assemble(folder, &read_document(&folder.path.join(FILE))?)
}

pub(super) fn assemble(folder: &Folder, document: &Value) -> Result<Parts> {
    let pipeline = tokenizers::from_json(&document.to_string());
    let pipeline = pipeline.map_err(|error| Error::malformed(&folder.path.join(FILE), error))?;
    let id = |role| {
        let unknown = |text| Error::malformed(&folder.path, format!("the {role} {text:?} is not in tokenizer.json"));
        folder.special_token(role)?.map(|text| pipeline.token_to_id(&text).ok_or_else(|| unknown(text))).transpose()
    };

    let framed_with = pipeline.get_post_processor().single().prefix.first().map(|(token, _)| token.id());
    let bos = match folder.settings("tokenizer_config.json")?.optional("add_bos_token")? {
        Some(true) => id("bos_token")?.or(framed_with),
        Some(false) => None,
        None => framed_with,
    };
    let mut end_tokens = Vec::from_iter(id("eos_token")?);
    for settings in
        [&folder.config, &folder.config.section("text_config")?, &folder.settings("generation_config.json")?]
    {
        match settings.optional("eos_token_id")? {
            Some(Ids::One(id)) => end_tokens.push(id),
            Some(Ids::Many(ids)) => end_tokens.extend(ids),
            None => {}
        }
    }
    Ok(Parts { pipeline, bos, end_tokens })
}

/// The file in its canonical form, with the shield's normalizer first.
pub(super) fn read_document(path: &Path) -> Result<Value> {
    let mut document = Value::Object(files::read_json::<Map<_, _>>(path)?);
    tokenizers::canonicalize_value(&mut document).map_err(|error| Error::malformed(path, error))?;
    let model = &document["model"];
    if model["type"] != "BPE" {
        return Err(Error::unsupported(path, format!("a tokenizer of type {}", model["type"])));
    }
    let ids = model["vocab"].as_object().into_iter().flat_map(Map::values);
    if let Some(id) = ids.filter_map(Value::as_u64).find(|&id| id > MAX_ID) {
        return Err(Error::malformed(path, format!("{id} is too large for a token id")));
    }
    prepare_for_shield(&mut document);
    Ok(document)
}

fn prepare_for_shield(document: &mut Value) {
    let mut normalizers = vec![json!({"type": "Replace", "pattern": {"String": MARKER}, "content": ""})];
    normalizers.extend(Some(document["normalizer"].take()).filter(|own| !own.is_null()));
    document["normalizer"] = json!({"type": "Sequence", "normalizers": normalizers});

    for token in document["added_tokens"].as_array_mut().into_iter().flatten() {
        if token["special"] == true || token["content"].as_str().is_some_and(names::controls) {
            token["special"] = true.into();
            token["normalized"] = false.into();
        }
    }
}
