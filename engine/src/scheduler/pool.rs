//! Pages and slots of state, each free again once nothing holds it.
//!
//! Steps run in order, so one may be given out while a step that uses it is still in flight.

use std::{cell::RefCell, cmp::Reverse, mem, rc::Rc};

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
pub(super) struct Claim<'a> {
    /// Pages that it has until it ends, and that others may have too.
    pub lasting: &'a [Lease],
    /// How many it has, with those.
    pub held: usize,
    /// How many it may come to have.
    pub most: usize,
}

/// Whether every claim could run to its end, one after another (the banker's algorithm). So jobs share the pool by
/// what they use, yet none that keeps to its claim is ever stuck.
pub(super) fn is_safe(pages: usize, mut claims: Vec<Claim>) -> bool {
    // The one that lacks most ends last, and each must fit beside what those after it hold.
    claims.sort_unstable_by_key(|claim| Reverse(claim.most - claim.held));
    let (mut is_counted, mut held) = (vec![false; pages], 0);
    claims.iter().all(|claim| {
        let counted = claim.lasting.iter().filter(|page| mem::replace(&mut is_counted[page.index() as usize], true));
        held += claim.held - counted.count();
        held + (claim.most - claim.held) <= pages
    })
}
