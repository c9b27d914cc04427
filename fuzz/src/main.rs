//! Edits of the fixtures, chosen by libFuzzer. Any result will do but a panic, a hang, much memory or an unfit message.

#![no_main]

mod chat;
mod folder;
mod gguf;
mod samples;
mod values;

use std::path::Path;

use arbitrary::Arbitrary;
use castiron_model::{ChatOptions, LoadOptions, Message, ModelFile, Result, Vocabulary};

const TEXT: &str = "a  café's 1234 <|im_end|> <s>\r\n🔥";

#[derive(Arbitrary, Debug)]
enum Input {
    Gguf(gguf::Case),
    Folder(folder::Case),
    Template(chat::Template),
    Reply(chat::Reply),
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Gguf(case) => case.run(),
    Input::Folder(case) => case.run(),
    Input::Template(case) => case.run(),
    Input::Reply(case) => case.run(),
});

/// An error must be one short line that no terminal acts on.
fn check<T>(result: Result<T>) -> Option<T> {
    let is_fit = |message: &str| message.len() < 1000 && !message.contains(char::is_control);
    result.inspect_err(|error| assert!(is_fit(&error.to_string()), "{:?}", error.to_string())).ok()
}

fn read_weights(path: &Path) -> Option<()> {
    let model = check(ModelFile::open(path))?;
    check(model.sampling_defaults());
    check(model.graph(&LoadOptions::default())).map(drop)
}

fn read_vocabulary(path: &Path) -> Option<()> {
    let vocabulary = check(Vocabulary::open(path))?;
    let tokenizer = check(vocabulary.tokenizer())?;
    tokenizer.decode(&check(tokenizer.encode_prompt(TEXT))?);
    let template = check(vocabulary.chat_template())??;
    check(template.encode(&tokenizer, &[Message::user(TEXT)], &ChatOptions::default())).map(drop)
}
