//! What each token adds to the text.

use std::ops::Range;

use tokenizers::{Tokenizer as Pipeline, pipeline::Model};

use super::{names, spelling};

pub(super) struct TokenBytes {
    all: Vec<u8>,
    /// By id.
    ranges: Vec<Range<u32>>,
}

impl TokenBytes {
    /// `end_tokens` are sorted.
    pub fn new(pipeline: &Pipeline, end_tokens: &[u32]) -> Self {
        let byte_level = matches!(pipeline.get_model(), Model::BPE(model) if model.is_byte_level());
        let mut table = Self { all: Vec::new(), ranges: Vec::with_capacity(pipeline.get_vocab_size(true)) };
        for (token, id) in pipeline.get_vocab(false) {
            let bytes = if byte_level {
                spelling::byte_level(&token).unwrap_or_default()
            } else {
                spelling::sentencepiece(&token)
            };
            table.set(id, &bytes);
        }
        for (id, token) in pipeline.get_added_vocabulary().get_added_tokens_decoder() {
            let hidden = token.special && (!names::frames(&token.content) || end_tokens.binary_search(&id).is_ok());
            match (hidden, byte_level) {
                (true, _) => table.set(id, &[]),
                (false, true) => table.set(id, token.content.as_bytes()),
                (false, false) => table.set(id, &spelling::sentencepiece(&token.content)),
            }
        }
        table
    }

    /// Empty for an unknown id.
    pub fn get(&self, id: u32) -> &[u8] {
        self.ranges.get(id as usize).map_or(&[], |range| &self.all[range.start as usize..range.end as usize])
    }

    pub fn find(&self, bytes: &[u8]) -> Option<u32> {
        (0..self.ranges.len() as u32).find(|&id| self.get(id) == bytes)
    }

    fn set(&mut self, id: u32, bytes: &[u8]) {
        let start = self.all.len() as u32;
        self.all.extend_from_slice(bytes);
        self.ranges.resize(self.ranges.len().max(id as usize + 1), 0..0);
        self.ranges[id as usize] = start..self.all.len() as u32;
    }
}
