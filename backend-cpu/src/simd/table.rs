//! Tables that each lane looks up by an index of its own.

use super::{MOST_LANES, Simd};

/// The most entries in a table.
const CAPACITY: usize = 2048;

/// Words, of which at most half the bits are used.
#[repr(C, align(64))]
pub struct Table<const LEN: usize> {
    /// For vector permutes: each entry with its upper half moved down by `fold` bits, into the gaps of its lower half.
    pub(super) folded: [u16; LEN],
    pub(super) fold: usize,
    pub(super) used_bits: i32,
    /// Padded, so that an index needs no check.
    entries: [i32; CAPACITY],
}

/// Two indices for each lane, in memory, from where each loads in one instruction. All are below [`CAPACITY`].
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct IndexPairs(pub(super) [[u16; 2]; MOST_LANES]);

impl IndexPairs {
    pub const ZEROS: Self = Self([[0; 2]; MOST_LANES]);

    #[inline(always)]
    pub fn store<S: Simd>(&mut self, simd: S, halves: S::Words) {
        simd.store_words(simd.mask(halves, 0x0001_0001 * (CAPACITY as i32 - 1)), bytemuck::bytes_of_mut(&mut self.0));
    }
}

impl<const LEN: usize> Table<LEN> {
    pub const fn new(words: [i32; LEN], fold: usize) -> Self {
        assert!(LEN.is_multiple_of(256));
        let (mut table, mut index) = (Self { folded: [0; LEN], fold, used_bits: 0, entries: [0; CAPACITY] }, 0);
        while index < LEN {
            table.entries[index] = words[index];
            table.folded[index] = (words[index] | (words[index] & !0xffff) >> fold) as u16;
            table.used_bits |= words[index];
            index += 1;
        }
        assert!(table.used_bits & (table.used_bits & !0xffff) >> fold == 0);
        table
    }

    /// The entry that one of each lane's four bytes names.
    #[inline(always)]
    pub(super) fn by_byte<S: Simd>(&self, simd: S, words: &[u8], byte: usize) -> S::Words {
        let words = &words[..4 * S::LANES];
        each_lane(simd, |lane| self.entries[usize::from(words[4 * lane + byte])])
    }

    /// The entries that each lane's two indices name.
    #[inline(always)]
    pub(super) fn by_pairs<S: Simd>(&self, simd: S, pairs: &IndexPairs) -> [S::Words; 2] {
        // SAFETY: every index is below the capacity. A check or a mask here would cost a quarter of the speed.
        let entry = |index: u16| unsafe { *self.entries.get_unchecked(usize::from(index)) };
        [each_lane(simd, |lane| entry(pairs.0[lane][0])), each_lane(simd, |lane| entry(pairs.0[lane][1]))]
    }
}

#[inline(always)]
fn each_lane<S: Simd>(simd: S, word: impl Fn(usize) -> i32) -> S::Words {
    let mut words = [0; MOST_LANES];
    for (lane, slot) in words[..S::LANES].iter_mut().enumerate() {
        *slot = word(lane);
    }
    simd.load_words(bytemuck::bytes_of(&words))
}
