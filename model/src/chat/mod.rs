//! Conversations, and the templates that turn them into prompts.

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Tokenizer};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, or another role that the template knows.
    pub role: String,
    /// What is said. It is always text, never control tokens.
    pub content: String,
}

impl Message {
    /// A turn in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// The user's turn.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// The model's turn.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

/// What a template is told beside the messages.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ChatOptions {
    /// Ends the prompt by opening the assistant's turn. On by default.
    pub add_generation_prompt: bool,
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self { add_generation_prompt: true }
    }
}

/// A compiled Jinja chat template. It is `Send` and `Sync`.
#[derive(Debug)]
pub struct ChatTemplate {}

impl ChatTemplate {
    /// The ids of a conversation, as transformers' `apply_chat_template` gives them, except that only the template's
    /// own text can become control tokens. The template alone decides on BOS.
    pub fn encode(&self, _tokenizer: &Tokenizer, _messages: &[Message], _options: &ChatOptions) -> Result<Vec<u32>> {
        Err(Error::Template("not implemented yet".into()))
    }
}
