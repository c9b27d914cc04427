//! The cache's pages, handed out as sequences grow.

/// A sequence's share of the pool.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    /// Pages that it has.
    pub held: usize,
    /// Pages that it may come to have.
    pub most: usize,
}

/// The pages that no sequence holds.
pub(super) struct Pool {
    /// A stack, so that pages already touched are used again first.
    free: Vec<u32>,
}

impl Pool {
    pub fn new(pages: usize) -> Self {
        Self { free: (0..pages as u32).rev().collect() }
    }

    /// Gives out `count` pages if every claim could still run to its end, one after another (the banker's
    /// algorithm). So sequences share the pool by what they use, yet none is ever evicted or stuck.
    /// `claims` counts those pages as held already.
    pub fn take(&mut self, count: usize, mut claims: Vec<Claim>) -> Option<Vec<u32>> {
        let left = self.free.len().checked_sub(count)?;
        claims.sort_unstable_by_key(|claim| claim.most - claim.held);
        claims.iter().try_fold(left, |free, claim| (claim.most - claim.held <= free).then_some(free + claim.held))?;
        Some(self.free.drain(left..).rev().collect())
    }

    pub fn give_back(&mut self, pages: &[u32]) {
        self.free.extend(pages.iter().rev());
    }
}
