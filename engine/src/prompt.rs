//! What a request starts from.

use std::fmt;

use castiron_graph::PAGE_POSITIONS;
use castiron_model::ReplyReader;

use crate::{
    ChatOptions, ChatTemplate, Constraint, Message, Result, Tokenizer,
    scheduler::{Marks, StopText, common_len},
};

/// The tokens that a request starts from, with any [`Constraint`] on what follows. Plain ids convert into one.
pub struct Prompt {
    pub(crate) tokens: Vec<u32>,
    pub(crate) marks: Marks,
    pub(crate) constraint: Option<Box<dyn Constraint>>,
    /// Knows how the reply marks its thinking and its calls.
    pub(crate) reader: ReplyReader,
    pub(crate) stop_text: Option<StopText>,
}

impl Prompt {
    /// A conversation. Beside its ids, this notes where its system prompt and its last turn end, so that the prefix cache
    /// can keep windows and recurrent state at those points, and how the template marks thinking and tool calls.
    pub fn chat(
        tokenizer: &Tokenizer,
        template: &ChatTemplate,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<Self> {
        let tokens = template.encode(tokenizer, messages, options)?;
        // A template that refuses these short conversations only loses the marks.
        let probe = |system: &[Message], add_generation_prompt| {
            let options = ChatOptions { add_generation_prompt, ..options.clone() };
            template.encode(tokenizer, &[system, &[Message::user(".")]].concat(), &options).unwrap_or_default()
        };
        let system = &messages[..messages.iter().take_while(|message| message.role == "system").count()];
        let (open, closed) = (probe(&[], options.add_generation_prompt), probe(&[], false));
        let shared = common_len(&tokens, &if system.is_empty() { closed.clone() } else { probe(system, false) });
        // Templates often write the opening of the assistant's turn differently once that turn is past.
        let turn = tokens.len().saturating_sub(open.len() - common_len(&open, &closed));
        let reader = template.reader(tokenizer, &tokens, options);
        Ok(Self { marks: Marks { shared: shared - shared % PAGE_POSITIONS, turn }, reader, ..tokens.into() })
    }

    /// Lets `constraint` say which tokens may follow.
    pub fn constrained(self, constraint: impl Constraint) -> Self {
        Self { constraint: Some(Box::new(constraint)), ..self }
    }

    /// Its ids.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self {
            marks: Marks { shared: 0, turn: tokens.len() },
            tokens,
            constraint: None,
            reader: ReplyReader::default(),
            stop_text: None,
        }
    }
}

impl fmt::Debug for Prompt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prompt").field("tokens", &self.tokens).finish_non_exhaustive()
    }
}
