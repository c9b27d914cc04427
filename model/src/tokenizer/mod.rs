//! Text to token ids and back.

mod decoder;
mod document;
mod export;
mod folder;
mod gguf;
mod keys;
mod names;
mod pre_tokenizers;
mod shield;
mod spelling;
mod token_bytes;
mod words;

use std::{collections::BTreeMap, fmt, path::Path};

pub use decoder::TextDecoder;
use tokenizers::{EncodeOptions, Tokenizer as Pipeline};

pub(crate) use self::{export::export, names::named_tokens, shield::MARKER};
use self::{shield::Shield, token_bytes::TokenBytes};
use crate::{Error, Result, Vocabulary, source::Source};

/// A model's own tokenizer. It is `Send` and `Sync`.
pub struct Tokenizer {
    pipeline: Pipeline,
    shield: Shield,
    token_bytes: TokenBytes,
    controls: BTreeMap<u32, String>,
    bos: Option<u32>,
    end_tokens: Vec<u32>,
    named_tokens: Vec<(&'static str, String)>,
}

/// What each format's reader gives.
struct Parts {
    /// It matches control tokens before it normalizes, and its first normalizer deletes the shield's markers.
    pipeline: Pipeline,
    bos: Option<u32>,
    end_tokens: Vec<u32>,
}

impl Tokenizer {
    /// Reads only the tokenizer of a GGUF file or a Hugging Face folder, whatever its architecture.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Vocabulary::open(path.as_ref())?.tokenizer()
    }

    pub(crate) fn read(source: &Source) -> Result<Self> {
        let Parts { pipeline, bos, mut end_tokens } = match source {
            Source::Gguf(file) => gguf::read(file)?,
            Source::Folder(folder) => folder::read(folder)?,
        };
        let added = pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let controls: BTreeMap<_, _> =
            added.filter(|(_, token)| token.special).map(|(id, token)| (id, token.content)).collect();
        let names: Vec<String> = controls.values().cloned().collect();
        let ends = names::ends(|wanted| names.iter().any(|name| name == wanted));
        end_tokens.extend(controls.iter().filter(|(_, name)| ends(name)).map(|(&id, _)| id));
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let shield = Shield::new(names.iter().cloned());
        let (token_bytes, named_tokens) = (TokenBytes::new(&pipeline, &end_tokens), named_tokens(source)?);
        Ok(Self { pipeline, shield, token_bytes, controls, bos, end_tokens, named_tokens })
    }

    /// The ids of plain text, with no BOS. The names of control tokens stay text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with_controls(&self.protect(text))
    }

    /// The ids of text to be continued: [`bos`](Self::bos), then those of [`encode`](Self::encode).
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.bos.into_iter().chain(self.encode(text)?).collect())
    }

    /// The ids of trusted text, in which the names of control tokens stand for those tokens. Adds no BOS.
    pub fn encode_with_controls(&self, text: &str) -> Result<Vec<u32>> {
        let options = EncodeOptions::no_specials().without_padding().without_truncation();
        let encodings = self.pipeline.encode(text, &options).wait().map_err(Error::tokenize)?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// Text that [`encode_with_controls`](Self::encode_with_controls) reads as plain, wherever it is pasted.
    pub(crate) fn protect(&self, text: &str) -> String {
        self.shield.protect(text)
    }

    /// The token that every sequence starts with, if the model was trained with one.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The tokens that end a text or a turn.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The tokens that a [chat template](crate::ChatTemplate::new) can name, such as `bos_token`, with their text.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.named_tokens.iter().cloned()
    }

    /// What a token adds to the text, which may be part of a character. Empty for unknown ids and for control tokens,
    /// other than those that frame thinking and tool calls inside a reply.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.token_bytes.get(token)
    }

    /// The name of a control token, such as `<|im_start|>`. `None` for any other token.
    pub fn control_name(&self, token: u32) -> Option<&str> {
        self.controls.get(&token).map(String::as_str)
    }

    pub(crate) fn has_control(&self, name: &str) -> bool {
        self.controls.values().any(|control| control == name)
    }

    /// The control token of this name, or else the one token that is this text.
    pub(crate) fn token_named(&self, text: &str) -> Option<u32> {
        let control = self.controls.iter().find(|(_, name)| *name == text).map(|(&id, _)| id);
        control.or_else(|| self.token_bytes.find(text.as_bytes()))
    }

    /// The text of whole tokens, with U+FFFD for bytes that form no character.
    ///
    /// The tokens are taken to continue a text, so the space that SentencePiece puts before a first word is kept.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.token_bytes(token)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer")
            .field("bos", &self.bos)
            .field("end_tokens", &self.end_tokens)
            .finish_non_exhaustive()
    }
}
