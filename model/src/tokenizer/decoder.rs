//! Token bytes to text, as they come.

/// Turns a stream of token bytes into valid UTF-8, holding back a character until its last byte comes.
///
/// ```
/// let mut decoder = castiron_model::TextDecoder::default();
/// assert_eq!(decoder.push(b"caf\xc3"), "caf");
/// assert_eq!(decoder.push(b"\xa9 \xf0\x9f"), "é ");
/// assert_eq!(decoder.finish(), "\u{fffd}");
/// ```
#[derive(Clone, Debug, Default)]
pub struct TextDecoder {
    pending: Vec<u8>,
}

impl TextDecoder {
    /// Takes the [bytes of a token](crate::Tokenizer::token_bytes) and gives the text that they complete.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend_from_slice(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.take(self.pending.len() - if unfinished { tail.len() } else { 0 })
    }

    /// Ends the stream: U+FFFD if it stopped inside a character, else nothing.
    pub fn finish(&mut self) -> String {
        self.take(self.pending.len())
    }

    fn take(&mut self, count: usize) -> String {
        String::from_utf8_lossy(self.pending.drain(..count).as_slice()).into_owned()
    }
}
