//! Cuts SentencePiece's text into words where no merge could join them, which leaves its ids as they are.
//!
//! It has no pre-tokenizer of its own, so a whole text would be merged as one word: slowly, and in much memory.

use std::collections::BTreeSet;

use super::spelling::SPACE_MARK;

/// With more, a vocabulary's tokens are phrases, and little would be cut.
const MOST_JOINERS: usize = 64;

/// The pattern of a word: marks of spaces, then all up to the next mark that no token has after the letter before it.
pub(super) fn pattern<'a>(tokens: impl Iterator<Item = &'a str>) -> Option<String> {
    let mut joiners = BTreeSet::new();
    for token in tokens.map(|token| token.trim_start_matches(SPACE_MARK)).filter(|token| token.contains(SPACE_MARK)) {
        // A byte's token does not end with the letter that it stands for.
        if token.contains("<0x") {
            return None;
        }
        let before_marks = token.match_indices(SPACE_MARK).map(|(at, _)| &token[..at]);
        joiners.extend(before_marks.filter(|text| !text.ends_with(SPACE_MARK)).filter_map(|text| text.chars().last()));
    }
    let joined =
        String::from_iter(joiners.iter().map(|&letter| format!(r"\x{{{:x}}}{SPACE_MARK}+|", u32::from(letter))));
    (joiners.len() <= MOST_JOINERS).then(|| format!("{SPACE_MARK}*(?:{joined}[^{SPACE_MARK}])+"))
}
