//! Places buffers in one arena, reusing the space of those that are no longer read.

use std::cmp::Reverse;

/// A buffer, and the stages during which it holds data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// Its size.
    pub bytes: usize,
    /// The stage that writes it.
    pub first: usize,
    /// The last stage that reads it.
    pub last: usize,
}

/// Where buffers lie.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Arena {
    /// The start of each buffer, in the order they were given.
    pub offsets: Vec<usize>,
    /// The size of the whole, a multiple of the alignment. `usize::MAX` if it is too large to count.
    pub bytes: usize,
}

/// Gives each buffer an aligned offset, such that no two that share a stage overlap.
///
/// The largest are placed first, each in the lowest gap that holds it.
pub fn plan(buffers: &[Lifetime], alignment: usize) -> Arena {
    let size = |index: usize| buffers[index].bytes.checked_next_multiple_of(alignment.max(1)).unwrap_or(usize::MAX);
    let mut order: Vec<usize> = (0..buffers.len()).collect();
    order.sort_by_key(|&index| Reverse(size(index)));

    let mut arena = Arena { offsets: vec![0; buffers.len()], bytes: 0 };
    for (placed, &index) in order.iter().enumerate() {
        let Lifetime { first, last, .. } = buffers[index];
        let mut taken: Vec<(usize, usize)> = (order[..placed].iter())
            .filter(|&&other| buffers[other].first <= last && first <= buffers[other].last)
            .map(|&other| (arena.offsets[other], size(other)))
            .collect();
        taken.sort_unstable();
        let mut offset = 0usize;
        for (start, bytes) in taken {
            if offset.saturating_add(size(index)) <= start {
                break;
            }
            offset = offset.max(start.saturating_add(bytes));
        }
        arena.offsets[index] = offset;
        arena.bytes = arena.bytes.max(offset.saturating_add(size(index)));
    }
    arena
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_needs_room_for_two() {
        let chain: Vec<_> = (0..9).map(|first| Lifetime { bytes: 100, first, last: first + 1 }).collect();
        assert_eq!(plan(&chain, 64).bytes, 256);
    }

    #[test]
    fn buffers_that_share_a_stage_never_overlap() {
        let buffers: Vec<_> = (0..200)
            .map(|i| Lifetime { bytes: i * 7919 % 1000, first: i * 31 % 50, last: i * 31 % 50 + i % 7 })
            .collect();
        let Arena { offsets, bytes } = plan(&buffers, 32);
        for (i, (a, a_start)) in buffers.iter().zip(&offsets).enumerate() {
            assert!(a_start % 32 == 0 && a_start + a.bytes <= bytes);
            for (b, b_start) in buffers.iter().zip(&offsets).take(i) {
                let apart = a_start + a.bytes <= *b_start || b_start + b.bytes <= *a_start;
                assert!(apart || a.last < b.first || b.last < a.first, "{a:?} overlaps {b:?}");
            }
        }
        assert!(bytes < buffers.iter().map(|buffer| buffer.bytes).sum::<usize>() / 4);
    }

    #[test]
    fn a_size_too_large_to_count_saturates() {
        assert_eq!(plan(&[Lifetime { bytes: usize::MAX / 2 + 9, first: 0, last: 0 }; 2], 8).bytes, usize::MAX);
    }
}
