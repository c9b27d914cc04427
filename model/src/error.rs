//! Why a model could not be read or used.

use std::{
    fmt::Display,
    io,
    path::{Path, PathBuf},
};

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
    /// Tensors that do not fit together.
    #[error(transparent)]
    Graph(#[from] castiron_graph::Error),
}

impl Error {
    pub(crate) fn malformed(path: &Path, problem: impl Display) -> Self {
        Self::Malformed { path: path.into(), problem: one_line(problem) }
    }

    pub(crate) fn unsupported(path: &Path, feature: impl Display) -> Self {
        Self::Unsupported { path: path.into(), feature: one_line(feature) }
    }

    pub(crate) fn template(problem: impl Display) -> Self {
        Self::Template(one_line(problem))
    }
}

/// Messages quote files, and a damaged file can hold anything. Both ends of a long one are kept.
fn one_line(message: impl Display) -> String {
    const KEPT: usize = 150;
    let mut line = message.to_string().replace(char::is_control, " ");
    if line.len() > 2 * KEPT {
        line.replace_range(line.floor_char_boundary(KEPT)..line.ceil_char_boundary(line.len() - KEPT), "…");
    }
    line
}
