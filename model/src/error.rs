//! Why a model could not be read or used.

use std::{io, path::PathBuf};

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be read or used. Each message is one line, its cause included.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system could not read a file.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// A file that is cut short, damaged or of another kind.
    #[error("{}: {problem}", path.display())]
    Malformed {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong, and where.
        problem: String,
    },
    /// A sound model that needs something which is not implemented.
    #[error("{}: {feature} is not supported", path.display())]
    Unsupported {
        /// The file or folder.
        path: PathBuf,
        /// The architecture, type or setting.
        feature: String,
    },
    /// Load options that cannot be met.
    #[error("{0}")]
    Options(String),
    /// Text that the tokenizer could not encode.
    #[error("cannot tokenize: {0}")]
    Tokenize(String),
    /// A chat template that does not parse, or that rejects the conversation.
    #[error("chat template: {0}")]
    Template(String),
}
