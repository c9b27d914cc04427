//! Bounds-checked reading of GGUF's little-endian fields.

use std::{borrow::Cow, fmt::Display, path::Path};

use crate::{Error, Result, files::DOWNLOAD_AGAIN, limits};

/// A position in a file.
pub(super) struct Cursor<'a> {
    pub path: &'a Path,
    pub file: &'a [u8],
    pub position: usize,
    /// What is being read, for errors.
    pub subject: Cow<'a, str>,
}

impl<'a> Cursor<'a> {
    pub fn take(&mut self, bytes: u64) -> Result<&'a [u8]> {
        let start = self.position;
        self.position += self.expect(bytes)?;
        Ok(&self.file[start..self.position])
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N as u64)?);
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// A string that has not been checked as UTF-8.
    pub fn raw_string(&mut self) -> Result<&'a [u8]> {
        let length = self.u64()?;
        self.take(length)
    }

    pub fn string(&mut self) -> Result<Cow<'a, str>> {
        self.raw_string().map(String::from_utf8_lossy)
    }

    /// The name of a key or a tensor, which becomes the subject.
    pub fn name(&mut self) -> Result<String> {
        let name = self.raw_string()?;
        limits::NAME.check(self.path, name.len())?;
        self.subject = String::from_utf8_lossy(name);
        Ok(self.subject.to_string())
    }

    /// A count of items of at least `item_bytes` each. The file must have room for them, which bounds allocations.
    pub fn count(&mut self, item_bytes: u64) -> Result<usize> {
        let count = self.u64()?;
        Ok(self.expect(count.saturating_mul(item_bytes))? / item_bytes as usize)
    }

    pub fn malformed(&self, problem: impl Display) -> Error {
        Error::malformed(self.path, format!("{}: {problem}", self.subject))
    }

    pub fn cut_short(&self, needed: u64) -> Error {
        self.malformed(format!("needs {needed} bytes, but the file ends after {}; {DOWNLOAD_AGAIN}", self.left()))
    }

    /// Fails unless so many bytes lie ahead, and within the limit.
    fn expect(&self, bytes: u64) -> Result<usize> {
        let present = usize::try_from(bytes).ok().filter(|&bytes| bytes <= self.left());
        let bytes = present.ok_or_else(|| self.cut_short(bytes))?;
        limits::TABLES.check(self.path, self.position + bytes).map(|_| bytes)
    }

    fn left(&self) -> usize {
        self.file.len().saturating_sub(self.position)
    }
}
