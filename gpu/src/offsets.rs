//! Lays buffers out one after another.

use crate::program::ALIGNMENT;

/// Gives each buffer the next aligned offset.
pub(crate) struct Offsets {
    end: usize,
}

impl Offsets {
    /// Nothing is placed before `start`.
    pub(crate) fn after(start: usize) -> Self {
        Self { end: start.next_multiple_of(ALIGNMENT) }
    }

    pub(crate) fn place(&mut self, bytes: usize) -> usize {
        let offset = self.end;
        self.end += bytes.next_multiple_of(ALIGNMENT);
        offset
    }

    /// Where all that was placed ends.
    pub(crate) fn end(&self) -> usize {
        self.end
    }
}
