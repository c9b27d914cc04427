//! Text to token ids and back.

mod decoder;

pub use decoder::TextDecoder;

use crate::{Error, Result};

/// A model's own tokenizer. It is `Send` and `Sync`.
#[derive(Debug)]
pub struct Tokenizer {
    bos: Option<u32>,
    end_tokens: Vec<u32>,
}

impl Tokenizer {
    /// The ids of plain text, with no BOS. The names of control tokens stay text.
    pub fn encode(&self, _text: &str) -> Result<Vec<u32>> {
        Err(Error::Tokenize("not implemented yet".into()))
    }

    /// The ids of text to be continued: [`bos`](Self::bos), then those of [`encode`](Self::encode).
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.bos.into_iter().chain(self.encode(text)?).collect())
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
    pub fn token_bytes(&self, _token: u32) -> &[u8] {
        &[]
    }

    /// The text of whole tokens, with U+FFFD for bytes that form no character.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.token_bytes(token)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
