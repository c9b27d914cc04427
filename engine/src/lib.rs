//! Fast inference for quantized language models.
//!
//! ```no_run
//! use castiron::{Message, Model, Options, Settings};
//!
//! let model = Model::load("model.gguf", &Options::default())?;
//! for text in model.chat(&[Message::user("Why season a skillet?")], &Settings::default())? {
//!     print!("{}", text?);
//! }
//! # Ok::<(), castiron::Error>(())
//! ```
//!
//! A [`Model`] may be cloned and used from any thread; requests that run at the same time share the device's steps.
//! A [`Conversation`] remembers its turns. [`Settings`] says how tokens are chosen, and a [`Grammar`] or a
//! [`Constraint`] which may be. [`Reply::events`] gives the thinking and the tool calls beside the answer.
//! Below the text API, a [`Sequence`] takes token ids and gives ids or logits.

mod constraint;
mod conversation;
pub mod cuda;
mod device;
mod environment;
mod error;
mod events;
mod gpus;
mod grammar;
pub mod hip;
#[cfg(feature = "hub")]
mod hub;
mod inspect;
mod model;
mod options;
mod placement;
mod prompt;
mod quantize;
mod ranks;
mod reply;
mod request;
mod scheduler;
mod sequence;
mod settings;
mod setup;
mod sizing;
mod source;
#[cfg(feature = "stream")]
mod stream;
mod tokens;
mod worker;

pub use castiron_cpu::InstructionSet;
pub use castiron_graph::{self as graph, CacheType, Choice, WeightType};
pub use castiron_model::{
    ChatOptions, ChatTemplate, Content, Event, MAX_TEXT_BYTES, Message, ModelInfo, SamplingDefaults, Tokenizer, Tool,
    ToolCall, TypeShare, Vocabulary, mix_named,
};
pub use constraint::{Constraint, ConstraintError};
pub use conversation::Conversation;
pub use device::{Device, DeviceChoice, Listing, devices};
pub use error::{Error, Result};
pub use grammar::Grammar;
pub use inspect::{Inspection, inspect};
pub use model::Model;
pub use options::Options;
pub use placement::{Placement, Share};
pub use prompt::Prompt;
pub use quantize::quantize;
pub use ranks::{Ranks, follow};
pub use reply::{Events, Reply};
pub use request::Canceller;
pub use sequence::Sequence;
pub use settings::Settings;
pub use sizing::MemoryNeeded;
pub use source::{Progress, Stage, load_graph, open_vocabulary};
#[cfg(feature = "stream")]
pub use stream::Streaming;
pub use tokens::{Finish, Timings, Tokens};
