//! Large allocations, which fail with an error and cost nothing until they are touched.

use std::ops::{Deref, DerefMut};

use castiron_graph::{Error, Result};
use memmap2::MmapMut;

use crate::machine;

/// Zeroed bytes that start on a page.
pub struct Buffer(MmapMut);

impl Buffer {
    pub fn new(bytes: usize) -> Result<Self> {
        MmapMut::map_anon(bytes).map(Self).map_err(|_| out_of_memory(bytes))
    }

    /// For bytes that will all be used, and so may as well be on huge pages.
    pub fn dense(bytes: usize) -> Result<Self> {
        let buffer = Self::new(bytes)?;
        #[cfg(target_os = "linux")]
        buffer.0.advise(memmap2::Advice::HugePage).ok();
        Ok(buffer)
    }

    /// The size must be a multiple of four.
    pub fn floats(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(self)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// An empty vector with room for `count` items.
pub fn reserve<T>(count: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(count).map_err(|_| out_of_memory(count.saturating_mul(size_of::<T>())))?;
    Ok(items)
}

/// The product of some counts. One that overflows becomes a size that no allocation grants.
pub fn size<const N: usize>(factors: [usize; N]) -> usize {
    factors.into_iter().fold(1, usize::saturating_mul)
}

fn out_of_memory(bytes: usize) -> Error {
    Error::OutOfMemory { needed: bytes as u64, free: machine::memory().free }
}
