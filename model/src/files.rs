//! Mapping and reading files, with errors that name them.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use castiron_graph::Bytes;
use serde::de::DeserializeOwned;

use crate::{Error, Result, limits::Limit};

pub(crate) const DOWNLOAD_AGAIN: &str = "it is cut short or damaged, so download it again";

/// How files start that turn up under a model's name, and what they are.
const IMPOSTORS: &[(&str, &str)] = &[
    ("version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"),
    ("<!", "a web page; download the file itself"),
    ("<html", "a web page; download the file itself"),
    ("PK\x03\x04", "a zip archive or a PyTorch checkpoint"),
    ("lmgg", "in the GGML format that came before GGUF; convert the model again"),
    ("tjgg", "in the GGJT format that came before GGUF; convert the model again"),
    ("GGUF", "a GGUF file"),
];

/// A pipe would never open, and a device never end.
fn open(path: &Path) -> io::Result<File> {
    if fs::metadata(path)?.is_file() { File::open(path) } else { Err(io::Error::other("it is not a regular file")) }
}

pub(crate) fn map(path: &Path) -> Result<Bytes> {
    // SAFETY: the mapping is only read, and `ModelFile::open` requires that the file does not change meanwhile.
    open(path).and_then(|file| unsafe { Bytes::map(&file) }).map_err(|cause| Error::io(path, cause))
}

/// Reads UTF-8, or UTF-16 with a byte-order mark.
pub(crate) fn read_text(path: &Path, limit: Limit) -> Result<String> {
    let mut bytes = Vec::new();
    let read = open(path).and_then(|file| file.take(limit.most as u64 + 1).read_to_end(&mut bytes));
    limit.check(path, read.map_err(|cause| Error::io(path, cause))?)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(not_a("text file", path, &bytes, "save it as UTF-8")),
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path, limit: Limit) -> Result<T> {
    let text = read_text(path, limit)?;
    serde_json::from_str(&text).map_err(|error| not_a("valid JSON file", path, text.as_bytes(), error))
}

/// The error for a file that is not of the `expected` kind: what it is instead if that shows, else `problem`.
pub(crate) fn not_a(expected: &str, path: &Path, contents: &[u8], problem: impl Display) -> Error {
    let found = match IMPOSTORS.iter().find(|(start, _)| contents.starts_with(start.as_bytes())) {
        Some((_, kind)) => format!("it is {kind}"),
        None if contents.is_empty() => "it is empty".into(),
        None => problem.to_string(),
    };
    Error::malformed(path, format!("not a {expected}: {found}"))
}
