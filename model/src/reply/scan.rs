//! Finds markers in text that comes in pieces.

pub(super) enum Scan {
    /// The marker with this index starts at this byte.
    Found { at: usize, index: usize },
    /// None starts in so many bytes, whatever comes next.
    Clear(usize),
}

/// The marker that ends first, and of those the longest. That choice does not depend on where the text was cut.
pub(super) fn first(text: &str, markers: &[impl AsRef<str>]) -> Scan {
    let markers = || markers.iter().map(AsRef::as_ref);
    let found =
        markers().enumerate().filter_map(|(index, marker)| text.find(marker).map(|at| (at + marker.len(), at, index)));
    if let Some((_, at, index)) = found.min() {
        return Scan::Found { at, index };
    }
    let begun = text.char_indices().find(|&(at, _)| markers().any(|marker| marker.starts_with(&text[at..])));
    Scan::Clear(begun.map_or(text.len(), |(at, _)| at))
}
