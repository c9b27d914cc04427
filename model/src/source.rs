//! The two formats that models come in.

use std::path::Path;

use crate::{Result, error::one_line, folder::Folder, gguf::Gguf, tensor::Tensors};

/// A model whose settings have been read.
pub(crate) enum Source {
    Gguf(Gguf),
    Folder(Folder),
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() { Folder::open(path).map(Self::Folder) } else { Gguf::open(path).map(Self::Gguf) }
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::Gguf(gguf) => gguf.metadata.path(),
            Self::Folder(folder) => &folder.path,
        }
    }

    pub fn model_name(&self) -> Result<String> {
        let stored: Option<String> = match self {
            Self::Gguf(gguf) => gguf.metadata.optional("general.name")?,
            Self::Folder(_) => None,
        };
        let path = self.path();
        Ok(one_line(
            stored.unwrap_or_else(|| path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()),
        ))
    }

    pub fn tensors(&self) -> Result<Tensors> {
        match self {
            Self::Gguf(gguf) => gguf.tensors(),
            Self::Folder(folder) => folder.tensors(),
        }
    }
}
