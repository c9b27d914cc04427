//! Parallel loops whose bodies are compiled with an instruction set. Those bodies must be `#[inline(always)]`.

use std::marker::PhantomData;

use crate::{simd::Simd, team::Team};

/// The values that a task of light arithmetic takes at least, which is about the cost of handing it to a thread.
const LEAST_TASK: usize = 1 << 14;

#[derive(Clone, Copy)]
pub struct Cores<'a, S> {
    pub simd: S,
    pub team: &'a Team,
}

impl<S: Simd> Cores<'_, S> {
    /// Calls `task` with each index, and with that of the member that runs it.
    pub fn run(self, count: usize, task: impl Fn(usize, usize) + Sync) {
        self.team.run(count, &|index, member| {
            self.simd.enable(
                #[inline(always)]
                || task(index, member),
            )
        });
    }

    /// Changes each row, given its index. That costs about as much as light arithmetic on `cost` values.
    pub fn rows<T: Send>(self, values: &mut [T], width: usize, cost: usize, change: impl Fn(usize, &mut [T]) + Sync) {
        let (count, batch) = (values.len() / width, (LEAST_TASK / cost.max(1)).max(1));
        let values = Disjoint::new(values);
        self.run(
            count.div_ceil(batch),
            #[inline(always)]
            |task, _| {
                for row in task * batch..count.min((task + 1) * batch) {
                    // SAFETY: each row is in one task.
                    change(row, unsafe { values.part(row * width, width) });
                }
            },
        );
    }

    /// The same for single items.
    pub fn each<T: Send>(self, items: &mut [T], cost: usize, change: impl Fn(usize, &mut T) + Sync) {
        self.rows(
            items,
            1,
            cost,
            #[inline(always)]
            |index, item| change(index, &mut item[0]),
        );
    }
}

/// A slice that tasks change in parts that do not overlap.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only hands parts of the slice to other threads.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// Panics if the part is not within the slice.
    ///
    /// # Safety
    /// No other part that overlaps this one may be in use.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: it is within the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }

    /// The same for reading.
    ///
    /// # Safety
    /// No [part](Self::part) that overlaps this one may be in use.
    #[inline(always)]
    pub unsafe fn read(&self, start: usize, len: usize) -> &'a [T]
    where
        T: Sync,
    {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: it is within the borrowed slice, and nobody changes it.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }
}
