//! The cache's memory, and the histories that stay in it after their jobs until the room is needed.
//!
//! Whole pages are shared freely. A page that is partly filled can be written on by only one job, so it goes to the
//! conversation's next turn, and other requests start from the last whole page.

use castiron_graph::{Limits, PAGE_POSITIONS, StateSlots};

use super::{
    Reuse,
    history::{History, Layers},
    job::Job,
    pool::{Lease, Pool},
};

/// The most histories that are kept for no one in particular, which bounds the search among them.
const MOST_KEPT: usize = 256;

/// A history that no job is using.
struct Kept {
    /// The [`Sequence`](crate::Sequence) that alone may use it.
    owner: Option<u64>,
    tokens: Vec<u32>,
    history: History,
    /// A job with this many of the tokens may write on in the middle of a page.
    turn: usize,
}

/// Where a job can start.
pub(super) struct Found {
    pub history: History,
    /// The last whole page that it has in common with any history, usable or not.
    pub fork: usize,
    /// The index of one that others may want too.
    shared: Option<usize>,
}

pub(super) struct Cache {
    layers: Layers,
    pages: Pool,
    window_pages: Pool,
    states: Pool,
    /// The one that was used longest ago comes first.
    kept: Vec<Kept>,
}

impl Cache {
    pub fn new(limits: &Limits, layers: Layers) -> Self {
        let [pages, window_pages, states] = [limits.pages, limits.window_pages, limits.states].map(Pool::new);
        Self { layers, pages, window_pages, states, kept: Vec::new() }
    }

    /// The longest history that the job can go on from, beside those that are running.
    pub fn find(&self, job: &Job, running: &[Job]) -> Found {
        let (tokens, long) = (job.reusable(), self.layers.is_long(job.tokens().len()));
        let mut found = Found { history: History { long, ..History::default() }, fork: 0, shared: None };
        let usable = |(_, kept): &(_, &Kept)| kept.owner == job.owner() && kept.history.long == long;
        for (index, kept) in self.kept.iter().enumerate().filter(usable) {
            let common = common_len(&kept.tokens, tokens);
            let whole = common - common % PAGE_POSITIONS;
            // The last row is always computed, so the same prompt again has one token fewer in common.
            let is_next_turn = common + 1 >= kept.turn;
            let is_free = is_next_turn && !running.iter().any(|job| job.history.shares_page(&kept.history, common));
            let len = if is_free { common } else { whole };
            found.fork = found.fork.max(whole);
            if let Some(history) = (len > found.history.len).then(|| kept.history.cut(len, &self.layers)).flatten() {
                (found.history, found.shared) = (history, (!is_next_turn).then_some(index));
            }
        }
        found
    }

    /// Readies what was found to grow: what others have later in its last page is about to be lost.
    pub fn claim(&mut self, found: &Found) {
        if let Some(index) = found.shared {
            self.kept[index..].rotate_left(1);
        }
        let (len, layers) = (found.history.len, self.layers);
        self.kept.retain_mut(|kept| {
            if kept.history.len <= len || !kept.history.shares_page(&found.history, len) {
                return true;
            }
            kept.tokens.truncate(len);
            kept.history.cut(len, &layers).map(|cut| kept.history = cut).is_some()
        });
    }

    /// Keeps what a job has computed of its first `len` tokens, if its history reaches there.
    pub fn keep(&mut self, job: &Job, len: usize) {
        let Some(history) = job.history.cut(len, &self.layers).filter(|_| len > 0) else { return };
        let (owner, tokens) = (job.owner(), job.tokens()[..len].to_vec());
        let serves_for = |kept: &Kept| {
            let is_alike = kept.history.long == history.long && tokens.starts_with(&kept.tokens);
            is_alike && history.reaches(kept.history.len, &self.layers)
        };
        self.kept.retain(|kept| kept.owner != owner || (owner.is_none() && !serves_for(kept)));
        let turn = if let Reuse::Any(marks) = job.reuse() { marks.turn } else { 0 };
        self.kept.push(Kept { owner, tokens, history, turn });
        if self.kept.iter().filter(|kept| kept.owner.is_none()).count() > MOST_KEPT {
            self.evict(None);
        }
    }

    pub fn forget(&mut self, owner: Option<u64>) {
        self.kept.retain(|kept| kept.owner != owner);
    }

    pub fn clear(&mut self) {
        self.kept.clear();
    }

    /// Gives a history its memory for the positions before `end`, unless jobs hold it all.
    ///
    /// A state that is shared is written to another slot, and its old one goes to `read`, which must outlive the
    /// making of the step lest another span write there.
    pub fn grow(
        &mut self,
        history: &mut History,
        end: usize,
        owner: Option<u64>,
        read: &mut Vec<Lease>,
    ) -> Option<StateSlots> {
        let pages = if self.layers.paged { history.pages.missing(end) } else { 0 };
        let window_pages = if self.layers.window.is_some() { history.window_pages.missing(end) } else { 0 };
        let recurrent = self.layers.recurrent;
        let needs_slot = |history: &History| recurrent && history.state.as_ref().is_none_or(Lease::is_shared);
        while self.pages.free() < pages
            || self.window_pages.free() < window_pages
            || self.states.free() < usize::from(needs_slot(history))
        {
            self.evict(owner)?;
        }
        history.pages.held.extend((0..pages).filter_map(|_| self.pages.take()));
        history.window_pages.held.extend((0..window_pages).filter_map(|_| self.window_pages.take()));
        let slot = |history: &History| history.state.as_ref().map(Lease::index);
        let before = slot(history);
        if needs_slot(history) {
            read.extend(history.state.replace(self.states.take()?));
        }
        let write = slot(history).unwrap_or(0);
        Some(StateSlots { read: before.unwrap_or(write), write })
    }

    /// The pages that a job of this many positions holds.
    pub fn pages_for(&self, positions: usize) -> usize {
        if self.layers.paged { positions.div_ceil(PAGE_POSITIONS) } else { 0 }
    }

    /// Drops one history. A sequence's goes only after those that are no one's, and first for its own job.
    fn evict(&mut self, owner: Option<u64>) -> Option<()> {
        let worth = |index: &usize| self.kept[*index].owner.map(|other| Some(other) != owner);
        let index = (0..self.kept.len()).min_by_key(worth)?;
        self.kept.remove(index);
        Some(())
    }

    #[cfg(test)]
    pub fn histories(&self) -> impl Iterator<Item = &History> {
        self.kept.iter().map(|kept| &kept.history)
    }

    #[cfg(test)]
    pub fn free(&self) -> [usize; 3] {
        [&self.pages, &self.window_pages, &self.states].map(Pool::free)
    }
}

/// How many tokens at the start are the same.
pub(crate) fn common_len(a: &[u32], b: &[u32]) -> usize {
    // Whole runs compare as memory does, many times faster.
    let runs = a.chunks_exact(PAGE_POSITIONS).zip(b.chunks_exact(PAGE_POSITIONS)).take_while(|(a, b)| a == b);
    let start = runs.count() * PAGE_POSITIONS;
    start + a[start..].iter().zip(&b[start..]).take_while(|(a, b)| a == b).count()
}
