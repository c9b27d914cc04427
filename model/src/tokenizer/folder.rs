//! A tokenizer from `tokenizer.json` and the settings beside it.

use serde::Deserialize;

use super::{Parts, document::Document};
use crate::{Error, Result, folder::Folder};

pub(super) const FILE: &str = "tokenizer.json";

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

pub(super) fn read(folder: &Folder) -> Result<Parts> {
    let path = folder.path.join(FILE);
    let text = Document::read(&path)?.with_words().into_text().map_err(|error| Error::malformed(&path, error))?;
    let pipeline = tokenizers::from_json(&text).map_err(|error| Error::malformed(&path, error))?;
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
