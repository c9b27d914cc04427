//! A tokenizer from `tokenizer.json` and the settings beside it.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Parts, names, shield::MARKER};
use crate::{Error, Result, files, folder::Folder, limits};

pub(super) const FILE: &str = "tokenizer.json";

/// Tables are indexed by id, so one that lies far beyond the number of tokens must not be believed.
const MOST_UNUSED_IDS: usize = 1 << 18;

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
    let bos = match folder.tokenizer_settings()?.optional("add_bos_token")? {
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
    let mut document = Value::Object(files::read_json::<Map<_, _>>(path, limits::TABLES)?);
    tokenizers::canonicalize_value(&mut document).map_err(|error| Error::malformed(path, error))?;
    let model = &document["model"];
    if model["type"] != "BPE" {
        return Err(Error::unsupported(path, format!("a tokenizer of type {}", model["type"])));
    }
    check_tokens(path, &document)?;
    check_steps(path, &document)?;
    prepare_for_shield(&mut document);
    // Text comes back from the tokens' bytes, and nothing is padded or cut.
    ["decoder", "padding", "truncation"].into_iter().for_each(|unused| document[unused] = Value::Null);
    Ok(document)
}

fn check_tokens(path: &Path, document: &Value) -> Result<()> {
    let Some(vocabulary) = document["model"]["vocab"].as_object() else {
        return Err(Error::malformed(path, "it has no vocabulary"));
    };
    let added = document["added_tokens"].as_array().map_or(&[][..], Vec::as_slice);
    limits::ADDED_TOKENS.check(path, added.len())?;
    let texts = vocabulary.keys().map(String::as_str).chain(added.iter().filter_map(|token| token["content"].as_str()));
    limits::TOKEN.check(path, texts.map(str::len).max().unwrap_or(0))?;
    let mut is_taken = vec![false; vocabulary.len() + MOST_UNUSED_IDS];
    for id in vocabulary.values().filter_map(Value::as_u64) {
        match usize::try_from(id).ok().and_then(|id| is_taken.get_mut(id)) {
            None => return Err(Error::malformed(path, format!("{id} is too large for a token id"))),
            Some(true) => return Err(Error::malformed(path, format!("two tokens have the id {id}"))),
            Some(is_taken) => *is_taken = true,
        }
    }
    Ok(())
}

/// Each step works on what the last one gave, so a few of them could make any text fill the memory.
fn check_steps(path: &Path, document: &Value) -> Result<()> {
    limits::TOKENIZER_STEPS.check(path, steps(&document["pre_tokenizer"], "pretokenizers").len())?;
    let length = |text: &Value| text.as_str().map_or(0, str::len);
    let mut growth = 1usize;
    for step in steps(&document["normalizer"], "normalizers") {
        let factor = match step["type"].as_str() {
            Some("Replace") => length(&step["content"]).div_ceil(length(&step["pattern"]["String"]).max(1)),
            Some("Prepend") => length(&step["prepend"]),
            // An automaton in binary form, which no BPE of a known family has.
            Some("Precompiled") => return Err(Error::unsupported(path, "a precompiled normalizer")),
            _ => 0,
        };
        growth = limits::GROWTH.check(path, growth.saturating_mul(factor.max(2)))?;
    }
    Ok(())
}

/// The members of a component, however its sequences nest.
pub(super) fn steps<'a>(component: &'a Value, members: &str) -> Vec<&'a Value> {
    match component[members].as_array() {
        Some(list) => list.iter().flat_map(|member| steps(member, members)).collect(),
        None => Vec::from_iter(Some(component).filter(|component| !component.is_null())),
    }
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
