//! Large allocations, which fail with an error and cost nothing until they are touched.

use std::ops::{Deref, DerefMut, Range};

use castiron_graph::{Error, Result};
use memmap2::MmapMut;

use crate::machine;

/// The size of a huge page, on x86 and on Arm with its usual small ones.
pub const HUGE_PAGE: usize = 2 << 20;

/// Zeroed bytes that start on a page.
pub struct Buffer {
    mapping: MmapMut,
    range: Range<usize>,
}

impl Buffer {
    pub fn new(bytes: usize) -> Result<Self> {
        let mapping = MmapMut::map_anon(bytes).map_err(|_| out_of_memory(bytes))?;
        Ok(Self { mapping, range: 0..bytes })
    }

    /// For bytes that will all be used, and so may as well be on huge pages.
    pub fn dense(bytes: usize) -> Result<Self> {
        let mapping = MmapMut::map_anon(bytes.saturating_add(HUGE_PAGE)).map_err(|_| out_of_memory(bytes))?;
        let start = mapping.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        #[cfg(target_os = "linux")]
        mapping.advise_range(memmap2::Advice::HugePage, start, bytes).ok();
        Ok(Self { mapping, range: start..start + bytes })
    }

    /// The size must be a multiple of four.
    pub fn floats(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(self)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.mapping[self.range.clone()]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.mapping[self.range.clone()]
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
