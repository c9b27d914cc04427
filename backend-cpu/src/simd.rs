//! The few vector operations that kernels are written in.
//!
//! Every kernel is written once, generic over [`Simd`], and an instruction set is one implementation of it. Kernels and
//! all they call are `#[inline(always)]`, so that they are compiled within [`Simd::enable`] with its instructions.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod table;
mod tiles;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
pub use table::{IndexPairs, Table};
pub use tiles::{Line, NoTiles, Square, Tiles};
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// The 32-bit lanes of the widest vector.
pub const MOST_LANES: usize = 16;

/// How far ahead a stream is asked for. The processor's own prefetcher stops at each page.
const READ_AHEAD: usize = 4096;
/// The same for each of two levels of cache, on the Xeons that have tiles. They are far from their memory, and only
/// their second level can wait for enough lines at once.
const READ_AHEAD_IN_STAGES: [usize; 2] = [1024, 8192];

/// An instruction set. A value of the type is the proof that this processor has it.
///
/// Loads and stores take the start of a slice, and panic if it is too short.
pub trait Simd: Copy + Send + Sync + 'static {
    /// The 32-bit lanes in a vector: at most [`MOST_LANES`].
    const LANES: usize;
    /// The vectors that a kernel can keep in registers.
    const REGISTERS: usize;
    /// Whether [`dot`](Self::dot) reads 8-bit codes as signed. Narrower codes are always unsigned.
    const SIGNED_BYTES: bool;

    /// An f32 in each lane.
    type Floats: Copy;
    /// An i32, or four bytes, in each lane.
    type Words: Copy;
    /// The kind of matrix unit that may come with it.
    type Tiles: Tiles<Self>;

    /// The matrix unit, if there is one and it may be used.
    #[inline(always)]
    fn tiles(self) -> Option<Self::Tiles> {
        None
    }

    /// Runs `kernel`, which must be `#[inline(always)]`, with this set's instructions.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8]) -> Self::Floats;
    fn store(self, vector: Self::Floats, values: &mut [f32]);
    /// Rounds to the nearest.
    fn store_f16(self, vector: Self::Floats, bytes: &mut [u8]);
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, fused where that is fast.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `then` where `a < b`, and elsewhere `otherwise`.
    fn if_less(self, a: Self::Floats, b: Self::Floats, then: Self::Floats, otherwise: Self::Floats) -> Self::Floats;
    /// The sum of the lanes.
    fn total(self, vector: Self::Floats) -> f32;
    /// The largest lane, of which none is NaN.
    fn top(self, vector: Self::Floats) -> f32;
    fn bits(self, vector: Self::Floats) -> Self::Words;

    fn splat_word(self, word: i32) -> Self::Words;
    fn load_words(self, bytes: &[u8]) -> Self::Words;
    /// Widens one u16 into each lane.
    fn load_u16(self, bytes: &[u8]) -> Self::Words;
    /// Widens one i8 into each lane.
    fn load_i8(self, bytes: &[u8]) -> Self::Words;
    /// Widens `2 * LANES` i8 into the halves of the lanes.
    fn load_i8_pairs(self, bytes: &[u8]) -> Self::Words;
    /// Stores the low byte of each lane.
    fn store_i8(self, words: Self::Words, bytes: &mut [u8]);
    fn total_words(self, words: Self::Words) -> i32;
    fn top_word(self, words: Self::Words) -> i32;
    fn max_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, words: Self::Words, bits: usize) -> Self::Words;
    /// Shifts zeros in.
    fn shift_right(self, words: Self::Words, bits: usize) -> Self::Words;
    /// The value of each i32.
    fn convert(self, words: Self::Words) -> Self::Floats;
    /// The value of each f16, whose lane holds nothing else.
    fn convert_f16(self, words: Self::Words) -> Self::Floats;
    /// The values of `2 * LANES` f16, in order.
    fn convert_f16_pairs(self, words: Self::Words) -> [Self::Floats; 2];
    /// The floats that have these bits.
    fn reinterpret(self, words: Self::Words) -> Self::Floats;
    /// Replaces each byte, which is below 16, with its entry in the table.
    fn look_up(self, table: [i8; 16], indices: Self::Words) -> Self::Words;
    /// Copies one byte of each lane to all four.
    fn repeat_byte(self, words: Self::Words, byte: usize) -> Self::Words;
    /// Multiplies each u16, and keeps the product's low half.
    fn mul_halves(self, words: Self::Words, factor: u16) -> Self::Words;
    /// The same for the high half.
    fn mul_halves_high(self, words: Self::Words, factor: u16) -> Self::Words;
    fn store_words(self, words: Self::Words, bytes: &mut [u8]);

    /// The entries that the four bytes of each lane's word name.
    ///
    /// They load one by one, which is faster than AMD's gathers and than those that Intel's microcode has slowed.
    #[inline(always)]
    fn gather_bytes(self, table: &Table<256>, words: &[u8]) -> [Self::Words; 4] {
        let mut found = [self.splat_word(0); 4];
        for (byte, found) in found.iter_mut().enumerate() {
            *found = table.by_byte(self, words, byte);
        }
        found
    }

    /// The same for two wider indices, which give any value unless they are below the table's length.
    #[inline(always)]
    fn gather_pairs<const LEN: usize>(self, table: &Table<LEN>, pairs: &IndexPairs) -> [Self::Words; 2] {
        table.by_pairs(self, pairs)
    }

    /// In each lane, `start` plus the products of its codes with the same activations.
    ///
    /// There are four or eight words of each. A code has `bits` bits, and an activation is an i8 other than -128.
    fn dot(self, bits: u32, start: Self::Words, codes: &[Self::Words], activations: &[i32]) -> Self::Words;

    /// Asks for a line to be brought to the second-level cache. The address need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// The same for the first-level cache.
    #[inline(always)]
    fn prefetch_near(self, _address: *const u8) {}

    /// For a kernel that reads a long stream and has come to these bytes, asks for as many further on.
    #[inline(always)]
    fn read_ahead(self, start: *const u8, bytes: usize) {
        let lines = (0..bytes.div_ceil(64)).map(|line| start.wrapping_add(64 * line));
        if self.tiles().is_some() {
            for line in lines {
                self.prefetch(line.wrapping_add(READ_AHEAD_IN_STAGES[1]));
                self.prefetch_near(line.wrapping_add(READ_AHEAD_IN_STAGES[0]));
            }
        } else {
            for line in lines {
                self.prefetch_near(line.wrapping_add(READ_AHEAD));
            }
        }
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8]) -> Self::Floats {
        self.reinterpret(self.shift_left(self.load_u16(bytes), 16))
    }

    #[inline(always)]
    fn mask(self, words: Self::Words, mask: i32) -> Self::Words {
        self.and(words, self.splat_word(mask))
    }
}

/// Makes the calling function align its frame. The compiler would otherwise spill vectors across cache lines, and on
/// some stacks across pages, which has made a kernel three times slower.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn align_frame() {
    #[repr(align(64))]
    struct Anchor(#[expect(dead_code)] std::mem::MaybeUninit<u8>);
    std::hint::black_box(&mut Anchor(std::mem::MaybeUninit::uninit()));
}

/// Implements methods of [`Simd`] whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the processor has the instructions, and each load or store first cuts its
            // slice to the length that it touches.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
