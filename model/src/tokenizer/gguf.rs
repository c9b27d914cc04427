//! A tokenizer from a GGUF file's vocabulary.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
    path::Path,
};

use serde::de::DeserializeOwned;
use tokenizers::{
    Tokenizer as Pipeline,
    models::bpe::{BPE, BpeConfig, Merges, Vocab},
    normalizers::{NFC, Prepend, Replace},
    piece_normalizers::{Metaspace, PrependScheme, WhitespaceMatch},
    pipeline::{Model, Normalizer, NormalizerChain, PieceNormalizer, PostProcessor, PreTokenizer},
    vocab::{AddedToken, AddedVocabulary},
};

use super::{
    Parts,
    keys::{self, CONTROL, MERGES, NORMAL, SCORES, TYPES, UNKNOWN, UNUSED, USER_DEFINED},
    names,
    pre_tokenizers::{Family, isolating},
    shield::MARKER,
    spelling::SPACE_MARK,
    words,
};
use crate::{
    Error, Result,
    gguf::{Gguf, TOKENS},
    limits,
    settings::Settings,
};

struct Token<'a> {
    id: u32,
    text: Cow<'a, str>,
    kind: i32,
    /// Whether it swallows the white space before it, and after it.
    strips: [bool; 2],
}

/// How text is cut into the ordinary tokens.
enum Scheme {
    ByteLevel(Family),
    SentencePiece(Prefix),
}

/// Where SentencePiece puts a space before a run of text.
#[derive(Clone, Copy)]
enum Prefix {
    Never,
    Always,
    /// Only if it starts with none, and perhaps only at the start of the sequence.
    WhereLacking(PrependScheme),
}

pub(super) fn read(file: &Gguf) -> Result<Parts> {
    let settings = &file.metadata;
    let model: String = settings.required(keys::MODEL)?;
    let scheme = Scheme::read(settings, &model)?;
    let mut tokens = read_tokens(file)?;
    mark_stripping(file, &model, &mut tokens)?;
    let merges = match model == keys::SENTENCEPIECE && file.array_length(MERGES).unwrap_or(0) == 0 {
        true => derive_merges(settings.path(), &tokens, &per_token(file, SCORES, tokens.len())?)?,
        false => read_merges(file)?,
    };
    let pipeline = scheme.assemble(&tokens, merges);
    let pipeline = pipeline.map_err(|error| Error::malformed(settings.path(), format!("the vocabulary: {error}")))?;

    let (usual_bos, usual_eos) = if model == keys::SENTENCEPIECE { (Some(1), Some(2)) } else { (None, None) };
    let adds_bos = match scheme {
        Scheme::ByteLevel(family) => settings.optional(keys::ADD_BOS)?.unwrap_or(family.adds_bos),
        // The first files of Gemma 4 deny it.
        Scheme::SentencePiece(_) => model == keys::GEMMA4 || settings.optional(keys::ADD_BOS)?.unwrap_or(true),
    };
    let id = |role| file.token_id(role);
    let bos = match adds_bos {
        true => Some(id("bos")?.or(usual_bos).ok_or_else(|| settings.missing("tokenizer.ggml.bos_token_id"))?),
        false => None,
    };
    let mut end_tokens = file.ids(keys::END_IDS)?;
    end_tokens.extend([id("eos")?.or(usual_eos), id("eot")?, id("eom")?].into_iter().flatten());
    Ok(Parts { pipeline, bos, end_tokens })
}

impl Scheme {
    fn read(settings: &Settings, model: &str) -> Result<Self> {
        settings.allow_only("tokenizer.ggml.remove_extra_whitespaces", &[false])?;
        settings.allow_only("tokenizer.ggml.normalizer.lowercase", &[false])?;
        match model {
            keys::BYTE_LEVEL => {
                settings.allow_only(keys::SPACE_PREFIX, &[false])?;
                let family = Family::named(&settings.required::<String>(keys::PRE)?);
                let family = family.ok_or_else(|| settings.unsupported(keys::PRE))?;
                Ok(Self::ByteLevel(Family {
                    composes: settings.optional(keys::NFC)?.unwrap_or(family.composes),
                    whole_words: settings.optional(keys::WHOLE_WORDS)?.unwrap_or(family.whole_words),
                    ..family
                }))
            }
            keys::SENTENCEPIECE | keys::GEMMA4 => {
                let has_prefix = settings.optional(keys::SPACE_PREFIX)?.unwrap_or(model == keys::SENTENCEPIECE);
                let scheme: Option<String> = settings.optional(keys::PREPEND_SCHEME)?;
                Ok(Self::SentencePiece(match (has_prefix, scheme.as_deref()) {
                    (false, _) | (_, Some("never")) => Prefix::Never,
                    (_, None) => Prefix::Always,
                    (_, Some("first")) => Prefix::WhereLacking(PrependScheme::First),
                    (_, Some("always")) => Prefix::WhereLacking(PrependScheme::Always),
                    _ => return Err(settings.unsupported(keys::PREPEND_SCHEME)),
                }))
            }
            _ => Err(settings.unsupported(keys::MODEL)),
        }
    }

