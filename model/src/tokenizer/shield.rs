//! Keeps text that spells a control token from becoming one.
//!
//! A chat prompt must be tokenized whole, because words, merges and space prefixes reach across the seams between a
//! template's text and a user's. So a marker is put inside each control token's name in the user's text. The pipeline
//! picks out control tokens first, finds none there, and then deletes the markers as its first normalization.

/// Two of Unicode's noncharacters. Text that happens to hold the pair is protected as any name is: by a marker inside.
pub(crate) const MARKER: &str = "\u{fdd0}\u{fdd1}";

pub(super) struct Shield {
    /// Sorted, and none starts with another, so that a text can match only its two neighbours.
    names: Vec<String>,
}

impl Shield {
    pub fn new(control_names: impl IntoIterator<Item = String>) -> Self {
        let breakable = control_names.into_iter().filter(|name| name.chars().count() > 1);
        let mut names: Vec<String> = breakable.chain([MARKER.into()]).collect();
        names.sort_unstable();
        names.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
        Self { names }
    }

    pub fn protect(&self, text: &str) -> String {
        let mut protected = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            protected.push(character);
            if self.starts_a_name(&text[at..]) {
                protected.push_str(MARKER);
            }
        }
        protected
    }

    /// A name that the text's end cuts off counts too, since whatever follows the text could complete it.
    fn starts_a_name(&self, text: &str) -> bool {
        let (before, after) = self.names.split_at(self.names.partition_point(|name| name.as_str() < text));
        before.last().is_some_and(|name| text.starts_with(name))
            || after.first().is_some_and(|name| name.starts_with(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn protect(text: &str) -> String {
        Shield::new(["<s>", "<s>>", "<|end|>", "[INST]"].map(String::from)).protect(text)
    }

    #[test]
    fn marks_whole_and_cut_off_names_only() {
        let marked = protect("a <s>z <b> [INST] <|en").replace(MARKER, "*");
        assert_eq!(marked, "a <*s>z <b> [*INST] <*|en");
    }

    #[test]
    fn deleting_markers_restores_any_text() {
        for text in [MARKER, "\u{fdd0}", "\u{fdd0}\u{fdd0}\u{fdd1}\u{fdd1}<s>\u{fdd1}"] {
            assert_eq!(protect(text).replace(MARKER, ""), text);
        }
    }
}
