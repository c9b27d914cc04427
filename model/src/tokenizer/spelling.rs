//! How vocabularies spell bytes.

/// What SentencePiece writes for a space.
pub(super) const SPACE_MARK: &str = "\u{2581}";

/// The bytes of a token in GPT-2's alphabet. Printable Latin-1 characters stand for themselves, and the other 68
/// bytes, in order, take the characters from U+0100.
pub(super) fn byte_level(token: &str) -> Option<Vec<u8>> {
    let byte = |character: char| match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121) as u8 + 0x7f),
        0x143 => Some(0xad),
        _ => None,
    };
    token.chars().map(byte).collect()
}

/// The bytes of a SentencePiece token, which is text or one byte such as `<0x0A>`.
pub(super) fn sentencepiece(token: &str) -> Vec<u8> {
    escaped_byte(token).map_or_else(|| token.replace(SPACE_MARK, " ").into_bytes(), |byte| vec![byte])
}

pub(super) fn escaped_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
