//! Lets the model call a function: `cargo run --release --example tool -- MODEL QUESTION`

use castiron::{Event, Message, Model, Options, Settings, Tool, ToolCall};
use serde_json::json;

/// A model may call tools without end.
const MAX_ROUNDS: usize = 4;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, question] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("give a model and a question".into());
    };
    run(&Model::load(model, &Options::default())?, question, &Settings::default())?;
    Ok(())
}

/// Gives the whole conversation.
pub fn run(model: &Model, question: &str, settings: &Settings) -> castiron::Result<Vec<Message>> {
    let parameters = json!({
        "type": "object",
        "properties": {"metal": {"type": "string", "description": "Its name in English"}},
        "required": ["metal"],
    });
    let mut chat = model.conversation();
    chat.options.tools.push(Tool::new("melting_point", "The temperature at which a metal melts", parameters));
    chat.push(Message::user(question));

    for _ in 0..MAX_ROUNDS {
        let mut results = Vec::new();
        for event in chat.reply(settings)?.events() {
            match event? {
                Event::Text(text) => print!("{text}"),
                Event::Thinking(text) => eprint!("{text}"),
                Event::ToolCall(call) => results.push(Message::tool(&call, result_of(&call))),
                _ => {}
            }
        }
        if results.is_empty() {
            break;
        }
        chat.messages_mut().extend(results);
    }
    println!();
    Ok(chat.messages())
}

/// The name and the arguments come from the model, so they may be anything.
fn result_of(call: &ToolCall) -> &'static str {
    match (call.name.as_str(), call.arguments["metal"].as_str().map(str::to_lowercase).as_deref()) {
        ("melting_point", Some("tin")) => "232 °C",
        ("melting_point", Some("iron")) => "1538 °C",
        ("melting_point", _) => "error: only tin and iron are known",
        _ => "error: there is no such tool",
    }
}
