//! `tokenizer.json`, checked and in its canonical form.

use std::{mem, path::Path};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{names, shield::MARKER, words};
use crate::{Error, Result, files, limits};

/// Tables are indexed by id, so one that lies far beyond the number of tokens must not be believed.
const MOST_UNUSED_IDS: usize = 1 << 18;

/// Its first normalizer is the shield's.
pub(super) struct Document {
    /// With an empty list of merges: as values, they would take most of a load's memory.
    pub value: Value,
    pub merges: Vec<Merge>,
}

#[derive(Deserialize, Serialize)]
#[serde(try_from = "Spelling")]
pub(super) struct Merge(pub Box<str>, pub Box<str>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a merge is not two tokens")]
enum Spelling {
    Pair(Box<str>, Box<str>),
    Joined(String),
}

impl TryFrom<Spelling> for Merge {
    type Error = String;

    fn try_from(spelling: Spelling) -> Result<Self, String> {
        match spelling {
            Spelling::Pair(left, right) => Ok(Self(left, right)),
            Spelling::Joined(text) => match text.split_once(' ') {
                Some((left, right)) => Ok(Self(left.into(), right.into())),
                None => Err(format!("the merge {text:?} is not two tokens")),
            },
        }
    }
}

#[derive(Deserialize, Serialize)]
struct File {
    model: Model,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize, Serialize)]
struct Model {
    merges: Option<Vec<Merge>>,
    vocab: Value,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        let File { model: Model { merges, vocab, rest: mut model }, mut rest } =
            files::read_json(path, limits::TABLES)?;
        model.insert("vocab".into(), vocab);
        model.extend(merges.is_some().then(|| ("merges".into(), json!([]))));
        rest.insert("model".into(), model.into());
        let mut value = Value::Object(rest);
        let stages = ["normalizer", "pre_tokenizer", "post_processor"].map(|stage| value[stage].to_string());
        limits::TOKENIZER_STAGE.check_each(path, stages.iter())?;
        tokenizers::canonicalize_value(&mut value).map_err(|error| Error::malformed(path, error))?;
        let Some(mut merges) = merges.filter(|_| value["model"]["type"] == "BPE") else {
            return Err(Error::unsupported(path, format!("a tokenizer of type {}", value["model"]["type"])));
        };
        // Some files keep the first line of `merges.txt`.
        merges.retain(|merge| &*merge.0 != "#version:");
        check_tokens(path, &value)?;
        check_steps(path, &value)?;
        prepare_for_shield(&mut value);
        // Text comes back from the tokens' bytes, and nothing is padded or cut.
        ["decoder", "padding", "truncation"].into_iter().for_each(|unused| value[unused] = Value::Null);
        Ok(Self { value, merges })
    }

    /// Adds a last step to SentencePiece's pre-tokenizer, which cuts [`words`].
    pub fn with_words(mut self) -> Self {
        let tokens = self.value["model"]["vocab"].as_object().into_iter().flat_map(Map::keys).map(String::as_str);
        if let Some(word) = is_sentencepiece(&self.value).then(|| words::pattern(tokens)).flatten() {
            let pattern = json!({"Regex": {"pattern": word, "syntax": "fancy_regex"}});
            let cut = json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false});
            let all = json!([steps(&self.value["pre_tokenizer"], "pretokenizers"), vec![&cut]].concat());
            self.value["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": all});
        }
        self
    }

    /// The file's text. This is given up for it, so that the two are not both held while the text is read again.
    pub fn into_text(self) -> serde_json::Result<String> {
        let fields = |value: &mut Value| value.as_object_mut().map(mem::take).unwrap_or_default();
        let mut rest = fields(&mut { self.value });
        let mut model = fields(&mut rest.remove("model").unwrap_or_default());
        model.remove("merges");
        let vocab = model.remove("vocab").unwrap_or_default();
        serde_json::to_string(&File { model: Model { merges: Some(self.merges), vocab, rest: model }, rest })
    }
}

/// Whether it merges letters, falls back on bytes, and takes a whole text as one word.
pub(super) fn is_sentencepiece(document: &Value) -> bool {
    let model = &document["model"];
    let is_set = |key: &&str| model[key] == true || model[key].as_str().is_some_and(|text| !text.is_empty());
    // Gemma splits at spaces when they have all become marks, which does nothing.
    let is_idle = |step: &&Value| step["type"] == "Split" && step["pattern"]["String"] == " ";
    is_set(&"byte_fallback")
        && !["byte_level", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"].iter().any(is_set)
        && steps(&document["pre_tokenizer"], "pretokenizers").iter().all(is_idle)
}

fn check_tokens(path: &Path, document: &Value) -> Result<()> {
    let Some(vocabulary) = document["model"]["vocab"].as_object() else {
        return Err(Error::malformed(path, "it has no vocabulary"));
    };
    let added = document["added_tokens"].as_array().map_or(&[][..], Vec::as_slice);
    limits::ADDED_TOKENS.check(path, added.len())?;
    limits::ADDED_TOKEN.check_each(path, added.iter().filter_map(|token| token["content"].as_str()))?;
    limits::TOKEN.check_each(path, vocabulary.keys())?;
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
