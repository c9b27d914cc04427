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
    #[error("{}: {cause}", one_line(path.display()))]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// A file that is cut short, damaged or of another kind.
    #[error("{}: {problem}", one_line(path.display()))]
    Malformed {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong, and where.
        problem: String,
    },
    /// A sound model that needs something which is not implemented.
    #[error("{}: {feature} is not supported", one_line(path.display()))]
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
    pub(crate) fn io(path: &Path, cause: io::Error) -> Self {
        Self::Io { path: path.into(), cause }
    }

    pub(crate) fn malformed(path: &Path, problem: impl Display) -> Self {
        Self::Malformed { path: path.into(), problem: one_line(problem) }
    }

    pub(crate) fn unsupported(path: &Path, feature: impl Display) -> Self {
        Self::Unsupported { path: path.into(), feature: one_line(feature) }
    }

    pub(crate) fn tokenize(problem: impl Display) -> Self {
        Self::Tokenize(one_line(problem))
    }

    pub(crate) fn template(problem: impl Display) -> Self {
        Self::Template(one_line(problem))
    }
}

/// Text from a file, fit for a terminal or a log: all that would act on one, or reorder its line, is spelled as an
/// escape. Both ends of a long text are kept.
pub(crate) fn one_line(text: impl Display) -> String {
    let spell = |letter: char| match letter {
        '\n' | '\r' | '\t' => ' '.to_string(),
        '\0'..' ' | '\u{7f}'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
            letter.escape_default().to_string()
        }
        _ => letter.to_string(),
    };
    shortened(shortened(text.to_string()).chars().map(spell).collect())
}

fn shortened(mut text: String) -> String {
    const KEPT: usize = 150;
    if text.len() > 2 * KEPT {
        text.replace_range(text.floor_char_boundary(KEPT)..text.ceil_char_boundary(text.len() - KEPT), "…");
    }
    text
}
