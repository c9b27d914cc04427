//! Model files, architectures, tokenizers and chat templates. Knows no backend.
//!
//! A [`ModelFile`] is cheap to open. Its graph and its [`Tokenizer`] are built by separate calls, which may run on
//! different threads.

mod chat;
mod error;
mod model_file;
mod tokenizer;

pub use chat::{ChatOptions, ChatTemplate, Message};
pub use error::{Error, Result};
pub use model_file::{LoadOptions, ModelFile, ModelInfo};
pub use tokenizer::{TextDecoder, Tokenizer};
