//! The tables that the IQ and 4-bit float types index. Their values are part of the GGUF formats, which ggml defines.

mod iq1;
mod iq2;
mod iq3;

pub use iq1::IQ1;
pub use iq2::{IQ2_S, IQ2_XS, IQ2_XXS};
pub use iq3::{IQ3_S, IQ3_XXS};

/// The levels of IQ4_NL and IQ4_XS.
pub const IQ4: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the value of each 4-bit float of MXFP4 and NVFP4, which makes them integers.
pub const E2M1_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Points of `WIDTH` coordinates, each of which is one of a few levels.
///
/// ```
/// use castiron_quant::codebook::IQ2_XXS;
///
/// assert_eq!((IQ2_XXS.levels, IQ2_XXS.packed[1]), (&[8, 25, 43][..], 0x0002));
/// assert_eq!(IQ2_XXS.point(1), [43, 8, 8, 8, 8, 8, 8, 8]);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Grid<const WIDTH: usize> {
    /// The values that a coordinate takes, in rising order.
    pub levels: &'static [i8],
    /// Each point as `WIDTH` indices into `levels`, of `16 / WIDTH` bits each, the first in the lowest bits.
    pub packed: &'static [u16],
}

impl<const WIDTH: usize> Grid<WIDTH> {
    /// The coordinates of a point.
    ///
    /// # Panics
    ///
    /// If the grid has no such point.
    pub fn point(&self, index: usize) -> [i8; WIDTH] {
        let (packed, bits) = (usize::from(self.packed[index]), 16 / WIDTH);
        std::array::from_fn(|i| self.levels[packed >> (bits * i) & ((1 << bits) - 1)])
    }
}
