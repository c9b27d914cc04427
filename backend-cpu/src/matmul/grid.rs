//! Codes that are indices of a grid's points, and the signs and scales that go with them.
//!
//! Weights stay as indices, since the points themselves would take up to half as much room again. Look-ups are most of
//! the cost, so a point is kept in 16 bits and each lane fetches two at once.

use castiron_quant::codebook::{self, Grid};

use super::{
    block::EVEN_BYTES,
    integer::{Block, Codes, Group},
    rounding::RUN,
};
use crate::simd::{Simd, Table};

pub const IQ1: Book<2048> = Book::new(codebook::IQ1);
pub const IQ2_XXS: Book<256> = Book::new(codebook::IQ2_XXS);
pub const IQ2_XS: Book<512> = Book::new(codebook::IQ2_XS);
pub const IQ2_S: Book<1024> = Book::new(codebook::IQ2_S);
pub const IQ3_XXS: Book<256> = Book::new(codebook::IQ3_XXS);
pub const IQ3_S: Book<512> = Book::new(codebook::IQ3_S);

/// The bit of a level's index that negates it.
const SIGN_BIT: usize = 3;

/// Four indices in each lane: the first and third in the halves of one word, the second and fourth in another. Bits
/// beyond a grid's size are ignored.
type Indices<S> = [<S as Simd>::Words; 2];

/// A grid, arranged for look-ups.
pub struct Book<const POINTS: usize> {
    /// Each point's levels, placed for [`Block::points`].
    points: Table<POINTS>,
    /// `largest + level` for each level, and from `1 << SIGN_BIT` on, `largest - level`.
    codes: [i8; 16],
    largest: i8,
}

impl<const POINTS: usize> Book<POINTS> {
    const fn new<const WIDTH: usize>(grid: Grid<WIDTH>) -> Self {
        assert!(grid.packed.len() == POINTS);
        let (bits, mut points, mut index) = (16 / WIDTH, [0; POINTS], 0);
        while index < POINTS * WIDTH {
            let (point, coordinate) = (index / WIDTH, index % WIDTH);
            let level = grid.packed[point] >> (bits * coordinate) & ((1 << bits) - 1);
            let place = coordinate % 4 * 8 + coordinate / 4 * 4;
            points[point] |= level << if place < 16 { place } else { place - (16 - bits) };
            index += 1;
        }
        let (largest, mut codes, mut index) = (grid.levels[grid.levels.len() - 1], [0; 16], 0);
        while index < grid.levels.len() {
            codes[index] = largest + grid.levels[index];
            codes[index | 1 << SIGN_BIT] = largest - grid.levels[index];
            index += 1;
        }
        Self { points: Table::new(points), codes, largest }
    }
}

