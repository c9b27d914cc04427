//! Model files, architectures, tokenizers and chat templates. Knows no backend.
//!
//! A [`ModelFile`] is cheap to open. Its graph and its [`Tokenizer`] are built by separate calls, which may run on
//! different threads.
//!
//! ```
//! use castiron_model::{ChatOptions, LoadOptions, Message, ModelFile};
//!
//! let model = ModelFile::open("../fixtures/llama/model.gguf")?;
//! let graph = model.graph(&LoadOptions::default())?;
//! assert_eq!(graph.node(graph.result()?).width, model.info().vocabulary_size);
//!
//! let tokenizer = model.tokenizer()?;
//! let prompt = match model.chat_template()? {
//!     Some(template) => template.encode(&tokenizer, &[Message::user("Hello")], &ChatOptions::default())?,
//!     None => tokenizer.encode_prompt("Hello")?,
//! };
//! assert!(tokenizer.decode(&prompt).contains("Hello"));
//! # Ok::<(), castiron_model::Error>(())
//! ```

mod architectures;
mod chat;
mod config;
mod error;
mod files;
mod folder;
mod gguf;
mod limits;
mod model_file;
mod quantize;
mod quantized;
mod reply;
mod sampling;
mod settings;
mod source;
mod tensor;
mod tokenizer;
mod vocabulary;

pub use chat::{ChatOptions, ChatTemplate, Content, Message, Tool, ToolCall};
pub use error::{Error, Result};
pub use limits::MAX_TEXT_BYTES;
pub use model_file::{LoadOptions, ModelFile, ModelInfo, TypeShare};
pub use quantize::mix_named;
pub use reply::{Event, Expected, ReplyReader};
pub use sampling::SamplingDefaults;
pub use tokenizer::{TextDecoder, Tokenizer};
pub use vocabulary::Vocabulary;
