//! The part of a model's files that deals with text.

use std::{fmt, path::Path};

use crate::{ChatTemplate, Result, Tokenizer, folder::Folder, source::Source};

/// A GGUF file or a Hugging Face folder, opened for its text alone. It needs no weights and no known architecture.
pub struct Vocabulary(Source);

impl Vocabulary {
    /// Reads a GGUF file's metadata, or finds a folder's `tokenizer.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() { Folder::open_any(path).map(Source::Folder) } else { Source::open(path) }.map(Self)
    }

    /// Builds the tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::read(&self.0)
    }

    /// The model's chat template, if it has one.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        ChatTemplate::read(&self.0)
    }
}

impl fmt::Debug for Vocabulary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Vocabulary").field(&self.0.path()).finish()
    }
}
