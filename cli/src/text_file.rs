//! The user's files and standard input, as text: UTF-8, or UTF-16 with a byte-order mark.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, Read},
    path::Path,
};

use castiron::MAX_TEXT_BYTES;

use crate::Result;

/// For a file of many prompts.
pub const MAX_COLLECTION_BYTES: usize = 256 << 20;

pub const NOT_TEXT: &str = "not UTF-8 text; save it as UTF-8";
const STANDARD_INPUT: &str = "standard input";

pub fn read(path: &Path) -> Result<String> {
    read_up_to(path, MAX_TEXT_BYTES)
}

pub fn read_up_to(path: &Path, limit: usize) -> Result<String> {
    decode(path.display(), &bytes(path, limit)?)
}

pub fn bytes(path: &Path, limit: usize) -> Result<Vec<u8>> {
    limited(path.display(), limit, |most, bytes| File::open(path)?.take(most).read_to_end(bytes))
}

pub fn standard_input() -> Result<String> {
    let bytes = limited(STANDARD_INPUT, MAX_TEXT_BYTES, |most, bytes| io::stdin().take(most).read_to_end(bytes))?;
    decode(STANDARD_INPUT, &bytes)
}

/// The next line of standard input, without its end.
pub fn next_line() -> Result<Option<String>> {
    let name = "a line of standard input";
    let bytes = limited(name, MAX_TEXT_BYTES, |most, bytes| io::stdin().lock().take(most).read_until(b'\n', bytes))?;
    Ok(decode(STANDARD_INPUT, &bytes)?.lines().next().map(String::from))
}

/// Its lines, whether they end with a line feed, a carriage return or both.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().flat_map(|line| line.split('\r'))
}

/// `read` is given one byte more than the limit, since a stream may never end.
fn limited(
    name: impl Display,
    limit: usize,
    read: impl FnOnce(u64, &mut Vec<u8>) -> io::Result<usize>,
) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if read(limit as u64 + 1, &mut bytes).map_err(|error| format!("{name}: {error}"))? > limit {
        return Err(format!("{name}: it is past the limit of {limit} bytes").into());
    }
    Ok(bytes)
}

fn decode(name: impl Display, bytes: &[u8]) -> Result<String> {
    match encoding_rs::UTF_8.decode(bytes) {
        // No text holds zeros, but UTF-16 that lacks its mark does.
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err(format!("{name}: {NOT_TEXT}").into()),
    }
}
