//! How each family marks its thinking and its calls. A template writes past turns that way, so its source tells which.

use super::{calls, gemma};
use crate::Tokenizer;

/// What parts gpt-oss's reply into messages: `HEADER<|message|>BODY<|end|><|start|>HEADER..`.
pub(super) mod harmony {
    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Convention {
    /// Thinking and calls stand between tags.
    Tags {
        thinking: Option<&'static Thinking>,
        calls: Option<&'static Calls>,
    },
    Harmony,
}

#[derive(Debug)]
pub(crate) struct Thinking {
    pub open: &'static str,
    /// What follows `open`, and is not yet thinking.
    pub label: &'static str,
    pub close: &'static str,
}

#[derive(Debug)]
pub(crate) struct Calls {
    pub open: &'static str,
    /// Without one, calls go on to the end of the reply.
    pub close: Option<&'static str>,
    /// Whether a reply that starts as a JSON object may be a call too.
    pub may_be_bare: bool,
    pub(super) parse: calls::Parse,
}

const THINKING: &[Thinking] = &[
    Thinking { open: "<think>", label: "", close: "</think>" },
    Thinking { open: "<|channel>", label: "thought\n", close: "<channel|>" },
    Thinking { open: "[THINK]", label: "", close: "[/THINK]" },
];

/// Each with a text by which its templates are known.
const CALLS: &[(&str, Calls)] = &[
    ("<tool_call>", Calls { open: "<tool_call>", close: Some("</tool_call>"), may_be_bare: false, parse: calls::qwen }),
    (
        "<|tool_call>",
        Calls { open: "<|tool_call>", close: Some("<tool_call|>"), may_be_bare: false, parse: gemma::call },
    ),
    (calls::MISTRAL, Calls { open: calls::MISTRAL, close: None, may_be_bare: false, parse: calls::mistral }),
    ("<|start_header_id|>", Calls { open: "<|python_tag|>", close: None, may_be_bare: true, parse: calls::json }),
];

/// What a prompt has already written of the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Opening {
    Nothing,
    ThinkingBegun,
    ThinkingOver,
}

impl Convention {
    pub fn of(template: &str) -> Self {
        if template.contains(harmony::CHANNEL) && template.contains(harmony::MESSAGE) {
            return Self::Harmony;
        }
        Self::Tags {
            thinking: THINKING.iter().find(|tags| template.contains(tags.open) || template.contains(tags.close)),
            calls: CALLS.iter().find(|(sign, _)| template.contains(sign)).map(|(_, calls)| calls),
        }
    }

    pub(super) fn opening(self, tokenizer: &Tokenizer, prompt: &[u32]) -> Opening {
        /// Enough to spell any tag a byte at a time.
        const TAIL: usize = 32;

        let Self::Tags { thinking: Some(tags), .. } = self else { return Opening::Nothing };
        let spell = |&token: &u32| tokenizer.control_name(token).map_or(tokenizer.token_bytes(token), str::as_bytes);
        let tail: Vec<u8> = prompt[prompt.len().saturating_sub(TAIL)..].iter().flat_map(spell).copied().collect();
        let ends_with = |tag: &str| tail.trim_ascii_end().ends_with(tag.trim_end().as_bytes());
        if ends_with(&[tags.open, tags.label].concat()) {
            Opening::ThinkingBegun
        } else if ends_with(tags.close) {
            Opening::ThinkingOver
        } else {
            Opening::Nothing
        }
    }
}
