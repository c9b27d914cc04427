//! Codes that are indices of a grid's points, and the signs and scales that go with them.
//!
//! Weights stay as indices, since the points themselves would take up to half as much room again. Look-ups are most of
//! the cost, so each fetches a whole point, as nibbles, and signs are joined to the nibbles before those are unpacked.

use castiron_quant::codebook::{self, Grid};

use super::{
    block::EVEN_BYTES,
    group::{Block, Codes, Group},
    rounding::RUN,
};
use crate::simd::{Simd, Table};

pub const IQ1: Book<2048> = Book::new(codebook::IQ1);
pub const IQ2_XXS: Book<256> = Book::new(codebook::IQ2_XXS);
pub const IQ2_XS: Book<512> = Book::new(codebook::IQ2_XS);
pub const IQ2_S: Book<1024> = Book::new(codebook::IQ2_S);
pub const IQ3_XXS: Book<256> = Book::new(codebook::IQ3_XXS);
pub const IQ3_S: Book<512> = Book::new(codebook::IQ3_S);

/// The bit of a level's index that negates it: the top one of its nibble.
const SIGN_BIT: usize = 3;

/// Four points. Coordinate `i` is the index of a level, in byte `i % 4` and nibble `i / 4` of its word.
type Octets<S> = [<S as Simd>::Words; 4];

/// A grid, arranged for look-ups.
pub struct Book<const POINTS: usize> {
    /// Each point's levels, placed as in [`Octets`].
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
            let level = grid.packed[point] as i32 >> (bits * coordinate) & ((1 << bits) - 1);
            points[point] |= level << (coordinate % 4 * 8 + coordinate / 4 * 4);
            index += 1;
        }
        let (largest, mut codes, mut index) = (grid.levels[grid.levels.len() - 1], [0; 16], 0);
        while index < grid.levels.len() {
            codes[index] = largest + grid.levels[index];
            codes[index | 1 << SIGN_BIT] = largest - grid.levels[index];
            index += 1;
        }
        Self { points: Table::new(points, 16 - bits), codes, largest }
    }
}

