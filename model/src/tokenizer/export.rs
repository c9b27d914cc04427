//! A folder's tokenizer, chat templates and sampling defaults as GGUF metadata.

use std::{collections::HashMap, path::Path};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    document::{Document, Merge, is_sentencepiece, steps},
    folder::{self, FILE},
    keys::{self, BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED},
    names,
    pre_tokenizers::{DIGIT, Family},
    spelling::{self, SPACE_MARK},
};
use crate::{
    Error, Result, SamplingDefaults, chat,
    folder::Folder,
    gguf::{Field, TOKENS},
};

/// The parts of a canonical `tokenizer.json` that hold tokens.
#[derive(Deserialize)]
struct Definition<'a> {
    #[serde(borrow)]
    model: Model<'a>,
    #[serde(default)]
    added_tokens: Vec<Added<'a>>,
}

#[derive(Deserialize)]
struct Model<'a> {
    #[serde(borrow)]
    vocab: HashMap<&'a str, u32>,
}

#[derive(Deserialize)]
struct Added<'a> {
    content: &'a str,
    special: bool,
    lstrip: bool,
    rstrip: bool,
    single_word: bool,
}

/// The keys, with the vocabulary padded to the model's `vocabulary_size`.
pub(crate) fn export(folder: &Folder, vocabulary_size: usize) -> Result<Vec<(String, Field)>> {
    let path = folder.path.join(FILE);
    let parts = folder::read(folder)?;
    let Document { value: document, merges } = Document::read(&path)?;
    let definition = Definition::deserialize(&document).map_err(|error| Error::malformed(&path, error))?;
    let id_of = |text: &str| parts.pipeline.token_to_id(text);
    let byte_level = document["model"]["byte_level"] == true;

    let (texts, mut kinds) = definition.tokens(&path, vocabulary_size, byte_level, id_of)?;
    let unknown = folder.special_token("unk_token")?.and_then(|text| id_of(&text)).filter(|_| !byte_level);
    if let Some(kind) = unknown.and_then(|id| kinds.get_mut(id as usize)) {
        *kind = UNKNOWN;
    }
    let mut fields = if byte_level {
        byte_level_scheme(&path, &document)?
    } else {
        let mut fields = sentencepiece_scheme(&path, &document)?;
        fields.push((keys::SCORES, definition.scores(&merges, vocabulary_size).into()));
        fields
    };
    let merges = merges.iter().map(|Merge(left, right)| format!("{left} {right}"));
    fields.extend([
        (keys::MERGES, Vec::from_iter(merges).into()),
        (keys::TYPES, kinds.into()),
        (keys::ADD_BOS, parts.bos.is_some().into()),
    ]);
    let stripping = |strips: fn(&Added) -> bool| {
        Vec::from_iter(
            definition.added_tokens.iter().filter(|token| strips(token)).filter_map(|token| id_of(token.content)),
        )
    };
    for (key, ids) in [
        (keys::LEFT_STRIPPING_IDS, stripping(|token| token.lstrip)),
        (keys::RIGHT_STRIPPING_IDS, stripping(|token| token.rstrip)),
    ] {
        fields.extend((!ids.is_empty()).then(|| (key, ids.into())));
    }

    let mut roles = Vec::from_iter(parts.bos.map(|id| ("bos", id)));
    for (variable, role) in names::ROLES.into_iter().filter(|&(_, role)| role != "bos" || parts.bos.is_none()) {
        roles.extend(folder.special_token(variable)?.and_then(|text| id_of(&text)).map(|id| (role, id)));
    }
    let eos = roles.iter().find(|(role, _)| *role == "eos").map(|&(_, id)| id);
    let unnamed = |&id: &u32| Some(id) != eos && texts.get(id as usize).is_some_and(|text| !names::always_ends(text));
    let mut other_ends = Vec::from_iter(parts.end_tokens.iter().copied().filter(unnamed));
    other_ends.sort_unstable();
    other_ends.dedup();
    // llama.cpp reads only these two.
    roles.extend(["eot", "eom"].into_iter().zip(other_ends.iter().copied()));
    fields.extend((other_ends.len() > 2).then(|| (keys::END_IDS, other_ends.into())));
    fields.push((TOKENS, texts.into()));

    let fields = fields.into_iter().map(|(key, field)| (key.to_string(), field));
    let roles = roles.into_iter().map(|(role, id)| (format!("tokenizer.ggml.{role}_token_id"), id.into()));
    Ok(fields.chain(roles).chain(chat::export(folder)?).chain(SamplingDefaults::of_folder(folder)?.export()).collect())
}

