//! What a quantized type gives the kernels: a way to unpack its blocks into groups.
//!
//! A lane is one row of the matrix, and a tile is a vector's worth of rows.

use super::rounding::RUN;
use crate::simd::{IndexPairs, Simd};

/// The largest [`Format::INDEX_SETS`].
const MOST_INDEX_SETS: usize = 16;

/// One for each of the tiles that go together. Where one goes alone, the second means nothing.
pub type Both<T> = [T; 2];

/// Four codes to a lane in each word.
pub type Codes<S> = [<S as Simd>::Words; RUN / 4];

/// Thirty-two weights in each lane, as `scale * code + offset`.
#[derive(Clone, Copy)]
pub struct Group<S: Simd> {
    pub codes: Codes<S>,
    /// For the first sixteen and for the rest. The second is unused unless the format has [`Format::HALVES`].
    pub scales: [S::Floats; 2],
    pub offsets: Offsets<S>,
}

/// A format always has the same kind, so the compiler keeps only that one's code.
#[derive(Clone, Copy)]
pub enum Offsets<S: Simd> {
    /// `-scale * zero`, for the code that stands for zero. It can be taken from the integer sums.
    Zero(i32),
    /// For each half, like the scales.
    Any([S::Floats; 2]),
}

/// One block of each lane's row, interleaved by [`Format::FIELDS`] with those of the tiles that go together.
#[derive(Clone, Copy)]
pub struct Block<'a, S> {
    pub simd: S,
    pub bytes: &'a [u8],
    /// Which of those tiles this is.
    pub tile: usize,
    /// The result of each [`Format::indices`].
    pub indices: &'a [[IndexPairs; 2]],
}

/// How the int8 kernel goes through a block's groups.
pub enum Walk {
    Looped,
    /// A row that is alone gets a copy of the loop for each group, in which its places and shifts are constants.
    Unrolled,
    /// Any rows get those copies. For one alone, the words that groups share stay in registers. That leaves no room for
    /// the codes, so they are unpacked again for a run that is refined.
    Resident,
}

/// A quantized type.
pub trait Format {
    /// The block's bytes from first to last, as counts of units and the units' size. The same unit of every lane's row
    /// is stored together, so that it loads as a vector.
    const FIELDS: &[(usize, usize)];
    /// The groups in a block.
    const GROUPS: usize;
    /// The bits that hold any code.
    const BITS: u32;
    /// Whether each half of a group has its own scale and offset.
    const HALVES: bool = false;
    const WALK: Walk = Walk::Looped;
    /// The sets of four grid indices in a block, if those are wider than a byte.
    const INDEX_SETS: usize = 0;

    /// One such set: the first and the third index in the halves of one word, and the other two in another.
    fn indices<S: Simd>(_block: Block<S>, _set: usize) -> [S::Words; 2] {
        unreachable!("the format has no such sets")
    }

    /// The block's group of that index.
    fn unpack<S: Simd>(block: Block<S>, index: usize) -> Group<S>;
}

pub const fn block_bytes(fields: &[(usize, usize)]) -> usize {
    match fields {
        [] => 0,
        [(count, size), rest @ ..] => *count * *size + block_bytes(rest),
    }
}

/// The tiles that are multiplied together, so that one load of activations serves them all: one or two.
pub const fn tiles_together<S: Simd>() -> usize {
    S::REGISTERS / 16
}

/// Makes blocks of bytes, and holds their indices.
///
/// Look-ups load indices one by one, which is slow just after a vector has been stored there. So all of a block's are
/// worked out before the first is used.
pub struct Opener(Both<[[IndexPairs; 2]; MOST_INDEX_SETS]>);

impl Opener {
    pub const EMPTY: Self = Self([[[IndexPairs::ZEROS; 2]; _]; _]);

    /// Takes the bytes of one block of the tiles that go together.
    #[inline(always)]
    pub fn open<'a, S: Simd, F: Format>(&'a mut self, simd: S, bytes: &'a [u8]) -> Both<Block<'a, S>> {
        let mut blocks = [0, 1].map(|tile| Block { simd, bytes, tile, indices: &[] });
        for (block, indices) in blocks.iter_mut().zip(&mut self.0[..tiles_together::<S>()]) {
            for (set, pairs) in indices[..F::INDEX_SETS].iter_mut().enumerate() {
                for (pairs, halves) in pairs.iter_mut().zip(F::indices(*block, set)) {
                    pairs.store(simd, halves);
                }
            }
            block.indices = indices;
        }
        blocks
    }
}
