//! Text to token ids and back.

mod decoder;
mod folder;
mod gguf;
mod pre_tokenizers;
mod shield;
mod spelling;

use std::{fmt, path::Path};

pub use decoder::TextDecoder;
use tokenizers::{EncodeOptions, Tokenizer as Pipeline, pipeline::Model};

use self::shield::Shield;
use crate::{Error, Result, source::Source};

/// Tokens that end a text or a turn wherever they exist. Many models' files name only one of the two that they use.
const END_TOKENS: [&str; 6] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>"];

/// A model's own tokenizer. It is `Send` and `Sync`.
pub struct Tokenizer {
    pipeline: Pipeline,
    shield: Shield,
    token_bytes: Vec<Vec<u8>>,
    bos: Option<u32>,
    end_tokens: Vec<u32>,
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
        Self::read(&Source::open(path.as_ref())?)
    }

    pub(crate) fn read(source: &Source) -> Result<Self> {
        let Parts { pipeline, bos, mut end_tokens } = match source {
            Source::Gguf(file) => gguf::read(file)?,
            Source::Folder(folder) => folder::read(folder)?,
        };
        let added = pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let controls: Vec<_> =
            added.filter(|(_, token)| token.special).map(|(id, token)| (id, token.content)).collect();
        end_tokens.extend(controls.iter().filter(|(_, name)| END_TOKENS.contains(&name.as_str())).map(|&(id, _)| id));
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let shield = Shield::new(controls.into_iter().map(|(_, name)| name));
        Ok(Self { token_bytes: token_bytes(&pipeline), pipeline, shield, bos, end_tokens })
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
        let encodings =
            self.pipeline.encode(text, &options).wait().map_err(|error| Error::Tokenize(error.to_string()))?;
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

    /// What a token adds to the text, which may be part of a character. Empty for control tokens and unknown ids.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.token_bytes.get(token as usize).map_or(&[], Vec::as_slice)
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

/// What each token adds to the text, by id.
fn token_bytes(pipeline: &Pipeline) -> Vec<Vec<u8>> {
    let byte_level = matches!(pipeline.get_model(), Model::BPE(model) if model.is_byte_level());
    let mut table = Vec::new();
    let mut set = |id: u32, bytes| {
        table.resize(table.len().max(id as usize + 1), Vec::new());
        table[id as usize] = bytes;
    };
    for (token, id) in pipeline.get_vocab(false) {
        set(
            id,
            if byte_level { spelling::byte_level(&token).unwrap_or_default() } else { spelling::sentencepiece(&token) },
        );
    }
    for (id, token) in pipeline.get_added_vocabulary().get_added_tokens_decoder() {
        match (token.special, byte_level) {
            (true, _) => set(id, Vec::new()),
            (false, true) => set(id, token.content.into_bytes()),
            (false, false) => set(id, spelling::sentencepiece(&token.content)),
        }
    }
    table
}