    fn assemble(&self, tokens: &[Token], merges: Merges) -> tokenizers::Result<Pipeline> {
        let mut normalizers = vec![Normalizer::Replace(Replace::new(MARKER, "")?)];
        let (mut config, mut metaspace) = (BpeConfig::default(), None);
        // The default cache of words takes 2 MiB, which shows beside a small model.
        config.cache_capacity = 8192;
        let pre_tokenizer = match *self {
            Self::ByteLevel(family) => {
                normalizers.extend(family.composes.then_some(Normalizer::NFC(NFC)));
                config.byte_level = true;
                config.ignore_merges = family.whole_words;
                family.pre_tokenizer()?
            }
            Self::SentencePiece(prefix) => {
                match prefix {
                    Prefix::Never => {}
                    Prefix::Always => normalizers.push(Normalizer::Prepend(Prepend::new(SPACE_MARK.into()))),
                    Prefix::WhereLacking(scheme) => {
                        let step = Metaspace::new(SPACE_MARK.parse()?, scheme, WhitespaceMatch::OnlySpace);
                        metaspace = Some(PieceNormalizer::Metaspace(step));
                    }
                }
                normalizers.push(Normalizer::Replace(Replace::new(" ", SPACE_MARK)?));
                config.byte_fallback = true;
                config.unk_token =
                    tokens.iter().find(|token| token.kind == UNKNOWN).map(|token| token.text.to_string());
                let word = words::pattern(tokens.iter().map(|token| &*token.text));
                word.map_or(Ok(PreTokenizer::None), |word| isolating(&word))?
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
        Ok(Pipeline::from_parts(added, normalizers, metaspace, pre_tokenizer, model, framing, None, roles, None, None))
    }
}

impl Token<'_> {
    /// The token, if it is picked out of the text whole and not reached by merges.
    fn added(&self) -> Option<AddedToken> {
        let control = match self.kind {
            CONTROL | UNKNOWN => true,
            NORMAL if names::always_ends(&self.text) => true,
            USER_DEFINED => names::controls(&self.text),
            _ => return None,
        };
        Some(AddedToken::from(&*self.text, control).normalized(false).lstrip(self.strips[0]).rstrip(self.strips[1]))
    }
}

fn read_tokens(file: &Gguf) -> Result<Vec<Token<'_>>> {
    let (path, texts) = (file.metadata.path(), file.strings(TOKENS)?);
    limits::TOKEN.check_each(path, texts.iter())?;
    let kinds = if file.metadata.has(TYPES) { per_token(file, TYPES, texts.len())? } else { vec![NORMAL; texts.len()] };
    let added = texts.iter().zip(&kinds).filter(|(_, kind)| [CONTROL, UNKNOWN, USER_DEFINED].contains(kind));
    limits::ADDED_TOKENS.check(path, added.clone().count())?;
    limits::ADDED_TOKEN.check_each(path, added.map(|(text, _)| text))?;
    Ok((0..).zip(texts).zip(kinds).map(|((id, text), kind)| Token { id, text, kind, strips: [false; 2] }).collect())
}

fn mark_stripping(file: &Gguf, model: &str, tokens: &mut [Token]) -> Result<()> {
    for (side, key) in [keys::LEFT_STRIPPING_IDS, keys::RIGHT_STRIPPING_IDS].into_iter().enumerate() {
        for id in file.ids(key)? {
            let beyond = || file.metadata.invalid(key, format!("{id} is beyond the vocabulary"));
            tokens.get_mut(id as usize).ok_or_else(beyond)?.strips[side] = true;
        }
    }
    // Other writers' files do not say that Phi-3's tokens do, so llama.cpp goes by the model's name.
    let name = file.metadata.optional::<String>("general.name")?.unwrap_or_default().to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    if is_phi3 && model == keys::SENTENCEPIECE && !file.metadata.has(keys::RIGHT_STRIPPING_IDS) {
        for token in tokens {
            token.strips[1] = !["<unk>", "<s>", "<|endoftext|>"].contains(&&*token.text);
        }
    }
    Ok(())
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
fn derive_merges(path: &Path, tokens: &[Token], scores: &[f32]) -> Result<Merges> {
    let normal = || tokens.iter().filter(|token| token.kind == NORMAL);
    let known: HashSet<&str> = normal().map(|token| &*token.text).collect();
    let (mut merges, mut bytes) = (Vec::new(), 0);
    for token in normal() {
        let (length, before) = (limits::SCORED_TOKEN.check(path, token.text.len())?, merges.len());
        let cuts = token.text.char_indices().skip(1).map(|(at, _)| token.text.split_at(at));
        let valid = cuts.filter(|(left, right)| known.contains(left) && known.contains(right));
        merges.extend(valid.map(|(left, right)| (scores[token.id as usize], left, right)));
        bytes = limits::DERIVED_MERGES.check(path, bytes + (merges.len() - before) * length)?;
    }
    merges.sort_by(|(score, left, right), (other_score, other_left, other_right)| {
        other_score.total_cmp(score).then((other_left.len(), other_right.len()).cmp(&(left.len(), right.len())))
    });
    Ok(merges.into_iter().map(|(_, left, right)| (left.into(), right.into())).collect())
}
