//! What the user types: messages, commands and choices, and Ctrl-C.

use std::{
    io,
    path::PathBuf,
    process,
    sync::{Arc, Mutex, PoisonError},
};

use castiron::Canceller;
use rustyline::{Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers, error::ReadlineError};

use crate::{Result, terminal, text_file};

/// The status of a program that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

/// A line editor on a terminal, and plain lines from anything else.
pub struct Input {
    editor: DefaultEditor,
    history: Option<PathBuf>,
    /// What Ctrl-C ends.
    reply: Arc<Mutex<Option<Canceller>>>,
}

pub enum Typed {
    Text(String),
    /// Ctrl-C.
    Dropped,
    /// Ctrl-D, or the end of the file.
    End,
}

impl Input {
    pub fn new(history: Option<PathBuf>) -> Result<Self> {
        let mut editor = DefaultEditor::with_config(Config::builder().max_history_size(1000)?.build())?;
        for key in [KeyEvent(KeyCode::Enter, Modifiers::ALT), KeyEvent::ctrl('O')] {
            editor.bind_sequence(key, Cmd::Newline);
        }
        if let Some(path) = &history {
            match editor.load_history(path) {
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {}
                loaded => loaded.map_err(|error| format!("{}: {error}", path.display()))?,
            }
        }
        let reply = Arc::<Mutex<Option<Canceller>>>::default();
        let current = reply.clone();
        ctrlc::set_handler(move || match &*current.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(reply) => reply.cancel(),
            None if terminal::input_is_typed() => {}
            None => process::exit(INTERRUPTED),
        })?;
        Ok(Self { editor, history, reply })
    }

    /// Has Ctrl-C end this reply while `read` runs.
    pub fn interruptible<T>(&self, reply: Canceller, read: impl FnOnce() -> T) -> T {
        let set = |reply| *self.reply.lock().unwrap_or_else(PoisonError::into_inner) = reply;
        set(Some(reply));
        let result = read();
        set(None);
        result
    }

    /// A text that goes on for as long as its lines end with a backslash, and that the history keeps.
    pub fn text(&mut self, prompt: &str) -> Result<Typed> {
        let mut text = String::new();
        loop {
            match self.line(if text.is_empty() { prompt } else { ". " })? {
                Typed::Text(line) => text.push_str(&line),
                Typed::End if !text.is_empty() => break,
                other => return Ok(other),
            }
            if !text.ends_with('\\') {
                break;
            }
            text.replace_range(text.len() - 1.., "\n");
        }
        if let (true, Some(path)) = (self.editor.add_history_entry(&text)?, &self.history)
            && let Err(error) = self.editor.append_history(path)
        {
            terminal::fail(format_args!("{}: {error}", path.display()));
            self.history = None;
        }
        Ok(Typed::Text(text))
    }

    pub fn line(&mut self, prompt: &str) -> Result<Typed> {
        if !terminal::input_is_typed() {
            return Ok(text_file::next_line()?.map_or(Typed::End, Typed::Text));
        }
        match self.editor.readline(prompt) {
            Ok(line) => Ok(Typed::Text(line)),
            Err(ReadlineError::Interrupted) => Ok(Typed::Dropped),
            Err(ReadlineError::Eof) => Ok(Typed::End),
            Err(error) => Err(format!("standard input: {error}").into()),
        }
    }
}
