//! What a token's name says about it. Files often mark these tokens wrongly, or leave some out.

use crate::{Result, gguf::TOKENS, source::Source};

/// The tokens that templates can name: the variable, and the role in GGUF's keys.
pub(super) const ROLES: [(&str, &str); 4] =
    [("bos_token", "bos"), ("eos_token", "eos"), ("unk_token", "unknown"), ("pad_token", "padding")];

/// Tokens that end a text or a turn, or that wait for a tool, wherever they exist.
const ENDS: &[&str] = &[
    "<|endoftext|>",
    "<|im_end|>",
    // Llama 3
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    // Gemma
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    // gpt-oss
    RETURN,
    "<|call|>",
];

/// It ends Phi's turn. Beside [`RETURN`] it only parts the thinking from the answer.
const END: &str = "<|end|>";
const RETURN: &str = "<|return|>";

/// Control tokens that frame thinking and tool calls inside a reply, which could not be read without them.
const FRAMES: &[&str] = &[
    // gpt-oss
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    END,
    // Gemma 4
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<tool_response|>",
    "<|\"|>",
    // Mistral
    "[THINK]",
    "[/THINK]",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    // Llama 3 and Phi-4
    "<|python_tag|>",
    "<|tool_call|>",
    "<|/tool_call|>",
];

/// The test for an end token, in a vocabulary that `has` some control tokens.
pub(super) fn ends(has: impl Fn(&str) -> bool) -> impl Fn(&str) -> bool {
    let end_ends = !has(RETURN);
    move |name| always_ends(name) || (name == END && end_ends)
}

pub(super) fn always_ends(name: &str) -> bool {
    ENDS.contains(&name)
}

pub(super) fn frames(name: &str) -> bool {
    FRAMES.contains(&name)
}

/// Whether a token that is matched whole is a control token, though its file does not say so.
pub(super) fn controls(name: &str) -> bool {
    let bracketed =
        [("<|", "|>"), ("<｜", "｜>")].iter().any(|(open, close)| name.starts_with(open) && name.ends_with(close));
    bracketed || always_ends(name) || frames(name) || name == "<start_of_turn>"
}

/// The variables of [`ROLES`] that a model defines, with their text.
pub(crate) fn named_tokens(source: &Source) -> Result<Vec<(&'static str, String)>> {
    let mut named = Vec::new();
    match source {
        Source::Gguf(file) => {
            let texts = file.strings(TOKENS)?;
            for (variable, role) in ROLES {
                named.extend(file.token_id(role)?.map(|id| (variable, texts[id as usize].to_string())));
            }
        }
        Source::Folder(folder) => {
            for (variable, _) in ROLES {
                named.extend(folder.special_token(variable)?.map(|text| (variable, text)));
            }
        }
    }
    Ok(named)
}