impl Definition<'_> {
    /// The text and the type of each id.
    fn tokens(
        &self,
        path: &Path,
        count: usize,
        byte_level: bool,
        id_of: impl Fn(&str) -> Option<u32>,
    ) -> Result<(Vec<String>, Vec<i32>)> {
        let mut tokens = Vec::from_iter((0..count).map(|id| (format!("[PAD{id}]"), UNUSED)));
        for (&text, &id) in &self.model.vocab {
            let beyond =
                || Error::malformed(path, format!("{text:?} has the id {id}, but the model has {count} tokens"));
            let kind = if !byte_level && spelling::escaped_byte(text).is_some() { BYTE } else { NORMAL };
            *tokens.get_mut(id as usize).ok_or_else(beyond)? = (text.into(), kind);
        }
        for added in &self.added_tokens {
            if added.single_word {
                return Err(unsupported(path, "single_word, of the token", &added.content.into()));
            }
            // Gemma's text models leave out the image tokens that their tokenizer has.
            let Some(token) = id_of(added.content).and_then(|id| tokens.get_mut(id as usize)) else { continue };
            let kind = match added.content {
                _ if added.special => CONTROL,
                // Text has spaces where these have marks, so only merges reach them.
                text if token.1 == NORMAL && !byte_level && text.contains(SPACE_MARK) => NORMAL,
                _ => USER_DEFINED,
            };
            *token = (added.content.into(), kind);
        }
        Ok(tokens.into_iter().unzip())
    }

    /// llama.cpp joins the pair that makes the best-scored token, so a token scores as its first merge ranks.
    fn scores(&self, merges: &[Merge], count: usize) -> Vec<f32> {
        let mut scores = vec![-1e9; count];
        for (rank, Merge(left, right)) in merges.iter().enumerate().rev() {
            if let Some(&id) = self.model.vocab.get(&*format!("{left}{right}")) {
                scores[id as usize] = -(rank as f32);
            }
        }
        scores
    }
}

type Fields = Vec<(&'static str, Field)>;

fn byte_level_scheme(path: &Path, document: &Value) -> Result<Fields> {
    let composes = match steps(&document["normalizer"], "normalizers")[..] {
        [_shield] => false,
        [_shield, only] if only["type"] == "NFC" => true,
        _ => return Err(unsupported_normalizer(path, document)),
    };
    if !document["piece_normalizer"].is_null() {
        return Err(unsupported(path, "the pre-tokenizer", &document["piece_normalizer"]));
    }
    let whole_words = document["model"]["ignore_merges"] == true;
    let patterns: Option<Vec<_>> =
        steps(&document["pre_tokenizer"], "pretokenizers").into_iter().map(pattern).collect();
    let family = patterns.and_then(|patterns| Family::with_patterns(&patterns, whole_words));
    let family = family.ok_or_else(|| unsupported(path, "the pre-tokenizer", &document["pre_tokenizer"]))?;

    let mut fields = vec![(keys::MODEL, keys::BYTE_LEVEL.into()), (keys::PRE, family.names[0].into())];
    fields.extend((composes || family.composes).then(|| (keys::NFC, composes.into())));
    fields.extend((whole_words != family.whole_words).then(|| (keys::WHOLE_WORDS, whole_words.into())));
    Ok(fields)
}

/// The pattern whose matches a step of a pre-tokenizer makes into words.
fn pattern(step: &Value) -> Option<&str> {
    if step["type"] == "Digits" {
        return (step["individual_digits"] == true).then_some(DIGIT);
    }
    // Keeping only the matches comes to the same for the known patterns, which match every character.
    let isolates = matches!(
        (step["behavior"].as_str(), step["invert"] == true),
        (None | Some("Isolated"), false) | (Some("Removed"), true)
    );
    step["pattern"]["Regex"]["pattern"].as_str().filter(|_| step["type"] == "Split" && isolates)
}

fn sentencepiece_scheme(path: &Path, document: &Value) -> Result<Fields> {
    let model = &document["model"];
    if !is_sentencepiece(document) {
        return Err(Error::unsupported(path, "in GGUF, a BPE that is neither byte-level nor SentencePiece's"));
    }
    let marks_spaces = json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK});
    let prepends = json!({"type": "Prepend", "prepend": SPACE_MARK});
    let metaspace = &document["piece_normalizer"];
    let is_usual = metaspace["replacement"] == SPACE_MARK && metaspace["whitespace_match"] == "only_space";
    let (prefix, scheme) = match (&steps(&document["normalizer"], "normalizers")[1..], metaspace["prepend"].as_str()) {
        ([only], None) if **only == marks_spaces => (false, None),
        ([first, second], None) if **first == prepends && **second == marks_spaces => (true, None),
        ([], Some(scheme)) if is_usual => (scheme != "never", Some(scheme)),
        _ => return Err(unsupported_normalizer(path, document)),
    };
    let is_gemma4 = !prefix && model["vocab"].get("<|turn>").is_some();
    let mut fields = vec![
        (keys::MODEL, if is_gemma4 { keys::GEMMA4 } else { keys::SENTENCEPIECE }.into()),
        (keys::SPACE_PREFIX, prefix.into()),
    ];
    fields.extend(scheme.map(|scheme| (keys::PREPEND_SCHEME, scheme.into())));
    Ok(fields)
}

