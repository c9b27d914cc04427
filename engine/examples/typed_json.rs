//! Reads an answer into a struct: `cargo run --release --example typed_json -- MODEL ALLOY`

use std::error::Error;

use castiron::{Grammar, Message, Model, Options, Settings};
use serde::Deserialize;
use serde_json::json;

/// What the model is asked for.
#[derive(Debug, Deserialize)]
pub struct Alloy {
    /// What it is made of.
    pub elements: Vec<String>,
    /// In degrees Celsius.
    pub melting_point: u16,
    /// Whether a magnet holds it.
    pub is_magnetic: bool,
}

fn main() -> Result<(), Box<dyn Error>> {
    let [model, name] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("give a model and the name of an alloy".into());
    };
    println!("{:#?}", run(&Model::load(model, &Options::default())?, name)?);
    Ok(())
}

/// Asks about one alloy.
pub fn run(model: &Model, name: &str) -> Result<Alloy, Box<dyn Error>> {
    // The `schemars` crate can derive this from the struct.
    let schema = json!({
        "type": "object",
        "properties": {
            "elements": {"type": "array", "items": {"type": "string", "pattern": "^[A-Za-z]{1,12}$"}, "maxItems": 4},
            "melting_point": {"type": "integer", "minimum": 0, "maximum": 4000},
            "is_magnetic": {"type": "boolean"},
        },
        "required": ["elements", "melting_point", "is_magnetic"],
        "additionalProperties": false,
    });
    let question = format!("Describe {name} in JSON: its elements, its melting point in °C and if it is magnetic.");
    let settings =
        Settings { grammar: Some(Grammar::JsonSchema(schema)), temperature: Some(0.0), ..Settings::default() };
    Ok(serde_json::from_str(&model.chat(&[Message::user(question)], &settings)?.text()?)?)
}
