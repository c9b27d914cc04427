//! The forms in which models write a tool's name and arguments.

use serde_json::{Deserializer, Map, Value};

pub(super) const MISTRAL: &str = "[TOOL_CALLS]";

/// A name and its arguments.
pub(super) type Call = (String, Map<String, Value>);

/// Reads what stands between a call's tags, given the functions on offer. `None` if any of it is malformed.
pub(super) type Parse = fn(&str, &[Value]) -> Option<Vec<Call>>;

/// Hermes's JSON, which Qwen used up to version 3, or the XML of Qwen3-Coder and Qwen3.5.
pub(super) fn qwen(text: &str, functions: &[Value]) -> Option<Vec<Call>> {
    if text.trim_start().starts_with('<') { xml(text, functions) } else { json(text, functions) }
}

/// `{"name": .., "arguments": {..}}`, which Llama writes with `parameters`. Several stand in a row or in a list.
pub(super) fn json(mut text: &str, _: &[Value]) -> Option<Vec<Call>> {
    let mut objects = Vec::new();
    while !text.is_empty() {
        let mut values = Deserializer::from_str(text).into_iter();
        match values.next()?.ok()? {
            Value::Array(list) => objects.extend(list),
            object => objects.push(object),
        }
        text = text[values.byte_offset()..].trim_start_matches(|letter: char| letter == ';' || letter.is_whitespace());
    }
    let call = |object: &Value| {
        let arguments = match object.get("arguments").or(object.get("parameters")) {
            Some(Value::String(text)) => arguments(text)?,
            Some(arguments) => arguments.as_object()?.clone(),
            None if object.as_object()?.len() == 1 => Map::new(),
            None => return None,
        };
        Some((object["name"].as_str()?.into(), arguments))
    };
    objects.iter().map(call).collect()
}

/// A JSON list, or `NAME[CALL_ID]ID[ARGS]{..}` with the opening tag before each further call.
pub(super) fn mistral(text: &str, functions: &[Value]) -> Option<Vec<Call>> {
    if text.trim_start().starts_with('[') {
        return json(text, functions);
    }
    let call = |text: &str| {
        let (head, rest) = text.split_once("[ARGS]")?;
        Some((head.split("[CALL_ID]").next()?.trim().into(), arguments(rest)?))
    };
    text.split(MISTRAL).map(call).collect()
}

pub(super) fn arguments(text: &str) -> Option<Map<String, Value>> {
    serde_json::from_str(text).ok()
}

/// Whether a text stops inside a JSON value, as it does if a closing tag was only part of a string.
pub(super) fn is_unfinished_json(text: &str) -> bool {
    serde_json::from_str::<Value>(text).is_err_and(|error| error.is_eof())
}

/// `<function=NAME><parameter=KEY>VALUE</parameter>..</function>`, with each tag on a line of its own.
fn xml(text: &str, functions: &[Value]) -> Option<Vec<Call>> {
    let (mut rest, mut calls) = (text.trim(), Vec::new());
    while !rest.is_empty() {
        let (name, mut body) = rest.strip_prefix("<function=")?.split_once('>')?;
        let function = functions.iter().find(|function| function["name"] == name).unwrap_or(&Value::Null);
        let mut arguments = Map::new();
        while let Some(parameter) = body.trim_start().strip_prefix("<parameter=") {
            let (key, parameter) = parameter.split_once('>')?;
            let (value, after) = split_at_parameter_end(parameter)?;
            let value = value.strip_prefix('\n').unwrap_or(value);
            let value = value.strip_suffix('\n').unwrap_or(value);
            arguments.insert(key.into(), typed(value, &function["parameters"]["properties"][key]));
            body = after;
        }
        rest = body.trim_start().strip_prefix("</function>")?.trim_start();
        calls.push((name.into(), arguments));
    }
    Some(calls)
}

/// Values are not escaped, so the closing tag counts only before another tag of the call.
fn split_at_parameter_end(text: &str) -> Option<(&str, &str)> {
    let mut splits = text.match_indices("</parameter>").map(|(at, tag)| (&text[..at], &text[at + tag.len()..]));
    splits.find(|(_, after)| ["<parameter=", "</function>"].iter().any(|tag| after.trim_start().starts_with(tag)))
}

/// Strings have no quotes there, so only the schema tells `"42"` from `42`.
fn typed(text: &str, schema: &Value) -> Value {
    let Some(value) = literal(text.trim()) else { return text.into() };
    let kind = match &value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if !number.is_f64() && allows(schema, "integer") => "integer",
        Value::Number(_) => "number",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
        Value::String(_) => return text.into(),
    };
    if allows(schema, kind) || !allows(schema, "string") { value } else { text.into() }
}

fn allows(schema: &Value, kind: &str) -> bool {
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == kind
        || list("type").any(|each| each == kind)
        || (kind == "string" && list("enum").any(Value::is_string))
        || list("anyOf").chain(list("oneOf")).any(|each| allows(each, kind))
}

/// JSON, or one of the words that Python prints for its constants.
pub(super) fn literal(text: &str) -> Option<Value> {
    match text {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        _ => serde_json::from_str(text).ok(),
    }
}
