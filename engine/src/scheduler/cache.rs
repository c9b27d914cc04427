//! The cache's memory, and the histories that stay in it after their jobs until the room is needed.

use castiron_graph::{Limits, PAGE_POSITIONS, StateSlots};

use super::{
    history::{History, Layers},
    job::Job,
    pool::{Lease, Pool},
};

/// A history that no job is using.
struct Kept {
    /// The [`Sequence`](crate::Sequence) that alone may use it.
    owner: Option<u64>,
    tokens: Vec<u32>,
    history: History,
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

    /// The longest history that the job can go on from.
    pub fn find(&self, job: &Job) -> History {
        let (tokens, long) = (job.reusable(), self.layers.is_long(job.tokens().len()));
        let usable = self.kept.iter().filter(|kept| kept.owner == job.owner() && kept.history.long == long);
        let cuts = usable.filter_map(|kept| kept.history.cut(common_len(&kept.tokens, tokens), &self.layers));
        cuts.max_by_key(|history| history.len).unwrap_or(History { long, ..History::default() })
    }

    /// Readies a history from [`Self::find`] to grow: what others have later in its last page is about to be lost.
    pub fn claim(&mut self, history: &History) {
        let (len, layers) = (history.len, self.layers);
        self.kept.retain_mut(|kept| {
            if kept.history.len <= len || !kept.history.shares_page(history, len) {
                return true;
            }
            kept.tokens.truncate(len);
            kept.history.cut(len, &layers).map(|cut| kept.history = cut).is_some()
        });
    }

    /// Keeps what a job has computed of its first `len` tokens, if its history reaches there.
    pub fn keep(&mut self, job: &Job, len: usize) {
        let Some(history) = job.history.cut(len, &self.layers).filter(|_| len > 0) else { return };
        self.kept.retain(|kept| kept.owner != job.owner());
        self.kept.push(Kept { owner: job.owner(), tokens: job.tokens()[..len].to_vec(), history });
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
    pub fn free(&self) -> [usize; 3] {
        [&self.pages, &self.window_pages, &self.states].map(Pool::free)
    }
}

/// How many tokens at the start are the same.
fn common_len(a: &[u32], b: &[u32]) -> usize {
    // Whole runs compare as memory does, many times faster.
    let runs = a.chunks_exact(PAGE_POSITIONS).zip(b.chunks_exact(PAGE_POSITIONS)).take_while(|(a, b)| a == b);
    let start = runs.count() * PAGE_POSITIONS;
    start + a[start..].iter().zip(&b[start..]).take_while(|(a, b)| a == b).count()
}
