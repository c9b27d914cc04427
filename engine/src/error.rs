//! Everything that can go wrong, each in one line.

use std::io;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be loaded or a request could not be served. Each message is one line, its cause included.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files, tokenizer or chat template.
    #[error(transparent)]
    Model(#[from] castiron_model::Error),
    /// The device, or the plan that runs on it.
    #[error(transparent)]
    Backend(#[from] castiron_graph::Error),
    /// An option or a setting that cannot be met.
    #[error("{0}")]
    Option(String),
    /// A device that is absent or unusable.
    #[error("cannot use {device}: {problem}")]
    Device {
        /// The one that was asked for.
        device: crate::DeviceChoice,
        /// Why, and what to do.
        problem: String,
    },
    /// A model that the hub could not supply.
    #[error("{model}: {problem}")]
    Hub {
        /// Its id.
        model: String,
        /// Why not.
        problem: String,
    },
    /// NVIDIA's compiler could not be installed.
    #[error("cannot install NVRTC: {0}")]
    Install(String),
    /// A request with no tokens.
    #[error("the prompt is empty")]
    EmptyPrompt,
    /// A prompt that the sequence cannot hold.
    #[error("the prompt has {tokens} tokens, but the context holds {context}; shorten it or use a longer context")]
    PromptTooLong {
        /// Its length, with any tokens before it.
        tokens: usize,
        /// The most that fit.
        context: usize,
    },
    /// A token id that the model does not have.
    #[error("token {token} is not in the vocabulary of {vocabulary}")]
    UnknownToken {
        /// The id.
        token: u32,
        /// The number of ids.
        vocabulary: usize,
    },
    /// A conversation for a model that only continues text.
    #[error("the model has no chat template; give it text to continue")]
    NoChatTemplate,
    /// A [`Grammar`](crate::Grammar) that is faulty, or too large to work with.
    #[error("cannot use the grammar: {0}")]
    Grammar(String),
    /// A [`Constraint`](crate::Constraint) failed, or allowed no token.
    #[error("the constraint on the reply failed: {0}")]
    Constraint(crate::ConstraintError),
    /// Logits that are NaN or infinite.
    #[error("the model's logits are not finite; its weights are probably damaged, so download it again")]
    NotFinite,
    /// The system refused something.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was tried.
        action: String,
        /// The system's error.
        cause: io::Error,
    },
    /// A thread of the model ended early, which is a bug.
    #[error("a thread of the model stopped unexpectedly")]
    Stopped,
}

impl Error {
    pub(crate) fn no_thread(cause: io::Error) -> Self {
        Self::Io { action: "start a thread".into(), cause }
    }
}
