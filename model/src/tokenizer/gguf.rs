//! A tokenizer from a GGUF file's vocabulary.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
};

use serde::de::DeserializeOwned;
use tokenizers::{
    Tokenizer as Pipeline,
    models::bpe::{BPE, BpeConfig, Merges, Vocab},
    normalizers::{NFC, Prepend, Replace},
    pipeline::{Model, Normalizer, NormalizerChain, PostProcessor, PreTokenizer},
    vocab::{AddedToken, AddedVocabulary},
};

use super::{END_TOKENS, Parts, pre_tokenizers::Family, shield::MARKER, spelling::SPACE_MARK};
use crate::{
    Error, Result,
    gguf::{Gguf, TOKENS},
    settings::Settings,
};

const TYPES: &str = "tokenizer.ggml.token_type";
const SCORES: &str = "tokenizer.ggml.scores";
const MERGES: &str = "tokenizer.ggml.merges";

// The values in `TYPES`.
const NORMAL: u8 = 1;
const UNKNOWN: u8 = 2;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;
const UNUSED: u8 = 5;

struct Token<'a> {
    id: u32,
    text: Cow<'a, str>,
    kind: u8,
}

/// How text is cut into the ordinary tokens.
enum Scheme {
    ByteLevel(Family),
    SentencePiece { space_prefix: bool },
}

pub(super) fn read(file: &Gguf) -> Result<Parts> {
    let settings = file.metadata.section("tokenizer.ggml")?;
    let scheme = Scheme::read(&settings)?;
    let tokens = read_tokens(file)?;
    let merges = match scheme {
        Scheme::ByteLevel(_) => read_merges(file)?,
        Scheme::SentencePiece { .. } => derive_merges(&tokens, &per_token(file, SCORES, tokens.len())?),
    };
    let pipeline = scheme.assemble(&tokens, merges);
    let pipeline = pipeline.map_err(|error| Error::malformed(settings.path(), format!("the vocabulary: {error}")))?;

    let (adds_bos, usual_bos, usual_eos) = match scheme {
        Scheme::ByteLevel(family) => (family.adds_bos, None, None),
        Scheme::SentencePiece { .. } => (true, Some(1), Some(2)),
    };
    let id = |role| file.token_id(role);
    let bos = match settings.optional("add_bos_token")?.unwrap_or(adds_bos) {
        true => Some(id("bos")?.or(usual_bos).ok_or_else(|| settings.missing("bos_token_id"))?),
        false => None,
    };
    let end_tokens = [id("eos")?.or(usual_eos), id("eot")?, id("eom")?].into_iter().flatten().collect();
    Ok(Parts { pipeline, bos, end_tokens })
}

impl Scheme {
    fn read(settings: &Settings) -> Result<Self> {
        settings.allow_only("remove_extra_whitespaces", &[false])?;
        match settings.required::<String>("model")?.as_str() {
            "gpt2" => {
                settings.allow_only("add_space_prefix", &[false])?;
                let family = Family::named(&settings.required::<String>("pre")?);
                family.map(Self::ByteLevel).ok_or_else(|| settings.unsupported("pre"))
            }
            "llama" => Ok(Self::SentencePiece { space_prefix: settings.optional("add_space_prefix")?.unwrap_or(true) }),
            _ => Err(settings.unsupported("model")),
        }
    }

