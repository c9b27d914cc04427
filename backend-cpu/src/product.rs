//! The f32 micro-kernel, shared by float weights and both products of attention.

use crate::simd::Simd;

/// Two vectors of neighbouring columns.
pub type Pair<S> = [<S as Simd>::Floats; 2];

/// Rows of a matrix, each `stride` after the last.
#[derive(Clone, Copy)]
pub struct Strided<T> {
    pub values: T,
    pub stride: usize,
}

/// Adds `left * right` to the first `2 * LANES` columns of `sums`, for `rows` rows of `depth` values.
///
/// `right` loads one of its `depth` lines. A row's sum is taken in the order of the lines, whatever rows are beside it.
#[inline(always)]
pub fn accumulate<S: Simd>(
    simd: S,
    (rows, depth): (usize, usize),
    left: Strided<&[f32]>,
    right: impl Fn(usize) -> Pair<S> + Copy,
    sums: Strided<&mut [f32]>,
) {
    let mut done = 0;
    while done < rows {
        let left = Strided { values: &left.values[done * left.stride..], ..left };
        let sums = Strided { values: &mut sums.values[done * sums.stride..], stride: sums.stride };
        done += match rows - done {
            1 => tile::<S, 1>(simd, depth, left, right, sums),
            2 => tile::<S, 2>(simd, depth, left, right, sums),
            8 | 13.. if S::REGISTERS >= 32 => tile::<S, 8>(simd, depth, left, right, sums),
            3 | 5 => tile::<S, 3>(simd, depth, left, right, sums),
            4 | 7 | 8 => tile::<S, 4>(simd, depth, left, right, sums),
            _ => tile::<S, 6>(simd, depth, left, right, sums),
        };
    }
}

/// Keeps the sums of `ROWS` rows in registers, and returns that count.
#[inline(always)]
fn tile<S: Simd, const ROWS: usize>(
    simd: S,
    depth: usize,
    left: Strided<&[f32]>,
    right: impl Fn(usize) -> Pair<S>,
    sums: Strided<&mut [f32]>,
) -> usize {
    let mut rows = [&left.values[..depth]; ROWS];
    let mut totals = [[simd.splat(0.0); 2]; ROWS];
    for row in 0..ROWS {
        rows[row] = &left.values[row * left.stride..][..depth];
        let sums = &sums.values[row * sums.stride..];
        totals[row] = [simd.load(sums), simd.load(&sums[S::LANES..])];
    }
    for line in 0..depth {
        let columns = right(line);
        for (row, totals) in rows.iter().zip(&mut totals) {
            let value = simd.splat(row[line]);
            *totals = [simd.mul_add(value, columns[0], totals[0]), simd.mul_add(value, columns[1], totals[1])];
        }
    }
    for (row, totals) in totals.into_iter().enumerate() {
        let sums = &mut sums.values[row * sums.stride..];
        simd.store(totals[0], sums);
        simd.store(totals[1], &mut sums[S::LANES..]);
    }
    ROWS
}

/// A way of storing floats.
pub trait Element: Copy {
    const BYTES: usize;
    /// What loaded values must be multiplied by.
    const UNIT: f32 = 1.0;

    /// Exactly `2 * LANES` elements.
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> Pair<S>;

    /// The `2 * LANES` elements from `index` on.
    #[inline(always)]
    fn load_pair<S: Simd>(simd: S, bytes: &[u8], index: usize) -> Pair<S> {
        Self::load(simd, &bytes[index * Self::BYTES..][..2 * S::LANES * Self::BYTES])
    }
}

macro_rules! elements {
    ($($type:ty => |$simd:ident, $bytes:ident| $load:expr;)*) => {$(
        impl Element for $type {
            const BYTES: usize = size_of::<Self>();

            #[inline(always)]
            fn load<S: Simd>($simd: S, $bytes: &[u8]) -> Pair<S> {
                let (first, $bytes) = ($load, &$bytes[S::LANES * Self::BYTES..]);
                [first, $load]
            }
        }
    )*};
}

elements! {
    f32 => |simd, bytes| simd.reinterpret(simd.load_words(bytes));
    half::f16 => |simd, bytes| simd.load_f16(bytes);
    half::bf16 => |simd, bytes| simd.load_bf16(bytes);
    i8 => |simd, bytes| simd.convert(simd.load_i8(bytes));
}

/// An 8-bit float, which loads as the f16 with the same sign, exponent and fraction.
#[derive(Clone, Copy)]
pub struct E4M3;

impl Element for E4M3 {
    const BYTES: usize = 1;
    /// The biases of the two exponents differ by 8.
    const UNIT: f32 = 256.0;

    #[inline(always)]
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> Pair<S> {
        let bits = simd.mask(simd.shift_left(simd.load_i8_pairs(bytes), 7), !0x007f_007f);
        // The exponent's top bit now repeats the sign. It is cleared, unless a NaN's seven ones carry into it.
        let carried = simd.add_words(bits, simd.splat_word(0x0080_0080));
        simd.convert_f16_pairs(simd.xor(bits, simd.mask(carried, 0x4000_4000)))
    }
}
