//! Thinking or an answer, without the white space that only sets markers off.

use std::mem;

#[derive(Clone, Debug)]
pub(super) struct Prose {
    /// The white space at its end, which is dropped if a marker follows.
    space: String,
    follows_marker: bool,
    has_begun: bool,
}

impl Prose {
    pub fn new(follows_marker: bool) -> Self {
        Self { space: String::new(), follows_marker, has_begun: false }
    }

    /// Gives what is now sure to be part of it.
    pub fn write(&mut self, text: &str) -> String {
        let (words, space) = text.split_at(text.trim_end().len());
        if words.is_empty() {
            self.space.push_str(space);
            return String::new();
        }
        let mut text = mem::replace(&mut self.space, space.into()) + words;
        if mem::take(&mut self.follows_marker) {
            // The first line keeps its indent.
            let blank_lines = text[..text.len() - text.trim_start().len()].rfind('\n').map_or(0, |at| at + 1);
            text.replace_range(..blank_lines, if self.has_begun { "\n\n" } else { "" });
        }
        self.has_begun = true;
        text
    }

    /// A marker has come. If more text does, it starts a paragraph.
    pub fn part(&mut self) {
        self.space.clear();
        self.follows_marker = true;
    }

    pub fn finish(&mut self) -> String {
        if self.follows_marker { String::new() } else { mem::take(&mut self.space) }
    }
}
