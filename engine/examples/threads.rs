//! Answers each prompt on a thread of its own, all in the same steps of the device:
//! `cargo run --release --example threads -- MODEL PROMPT..`

use std::thread;

use castiron::{Message, Model, Options, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, prompts @ ..] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("give a model and some prompts".into());
    };
    let model = Model::load(model, &Options::default())?;
    for (prompt, answer) in prompts.iter().zip(run(&model, prompts, &Settings::default())?) {
        println!("> {prompt}\n{answer}\n");
    }
    Ok(())
}

/// Gives the answers in the order of the prompts.
pub fn run(model: &Model, prompts: &[String], settings: &Settings) -> castiron::Result<Vec<String>> {
    thread::scope(|scope| {
        let start = |prompt| scope.spawn(move || model.chat(&[Message::user(prompt)], settings)?.text());
        let threads: Vec<_> = prompts.iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().expect("the library does not panic")).collect()
    })
}
