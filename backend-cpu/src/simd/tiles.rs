//! A unit that multiplies tiles of bf16.

use super::Simd;

/// Thirty-two bf16.
pub type Line = [u16; Square::SIDE];

/// Thirty-two terms of each of 32 rows or columns.
///
/// On the left of a product, a line is a row. On the right, a line holds two neighbouring terms of each of 16 columns in
/// turn: the first 16 lines are for the first 16 columns.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Square(pub [Line; Square::SIDE]);

impl Square {
    pub const SIDE: usize = 32;
    pub const ZEROS: Self = Self([[0; Self::SIDE]; Self::SIDE]);
}

/// A tile unit, beside an instruction set that has 16 lanes and reads all codes as unsigned.
pub trait Tiles<S: Simd>: Copy + Send + Sync {
    /// Like [`Simd::enable`], with the conversions to bf16 too.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Rounds to the nearest.
    fn narrow(self, values: &[f32; Square::SIDE]) -> Line;

    /// The same for a lane of each vector in turn.
    fn interleave(self, even: S::Floats, odd: S::Floats) -> Line;

    /// Runs `work` with this thread's tiles ready for [`multiply`](Self::multiply).
    fn configured(self, work: impl FnOnce());

    /// Adds the product of each pair of squares to `sums`, which start from zero if `fresh`. Meanwhile it asks for the
    /// bytes `ahead`.
    fn multiply(
        self,
        left: &[Square],
        right: &[Square],
        sums: &mut [[f32; Square::SIDE]; Square::SIDE],
        fresh: bool,
        ahead: [&[u8]; 2],
    );
}

/// For instruction sets that never have one. As there is no such value, the code that needs one is dropped.
#[derive(Clone, Copy)]
pub enum NoTiles {}

impl<S: Simd> Tiles<S> for NoTiles {
    fn enable<R>(self, _: impl FnOnce() -> R) -> R {
        match self {}
    }

    fn narrow(self, _: &[f32; Square::SIDE]) -> Line {
        match self {}
    }

    fn interleave(self, _: S::Floats, _: S::Floats) -> Line {
        match self {}
    }

    fn configured(self, _: impl FnOnce()) {}

    fn multiply(self, _: &[Square], _: &[Square], _: &mut [[f32; Square::SIDE]; Square::SIDE], _: bool, _: [&[u8]; 2]) {
    }
}
