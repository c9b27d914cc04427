//! Streams a reply: `cargo run --release --example stream -- MODEL PROMPT`

use std::io::{Write, stdout};

use castiron::{Message, Model, Options, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, prompt] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("give a model and a prompt".into());
    };
    let model = Model::load(model, &Options::default())?;
    for text in model.chat(&[Message::user(prompt)], &Settings::default())? {
        print!("{}", text?);
        stdout().flush()?;
    }
    println!();
    Ok(())
}
