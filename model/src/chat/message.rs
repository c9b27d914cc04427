//! The turns of a conversation, and the tools that it may use.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Event;

/// One turn of a conversation. As JSON it has the form that transformers and OpenAI's API use.
///
/// All that it holds is text, and never becomes control tokens.
///
/// ```
/// use castiron_model::{Message, ToolCall};
/// use serde_json::json;
///
/// let call = ToolCall::new("call00001", "melting_point", json!({"metal": "tin"}));
/// let conversation = [
///     Message::user("When does tin melt?"),
///     Message::assistant("").with_reasoning("I should look it up.").with_tool_calls([&call]),
///     Message::tool(&call, "232 °C"),
/// ];
/// assert_eq!(json!(conversation)[2]["tool_call_id"], "call00001");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Map<String, Value>", into = "Map<String, Value>")]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, `tool`, or another role that the template knows.
    pub role: String,
    /// What is said. A turn that only calls tools may have nothing.
    pub content: Option<Content>,
    /// Whatever else the template reads, such as `tool_calls`, `reasoning_content` or `name`.
    pub fields: Map<String, Value>,
}

/// What a [`Message`] says.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Content {
    /// One text.
    Text(String),
    /// A list of parts such as `{"type": "text", "text": "Hello"}`. A template that takes no lists gets their texts,
    /// a line each.
    Parts(Vec<Value>),
}

/// A function that the model may ask to have called.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tool(Map<String, Value>);

/// The model's request to call a [`Tool`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// What ties the result to the call. Mistral's templates want nine letters and digits.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// An object.
    pub arguments: Value,
}

impl Message {
    /// A turn in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: Some(Content::Text(content.into())), fields: Map::new() }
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

    /// The result of a call.
    pub fn tool(call: &ToolCall, result: impl Into<String>) -> Self {
        Self::new("tool", result).with("tool_call_id", call.id.as_str()).with("name", call.name.as_str())
    }

    /// Adds what the model thought before it spoke. The template decides whether it is shown again.
    pub fn with_reasoning(self, reasoning: impl Into<String>) -> Self {
        self.with("reasoning_content", reasoning.into())
    }

    /// Adds the calls that the model made in this turn.
    pub fn with_tool_calls<'a>(self, calls: impl IntoIterator<Item = &'a ToolCall>) -> Self {
        self.with("tool_calls", Value::from_iter(calls.into_iter().map(Value::from)))
    }

    /// Adds a piece of a reply to this turn: to its text, its reasoning or its calls.
    pub fn append(&mut self, event: &Event) {
        match event {
            Event::Text(more) => match self.content.get_or_insert(Content::Text(String::new())) {
                Content::Text(text) => text.push_str(more),
                Content::Parts(parts) => parts.push(json!({"type": "text", "text": more})),
            },
            Event::Thinking(more) => match self.fields.entry("reasoning_content").or_insert(Value::Null) {
                Value::String(text) => text.push_str(more),
                other => *other = more.as_str().into(),
            },
            Event::ToolCall(call) => match self.fields.entry("tool_calls").or_insert(Value::Null) {
                Value::Array(calls) => calls.push(call.into()),
                other => *other = Value::from_iter([call]),
            },
        }
    }

    fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.fields.insert(field.into(), value.into());
        self
    }
}

impl TryFrom<Map<String, Value>> for Message {
    type Error = String;

    fn try_from(mut fields: Map<String, Value>) -> Result<Self, String> {
        fields.retain(|_, value| !value.is_null());
        let Some(Value::String(role)) = fields.shift_remove("role") else {
            return Err("a message needs a `role` that is a string".into());
        };
        let content = match fields.shift_remove("content") {
            Some(Value::String(text)) => Some(Content::Text(text)),
            Some(Value::Array(parts)) => Some(Content::Parts(parts)),
            // A tool's result is often given as it came.
            Some(result) if role == "tool" => Some(Content::Text(result.to_string())),
            None if role == "assistant" || fields.contains_key("tools") => None,
            _ => {
                return Err(format!(
                    "a message of the role {role:?} needs a `content` that is a string or a list of parts"
                ));
            }
        };
        Ok(Self { role, content, fields })
    }
}

impl From<Message> for Map<String, Value> {
    fn from(Message { role, content, fields }: Message) -> Self {
        let content = content.map(|content| match content {
            Content::Text(text) => ("content".into(), text.into()),
            Content::Parts(parts) => ("content".into(), parts.into()),
        });
        [("role".into(), role.into())].into_iter().chain(content).chain(fields).collect()
    }
}

impl Tool {
    /// A function whose `parameters` are the JSON schema of an object.
    pub fn new(name: &str, description: &str, parameters: Value) -> Self {
        let function = json!({"name": name, "description": description, "parameters": parameters});
        Self(Map::from_iter([("type".into(), "function".into()), ("function".into(), function)]))
    }
}

/// The form that it has among a message's `tool_calls`.
impl From<&ToolCall> for Value {
    fn from(ToolCall { id, name, arguments }: &ToolCall) -> Self {
        json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
    }
}

impl ToolCall {
    /// A call of the tool with this `name`.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: Value) -> Self {
        Self { id: id.into(), name: name.into(), arguments }
    }
}
