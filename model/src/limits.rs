//! How much a file may hold, far above what any real model needs. `docs/limits.md` lists them for users.

use std::path::Path;

use crate::{Error, Result};

/// The most bytes in a prompt that a template renders, and in a model's file of settings.
pub const MAX_TEXT_BYTES: usize = 16 * MIB;

const MIB: usize = 1 << 20;

pub(crate) const SETTINGS: Limit = Limit { most: MAX_TEXT_BYTES, of: "bytes" };
/// What holds a vocabulary or lists every tensor: `tokenizer.json`, an index, or a GGUF file before its weights.
pub(crate) const TABLES: Limit = Limit { most: 128 * MIB, of: "bytes of metadata" };
pub(crate) const SHARD_HEADER: Limit = Limit { most: 32 * MIB, of: "bytes in its header" };
pub(crate) const KEYS: Limit = Limit { most: 1 << 16, of: "keys" };
pub(crate) const NAME: Limit = Limit { most: 1 << 10, of: "bytes in the name of a key or a tensor" };
pub(crate) const ARRAY: Limit = Limit { most: 1 << 23, of: "elements in an array" };
pub(crate) const TENSORS: Limit = Limit { most: 1 << 19, of: "tensors" };
pub(crate) const TOKEN: Limit = Limit { most: 1 << 12, of: "bytes in a token" };
/// The tokens that are picked out of a text whole.
pub(crate) const ADDED_TOKENS: Limit = Limit { most: 1 << 16, of: "added tokens" };
/// A text is searched for each length that they have.
pub(crate) const ADDED_TOKEN: Limit = Limit { most: 1 << 9, of: "bytes in an added token" };
/// Merges are derived from such a token in the square of its length.
pub(crate) const SCORED_TOKEN: Limit = Limit { most: 1 << 9, of: "bytes in a token without merges" };
pub(crate) const DERIVED_MERGES: Limit = Limit { most: 64 * MIB, of: "bytes of merges that follow from its scores" };
pub(crate) const TOKENIZER_STAGE: Limit =
    Limit { most: 16 << 10, of: "bytes in a normalizer, a pre-tokenizer or a post-processor" };
pub(crate) const TOKENIZER_STEPS: Limit = Limit { most: 32, of: "steps in its pre-tokenizer" };
pub(crate) const GROWTH: Limit = Limit { most: 256, of: "bytes that its normalizer may make of one" };

#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub most: usize,
    of: &'static str,
}

impl Limit {
    /// Gives `count` back, unless the file has too many.
    pub fn check(self, path: &Path, count: usize) -> Result<usize> {
        if count <= self.most {
            return Ok(count);
        }
        Err(Error::malformed(path, format!("it is past the limit of {} {}", self.most, self.of)))
    }

    /// Checks the bytes of each text.
    pub fn check_each(self, path: &Path, texts: impl Iterator<Item = impl AsRef<str>>) -> Result<()> {
        self.check(path, texts.map(|text| text.as_ref().len()).max().unwrap_or(0)).map(drop)
    }
}
