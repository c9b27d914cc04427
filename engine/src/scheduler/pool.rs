//! Pages and slots of state, each free again once nothing holds it.
//!
//! Steps run in order, so one may be given out while a step that uses it is still in flight.

use std::{cell::RefCell, rc::Rc};

/// A stack, so that memory already touched is used again first.
type Free = Rc<RefCell<Vec<u32>>>;

pub(super) struct Pool(Free);

/// A page or a slot. Clones share it.
#[derive(Clone)]
pub(super) struct Lease(Rc<Leased>);

struct Leased {
    index: u32,
    free: Free,
}

impl Pool {
    pub fn new(count: usize) -> Self {
        Self(Rc::new(RefCell::new((0..count as u32).rev().collect())))
    }

    pub fn free(&self) -> usize {
        self.0.borrow().len()
    }

    pub fn take(&self) -> Option<Lease> {
        let index = self.0.borrow_mut().pop()?;
        Some(Lease(Rc::new(Leased { index, free: self.0.clone() })))
    }
}

impl Lease {
    pub fn index(&self) -> u32 {
        self.0.index
    }

    pub fn is_shared(&self) -> bool {
        Rc::strong_count(&self.0) > 1
    }
}

impl Drop for Leased {
    fn drop(&mut self) {
        self.free.borrow_mut().push(self.index);
    }
}

/// A job's share of the pool of pages.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    /// Pages that it has.
    pub held: usize,
    /// Pages that it may come to have.
    pub most: usize,
}

/// Whether every claim could run to its end, one after another (the banker's algorithm). So jobs share the pool by
/// what they use, yet none is ever evicted or stuck.
pub(super) fn is_safe(pages: usize, mut claims: Vec<Claim>) -> bool {
    claims.sort_unstable_by_key(|claim| claim.most - claim.held);
    let finish = |free: usize, claim: &Claim| (claim.most - claim.held <= free).then_some(free + claim.held);
    let free = pages.checked_sub(claims.iter().map(|claim| claim.held).sum());
    free.and_then(|free| claims.iter().try_fold(free, finish)).is_some()
}
