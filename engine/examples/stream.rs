//! Streams a reply: `cargo run --release --example stream -- MODEL PROMPT`

use std::{
    error::Error,
    io::{Write, stdout},
};

use castiron::{Message, Model, Options, Settings};

fn main() -> Result<(), Box<dyn Error>> {
    let [model, prompt] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("give a model and a prompt".into());
    };
    run(&Model::load(model, &Options::default())?, prompt, &Settings::default(), &mut stdout())
}

/// Writes each piece as it comes.
pub fn run(model: &Model, prompt: &str, settings: &Settings, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    for text in model.chat(&[Message::user(prompt)], settings)? {
        write!(out, "{}", text?)?;
        out.flush()?;
    }
    Ok(writeln!(out)?)
}