impl<S: Simd> Block<'_, S> {
    /// Four indices of a byte each.
    #[inline(always)]
    pub fn indices(self, at: usize) -> Indices<S> {
        let (simd, bytes) = (self.simd, self.word(at));
        [simd.mask(bytes, EVEN_BYTES), simd.mask(simd.shift_right(bytes, 8), EVEN_BYTES)]
    }

    /// The same under `bits` more bits each, which are `step` apart in `high`.
    #[inline(always)]
    pub fn wide_indices(self, at: usize, high: S::Words, bits: usize, step: usize) -> Indices<S> {
        let (simd, mut indices) = (self.simd, self.indices(at));
        let high = self.above(self.extract(high, 0, 2 * step), 16, simd.shift_right(high, 2 * step));
        for (pair, indices) in indices.iter_mut().enumerate() {
            let high = simd.mask(simd.shift_right(high, pair * step), 0x0001_0001 * ((1 << bits) - 1));
            *indices = self.above(*indices, 8, high);
        }
        indices
    }

    /// The indices and the 32 signs of four u16, which each have seven signs above nine bits of index.
    #[inline(always)]
    pub fn indices_under_signs(self, at: usize) -> (Indices<S>, S::Words) {
        let simd = self.simd;
        let even = self.above(self.u16(at), 16, self.u16(at + 4));
        let odd = self.above(self.u16(at + 2), 16, self.u16(at + 6));
        let (low, high) = (simd.shift_right(even, 9), simd.shift_right(odd, 1));
        ([even, odd], self.even_signs(simd.xor(simd.mask(low, 0x007f_007f), simd.mask(high, 0x7f00_7f00))))
    }

    /// Four points. Coordinate `i` takes `bits` bits of byte `i % 4`, from bit `i / 4 * 4`; the other bits are stray.
    #[inline(always)]
    fn points<const POINTS: usize>(self, book: &Book<POINTS>, indices: Indices<S>, bits: usize) -> [S::Words; 4] {
        let simd = self.simd;
        let pairs = [simd.gather_pairs(&book.points, indices[0]), simd.gather_pairs(&book.points, indices[1])];
        let mut points = [pairs[0]; 4];
        for (index, point) in points.iter_mut().enumerate() {
            let packed = self.extract(pairs[index % 2], index / 2 * 16, 16);
            *point = self.above(packed, 16 - bits, packed);
        }
        points
    }

    /// The levels' indices of four points of eight coordinates.
    #[inline(always)]
    pub fn octets<const POINTS: usize>(self, book: &Book<POINTS>, indices: Indices<S>) -> Codes<S> {
        let (points, mut codes) = (self.points(book, indices, 2), [indices[0]; RUN / 4]);
        for (word, codes) in codes.iter_mut().enumerate() {
            *codes = self.simd.mask(self.simd.shift_right(points[word / 2], word % 2 * 4), 0x0303_0303);
        }
        codes
    }

    /// The levels' indices of eight points of four coordinates.
    #[inline(always)]
    pub fn quartets<const POINTS: usize>(self, book: &Book<POINTS>, indices: [Indices<S>; 2]) -> Codes<S> {
        let points = [self.points(book, indices[0], 4), self.points(book, indices[1], 4)];
        let mut codes = [points[0][0]; RUN / 4];
        for (word, codes) in codes.iter_mut().enumerate() {
            *codes = self.simd.mask(points[word / 4][word % 4], 0x0707_0707);
        }
        codes
    }

    /// Completes the seven signs in each byte with an eighth that makes their count even.
    #[inline(always)]
    fn even_signs(self, signs: S::Words) -> S::Words {
        let mut parities = signs;
        for distance in [4, 2, 1] {
            parities = self.above(parities, distance, parities);
        }
        self.simd.xor(signs, self.simd.mask(parities, !0x7f7f_7f7f))
    }

    /// `scale * ±level`, where a set bit of `signs` negates its weight.
    #[inline(always)]
    pub fn with_signs<const POINTS: usize>(
        self,
        book: &Book<POINTS>,
        levels: Codes<S>,
        signs: S::Words,
        scales: [S::Floats; 2],
    ) -> Group<S> {
        let codes = self.look_up(book.codes, self.join(levels, 0, self.spread(signs, SIGN_BIT)));
        self.centred(codes, scales, book.largest.into())
    }

    /// The same from a word of four 7-bit sets of signs and a 4-bit scale.
    #[inline(always)]
    pub fn with_signs_and_scale<const POINTS: usize>(
        self,
        book: &Book<POINTS>,
        levels: Codes<S>,
        word: S::Words,
        unit: f32,
    ) -> Group<S> {
        let mut signs = self.simd.splat_word(0);
        for set in 0..4 {
            signs = self.above(signs, set, self.simd.mask(word, 0x7f << (7 * set)));
        }
        let scale = self.odd_scale(self.f16(0), self.extract(word, 28, 4), unit);
        self.with_signs(book, levels, self.even_signs(signs), [scale; 2])
    }

    /// IQ1_M's weights in quarters, plus 4.5. The top bit of each of four nibbles moves a point down rather than up.
    #[inline(always)]
    pub fn shifted_quarters(self, mut levels: Codes<S>, nibbles: S::Words) -> Codes<S> {
        let (simd, ups) = (self.simd, self.simd.xor(nibbles, self.simd.splat_word(-1)));
        for (word, levels) in levels.iter_mut().enumerate() {
            let up = simd.mul_words(self.extract(ups, word / 2 * 4 + 3, 1), simd.splat_word(0x0101_0101));
            *levels = self.above(up, 2, *levels);
        }
        levels
    }

    /// The f16 in the top nibbles of four u16, lowest first.
    #[inline(always)]
    pub fn scattered_f16(self, at: usize) -> S::Floats {
        let mut bits = self.simd.splat_word(0);
        for nibble in 0..4 {
            bits = self.above(bits, 4 * nibble, self.extract(self.u16(at + 2 * nibble), 12, 4));
        }
        self.simd.convert_f16(bits)
    }

    /// `d * (2 * scale + 1) * unit`.
    #[inline(always)]
    pub fn odd_scale(self, d: S::Floats, scale: S::Words, unit: f32) -> S::Floats {
        let simd = self.simd;
        simd.mul(d, simd.mul_add(simd.convert(scale), simd.splat(2.0 * unit), simd.splat(unit)))
    }

    /// The same for two neighbouring scales of `bits` bits, from bit `first` of `word`.
    #[inline(always)]
    pub fn odd_scales(self, d: S::Floats, word: S::Words, first: usize, bits: usize, unit: f32) -> [S::Floats; 2] {
        let (low, high) = (self.extract(word, first, bits), self.extract(word, first + bits, bits));
        [self.odd_scale(d, low, unit), self.odd_scale(d, high, unit)]
    }
}