    fn assemble(&self, tokens: &[Token], merges: Merges) -> tokenizers::Result<Pipeline> {
        let mut normalizers = vec![Normalizer::Replace(Replace::new(MARKER, "")?)];
        let mut config = BpeConfig::default();
        let pre_tokenizer = match self {
            Self::ByteLevel(family) => {
                normalizers.extend(family.composes.then_some(Normalizer::NFC(NFC)));
                config.byte_level = true;
                config.ignore_merges = family.whole_words;
                family.pre_tokenizer()?
            }
            Self::SentencePiece { space_prefix } => {
                normalizers.extend(space_prefix.then(|| Normalizer::Prepend(Prepend::new(SPACE_MARK.into()))));
                normalizers.push(Normalizer::Replace(Replace::new(" ", SPACE_MARK)?));
                config.byte_fallback = true;
                config.unk_token =
                    tokens.iter().find(|token| token.kind == UNKNOWN).map(|token| token.text.to_string());
                PreTokenizer::None
            }
        };
        let used = tokens.iter().filter(|token| token.kind != UNUSED && !token.text.is_empty());
        config.vocab = Vocab::with_capacity(tokens.len());
        config.vocab.extend(used.map(|token| (token.text.to_string(), token.id)));
        config.merges = merges;

        let mut added = AddedVocabulary::new();
        let id_of = |text: &str| config.vocab.get(text).copied();
        added.add_tokens(tokens.iter().filter_map(Token::added), tokens.len(), id_of, None::<&NormalizerChain>)?;
        let model = Model::BPE(BPE::from_config(config)?);
        let (framing, roles) = (PostProcessor::default(), BTreeMap::new());
        Ok(Pipeline::from_parts(added, normalizers, None, pre_tokenizer, model, framing, None, roles, None, None))
    }
}

impl Token<'_> {
    /// The token, if it is picked out of the text whole and not reached by merges.
    fn added(&self) -> Option<AddedToken> {
        let control = match self.kind {
            CONTROL | UNKNOWN => true,
            NORMAL | USER_DEFINED if END_TOKENS.contains(&&*self.text) => true,
            USER_DEFINED => false,
            _ => return None,
        };
        Some(AddedToken::from(&*self.text, control).normalized(false))
    }
}

fn read_tokens(file: &Gguf) -> Result<Vec<Token<'_>>> {
    let texts = file.strings(TOKENS)?;
    let kinds = if file.metadata.has(TYPES) { per_token(file, TYPES, texts.len())? } else { vec![NORMAL; texts.len()] };
    Ok((0..).zip(texts).zip(kinds).map(|((id, text), kind)| Token { id, text, kind }).collect())
}

fn per_token<T: DeserializeOwned>(file: &Gguf, key: &str, tokens: usize) -> Result<Vec<T>> {
    match file.numbers(key)? {
        numbers if numbers.len() == tokens => Ok(numbers),
        numbers => Err(file.metadata.invalid(key, format!("has {} entries for {tokens} tokens", numbers.len()))),
    }
}

fn read_merges(file: &Gguf) -> Result<Merges> {
    let split = |merge: &Cow<str>| match merge.split_once(' ') {
        Some((left, right)) => Ok((left.into(), right.into())),
        None => Err(file.metadata.invalid(MERGES, format!("{merge:?} is not two tokens"))),
    };
    file.strings(MERGES)?.iter().map(split).collect()
}

/// SentencePiece joins whichever neighbours form the best-scored token. As merges, that is every way to cut a token
/// into two others, in order of score. Longer parts win ties, as in transformers.
fn derive_merges(tokens: &[Token], scores: &[f32]) -> Merges {
    let normal = || tokens.iter().filter(|token| token.kind == NORMAL);
    let known: HashSet<&str> = normal().map(|token| &*token.text).collect();
    let mut merges = Vec::new();
    for token in normal() {
        let cuts = token.text.char_indices().skip(1).map(|(at, _)| token.text.split_at(at));
        let valid = cuts.filter(|(left, right)| known.contains(left) && known.contains(right));
        merges.extend(valid.map(|(left, right)| (scores[token.id as usize], left, right)));
    }
    merges.sort_by(|(score, left, right), (other_score, other_left, other_right)| {
        other_score.total_cmp(score).then((other_left.len(), other_right.len()).cmp(&(left.len(), right.len())))
    });
    merges.into_iter().map(|(_, left, right)| (left.into(), right.into())).collect()
}