fn unsupported_normalizer(path: &Path, document: &Value) -> Error {
    unsupported(path, "the normalizer", &json!(steps(&document["normalizer"], "normalizers")[1..]))
}

fn unsupported(path: &Path, part: &str, definition: &Value) -> Error {
    Error::unsupported(path, format!("in GGUF, {part} {definition}"))
}

#[cfg(test)]
mod tests {
    use std::{fs, path::PathBuf};

    use super::*;
    use crate::gguf::Gguf;

    fn fixture(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
    }

    /// The keys for the `llama` fixture, with some text of its `tokenizer.json` replaced.
    fn export_with(old: &str, new: &str) -> Result<HashMap<String, Field>> {
        let copy = tempfile::tempdir().unwrap();
        let definition = fs::read_to_string(fixture("llama/hf").join(FILE)).unwrap();
        assert!(definition.contains(old));
        fs::write(copy.path().join(FILE), definition.replace(old, new)).unwrap();
        fs::write(copy.path().join("config.json"), "{}").unwrap();
        Ok(export(&Folder::open(copy.path())?, 322)?.into_iter().collect())
    }

    #[test]
    fn the_vocabulary_is_the_one_that_llama_cpp_converts() {
        for name in ["llama", "llama-spm"] {
            let file = Gguf::open(&fixture(name).join("model.gguf")).unwrap();
            let tokens = Vec::from_iter(file.strings(TOKENS).unwrap().into_iter().map(String::from));
            let folder = Folder::open(&fixture(name).join("hf")).unwrap();
            let fields = HashMap::<_, _>::from_iter(export(&folder, tokens.len()).unwrap());
            assert_eq!(fields[TOKENS], tokens.into());
            assert_eq!(fields[keys::TYPES], file.numbers::<i32>(keys::TYPES).unwrap().into());
            assert_eq!(fields[keys::MODEL], file.metadata.required::<String>(keys::MODEL).unwrap().into());
            assert_eq!(fields["tokenizer.ggml.bos_token_id"], file.token_id("bos").unwrap().unwrap().into());
        }
    }

    #[test]
    fn the_pre_tokenizer_is_named_by_its_definition() {
        assert_eq!(export_with("{1,3}", "{1,3}").unwrap()[keys::PRE], "llama-bpe".into());
        assert_eq!(
            export_with("\"ignore_merges\": true", "\"ignore_merges\": false").unwrap()[keys::PRE],
            "dbrx".into()
        );
        let qwen = export_with("{1,3}", "").unwrap();
        assert_eq!(qwen[keys::PRE], "qwen2".into());
        assert_eq!((&qwen[keys::NFC], &qwen[keys::WHOLE_WORDS]), (&false.into(), &true.into()));
        let unknown = export_with("{1,3}", "{1,4}").unwrap_err().to_string();
        assert!(unknown.contains("the pre-tokenizer") && unknown.contains("not supported"), "{unknown}");
    }
}
