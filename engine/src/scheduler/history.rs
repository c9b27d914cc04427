//! What the device remembers of a sequence.

use castiron_graph::{Graph, PAGE_POSITIONS};

use super::pool::Lease;

/// The kinds of memory that a model's layers have.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Layers {
    /// Whether some attention has no window.
    pub paged: bool,
    /// The widest window.
    pub window: Option<usize>,
    pub recurrent: bool,
    /// See [`Graph::long_after`].
    pub long_after: Option<usize>,
}

impl Layers {
    pub fn of(graph: &Graph) -> Self {
        Self {
            paged: graph.attentions().any(|shape| shape.window.is_none()),
            window: graph.window(),
            recurrent: graph.delta_nets().next().is_some(),
            long_after: graph.long_after(),
        }
    }

    /// How many pages before its own a row may see through the window.
    pub fn pages_behind(&self) -> usize {
        self.window.map_or(0, |window| (window - 1).div_ceil(PAGE_POSITIONS))
    }

    pub(super) fn is_long(&self, positions: usize) -> bool {
        self.long_after.is_some_and(|after| positions > after)
    }

    /// The first window page that is kept for the row at `position`.
    fn first_window_page(&self, position: usize) -> usize {
        (position / PAGE_POSITIONS).saturating_sub(self.pages_behind())
    }
}

/// Consecutive pages of a sequence.
#[derive(Clone, Default)]
pub(super) struct Pages {
    /// How many come before them.
    first: usize,
    pub held: Vec<Lease>,
}

impl Pages {
    /// How many more are needed for the positions before `end`.
    pub fn missing(&self, end: usize) -> usize {
        end.div_ceil(PAGE_POSITIONS).saturating_sub(self.first + self.held.len())
    }

    /// As a span lists them. Those that have left the window are never read, so page zero stands for them.
    pub fn table(&self) -> Vec<u32> {
        std::iter::repeat_n(0, self.first).chain(self.held.iter().map(Lease::index)).collect()
    }

    fn at(&self, position: usize) -> Option<u32> {
        self.held.get((position / PAGE_POSITIONS).checked_sub(self.first)?).map(Lease::index)
    }

    fn between(&self, first: usize, end: usize) -> Self {
        let held = self.held.iter().take(end.div_ceil(PAGE_POSITIONS).saturating_sub(self.first));
        Self { first, held: held.skip(first - self.first).cloned().collect() }
    }
}

/// All that a sequence needs to go on from position `len`, once the steps submitted so far have run.
#[derive(Clone, Default)]
pub(super) struct History {
    pub len: usize,
    pub long: bool,
    pub pages: Pages,
    pub window_pages: Pages,
    pub state: Option<Lease>,
}

impl History {
    /// Whether the sequence can go on from this position too. A state cannot go back, nor a window that has moved on.
    pub fn reaches(&self, len: usize, layers: &Layers) -> bool {
        let in_window = layers.window.is_none() || layers.first_window_page(len) >= self.window_pages.first;
        len == self.len || (len < self.len && !layers.recurrent && in_window)
    }

    /// The history of the first `len` positions, which shares its memory with this one.
    pub fn cut(&self, len: usize, layers: &Layers) -> Option<Self> {
        let first = if layers.window.is_some() { layers.first_window_page(len) } else { 0 };
        self.reaches(len, layers).then(|| Self {
            len,
            long: self.long,
            pages: self.pages.between(0, len),
            window_pages: self.window_pages.between(first, len),
            state: self.state.clone(),
        })
    }

    /// Gives back the pages that no row from `position` on can see.
    pub fn slide(&mut self, position: usize, layers: &Layers) {
        let pages = &mut self.window_pages;
        let gone = layers.first_window_page(position).saturating_sub(pages.first).min(pages.held.len());
        pages.held.drain(..gone);
        pages.first += gone;
    }

    /// Whether both keep this position in the same page.
    pub fn shares_page(&self, other: &Self, position: usize) -> bool {
        let same = |ours: &Pages, theirs: &Pages| ours.at(position).is_some_and(|at| theirs.at(position) == Some(at));
        same(&self.pages, &other.pages) || same(&self.window_pages, &other.window_pages)
    }
}