impl<S: Simd> Block<'_, S> {
    /// A set of wide indices: the four bytes at `at`, under `bits` more bits each, which are `step` apart in `high`.
    #[inline(always)]
    pub fn join_indices(self, at: usize, high: S::Words, bits: usize, step: usize) -> [S::Words; 2] {
        let (simd, mut pairs) = (self.simd, [self.word(at); 2]);
        let high = self.above(self.extract(high, 0, 2 * step), 16, simd.shift_right(high, 2 * step));
        for (index, pair) in pairs.iter_mut().enumerate() {
            let high = simd.mask(simd.shift_right(high, index * step), 0x0001_0001 * ((1 << bits) - 1));
            *pair = self.above(simd.mask(simd.shift_right(*pair, 8 * index), EVEN_BYTES), 8, high);
        }
        pairs
    }

    /// The points that the four bytes at `at` name.
    #[inline(always)]
    pub fn points(self, book: &Book<256>, at: usize) -> [S::Words; 4] {
        self.simd.gather_bytes(&book.points, self.units(at, 4))
    }

    /// The points that one of the block's sets of wide indices names.
    #[inline(always)]
    pub fn wide_points<const POINTS: usize>(self, book: &Book<POINTS>, set: usize) -> [S::Words; 4] {
        let [first, third] = self.simd.gather_pairs(&book.points, &self.indices[set][0]);
        let [second, fourth] = self.simd.gather_pairs(&book.points, &self.indices[set][1]);
        [first, second, third, fourth]
    }

    /// Pairs eight points of four coordinates.
    #[inline(always)]
    pub fn paired(self, [a, b, c, d]: [S::Words; 4], [e, f, g, h]: [S::Words; 4]) -> Octets<S> {
        [self.above(a, 4, b), self.above(c, 4, d), self.above(e, 4, f), self.above(g, 4, h)]
    }

    /// The points' coordinates, in order.
    #[inline(always)]
    pub fn nibbles(self, octets: Octets<S>) -> Codes<S> {
        let mut codes = [octets[0]; RUN / 4];
        for (word, codes) in codes.iter_mut().enumerate() {
            *codes = self.simd.mask(self.simd.shift_right(octets[word / 2], word % 2 * 4), 0x0f0f_0f0f);
        }
        codes
    }

    /// Completes the seven signs in each byte with an eighth that makes their count even.
    #[inline(always)]
    fn even_signs(self, signs: S::Words) -> S::Words {
        const PARITIES: [i8; 16] = [0, -128, -128, 0, -128, 0, 0, -128, -128, 0, 0, -128, 0, -128, -128, 0];
        let folded = self.simd.mask(self.simd.xor(signs, self.simd.shift_right(signs, 4)), 0x0f0f_0f0f);
        self.simd.xor(signs, self.simd.look_up(PARITIES, folded))
    }

    /// `scale * ±level`, where a set bit of `signs` negates its weight.
    #[inline(always)]
    pub fn with_signs<const POINTS: usize>(
        self,
        book: &Book<POINTS>,
        mut octets: Octets<S>,
        signs: S::Words,
        scales: [S::Floats; 2],
    ) -> Group<S> {
        for (byte, octet) in octets.iter_mut().enumerate() {
            *octet = self.simd.xor(*octet, self.simd.mask(self.nibble_tops(signs, byte), 0x1111_1111 << SIGN_BIT));
        }
        self.centred(self.look_up(book.codes, self.nibbles(octets)), scales, book.largest.into())
    }

    /// The same from four u16 at `at`, which each have seven signs above an index.
    ///
    /// Their two words make a set as they are. So its middle points change places, as the signs do here.
    #[inline(always)]
    pub fn with_signs_above_indices(self, book: &Book<512>, set: usize, at: usize, scales: [S::Floats; 2]) -> Group<S> {
        let simd = self.simd;
        let (low, high) = (simd.shift_right(self.word(at), 9), simd.shift_right(self.word(at + 4), 1));
        let signs = self.even_signs(simd.xor(simd.mask(low, 0x007f_007f), simd.mask(high, 0x7f00_7f00)));
        let group = self.with_signs(book, self.wide_points(book, set), signs, scales);
        let [a, b, e, f, c, d, g, h] = group.codes;
        Group { codes: [a, b, c, d, e, f, g, h], ..group }
    }

    /// The 32 signs and the scale of a word that has four 7-bit sets of signs under a 4-bit scale.
    #[inline(always)]
    pub fn signs_under_scale(self, at: usize, unit: f32) -> (S::Words, S::Floats) {
        let (simd, word) = (self.simd, self.word(at));
        let halves = self.above(simd.mask(word, 0x3fff), 2, simd.mask(word, 0x3fff << 14));
        // Adding the upper set of each half to itself moves it to a byte of its own.
        let signs = simd.add_words(halves, simd.mask(halves, 0x3f80_3f80));
        (self.even_signs(signs), self.odd_scale(self.f16(0), self.extract(word, 28, 4), unit))
    }

    /// IQ1_M's weights in quarters, plus 4.5. The top bit of each of four nibbles moves a point down rather than up.
    #[inline(always)]
    pub fn shifted_quarters(self, mut octets: Octets<S>, nibbles: S::Words) -> Codes<S> {
        let simd = self.simd;
        let ups = simd.xor(self.above(nibbles, 16, nibbles), simd.splat_word(-1));
        for (index, octet) in octets.iter_mut().enumerate() {
            let up = simd.mul_halves(simd.mask(simd.shift_right(ups, 4 * index + 3), 0x0001_0001), 0x1111);
            *octet = self.above(up, 2, *octet);
        }
        self.nibbles(octets)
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
