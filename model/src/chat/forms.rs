//! The forms in which messages are put to a template. Templates differ in what they take, and do not declare it.

use serde_json::{Value, json};

use super::{Content, Message};
use crate::{Error, Result};

/// The names that templates and APIs have for a turn's thinking.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Stands for each part's text, and for a field beside it, in a trial rendering.
const PROBE_TEXT: &str = "castironProbeText";
const PROBE_FIELD: &str = "castironProbeField";

/// The messages as transformers passes them: the thinking goes under both names that templates look for.
pub(super) fn as_given(messages: &[Message]) -> Result<Vec<Message>> {
    let mut messages = messages.to_vec();
    for message in &mut messages {
        if let Some(reasoning) = REASONING.iter().find_map(|&name| message.fields.get(name)).cloned() {
            message.fields.entry("thinking").or_insert(reasoning.clone());
            message.fields.insert("reasoning_content".into(), reasoning);
        }
        for kind in parts_of(message).iter().filter_map(|part| part["type"].as_str()) {
            if ["image", "audio", "video", "file"].iter().any(|medium| kind.contains(medium)) {
                return Err(Error::template(format!("a part of the type {kind:?} is not supported; only text is")));
            }
        }
    }
    Ok(messages)
}

/// Turns lists of parts into text, unless `render` takes the text out of each part itself. A template that expects a
/// string seldom fails on a list: it drops it, or prints it with its brackets and keys.
pub(super) fn fit_parts(messages: &mut [Message], render: impl Fn(&[Message]) -> Result<String>) {
    if !messages.iter().any(|message| matches!(message.content, Some(Content::Parts(_)))) {
        return;
    }
    let (mut probe, mut count) = (messages.to_vec(), 0);
    for message in &mut probe {
        let Some(Content::Parts(parts)) = &mut message.content else { continue };
        for part in parts.iter_mut().filter(|part| part["text"].is_string()) {
            (part["text"], part[PROBE_FIELD]) = (PROBE_TEXT.into(), true.into());
            count += 1;
        }
    }
    if render(&probe)
        .is_ok_and(|text| count > 0 && text.matches(PROBE_TEXT).count() >= count && !text.contains(PROBE_FIELD))
    {
        return;
    }
    for message in messages.iter_mut().filter(|message| matches!(message.content, Some(Content::Parts(_)))) {
        let texts: Option<Vec<&str>> =
            parts_of(message).iter().map(|part| part["text"].as_str().or(part.as_str())).collect();
        // Any other list is data, such as a tool's result.
        let text = texts.map_or_else(|| json!(parts_of(message)).to_string(), |texts| texts.join("\n"));
        message.content = Some(Content::Text(text));
    }
}

/// Respells what OpenAI's API allows and many templates fail on: no content, and a call's arguments as JSON in a
/// string. `None` if there is nothing to respell.
pub(super) fn simplified(messages: &[Message]) -> Option<Vec<Message>> {
    let mut simple = messages.to_vec();
    for message in &mut simple {
        message.content.get_or_insert(Content::Text(String::new()));
        let calls = message.fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
            if let Some(object) = arguments.as_str().and_then(|text| serde_json::from_str(text).ok()) {
                *arguments = Value::Object(object);
            }
        }
    }
    (simple != messages).then_some(simple)
}

/// gpt-oss may think, say what it will do and then call a tool, but its template refuses a turn with all three. Drops
/// what was said in such turns. `None` if there are none.
pub(super) fn without_preambles(messages: &[Message]) -> Option<Vec<Message>> {
    let mut bare = messages.to_vec();
    let has_both =
        |message: &&mut Message| ["thinking", "tool_calls"].iter().all(|&key| message.fields.contains_key(key));
    bare.iter_mut().filter(has_both).for_each(|message| message.content = None);
    (bare != messages).then_some(bare)
}

fn parts_of(message: &Message) -> &[Value] {
    match &message.content {
        Some(Content::Parts(parts)) => parts,
        _ => &[],
    }
}
