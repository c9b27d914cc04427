//! The command, as a user runs it, on the tiny models.

mod bad_input;
mod batch;
mod chat;
#[cfg(target_os = "linux")]
mod hip;
#[cfg(feature = "hub")]
mod hub;
mod measure;
mod quantize;
#[cfg(target_os = "linux")]
mod ranks;
mod run;
#[cfg(target_os = "linux")]
mod setup;
mod structured;
mod text;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use serde_json::Value;
use tempfile::NamedTempFile;

const MODEL: &str = "llama/model.gguf";

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures")
}

/// What transformers gives for a case of [`MODEL`].
fn expected(case: &str) -> Value {
    serde_json::from_slice::<Value>(&fs::read(fixtures().join("llama/expected.json")).unwrap()).unwrap()[case].take()
}

fn file(contents: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    file
}

/// A text as it is, and as Windows programs save it.
fn as_saved(text: &str) -> [NamedTempFile; 3] {
    let windows = format!("\u{feff}{}\r\n\r\n", text.replace('\n', "\r\n"));
    [file(text), file(Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes))), file(windows)]
}

/// The command with these words as its arguments, in the fixtures' folder.
fn castiron(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_castiron"));
    command.current_dir(fixtures()).args(words.split_whitespace());
    command
}

/// The standard output and standard error of a command that succeeds.
fn succeed(command: &mut Command) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.success(), "{command:?}: {stderr}");
    (stdout, stderr)
}

fn json_lines(command: &mut Command) -> Vec<Value> {
    succeed(command.arg("--json")).0.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Asserts that the command fails with no output but one line, which holds each of `parts`.
fn refuse(command: &mut Command, parts: &[&str]) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let message = String::from_utf8(stderr).unwrap();
    assert!(matches!(status.code(), Some(1 | 2)) && stdout.is_empty(), "{command:?}: {status}: {message}");
    assert!(message.starts_with("error: ") && message.lines().count() == 1, "{command:?}: {message}");
    assert!(parts.iter().all(|part| message.contains(part)), "{command:?}: {message}");
}
