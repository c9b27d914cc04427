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

    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Floats;

    /// The `2 * LANES` elements from `index` on.
    #[inline(always)]
    fn load_pair<S: Simd>(simd: S, bytes: &[u8], index: usize) -> Pair<S> {
        let bytes = &bytes[index * Self::BYTES..][..2 * S::LANES * Self::BYTES];
        [Self::load(simd, bytes), Self::load(simd, &bytes[S::LANES * Self::BYTES..])]
    }
}

macro_rules! elements {
    ($($type:ty => |$simd:ident, $bytes:ident| $load:expr;)*) => {$(
        impl Element for $type {
            const BYTES: usize = size_of::<Self>();

            #[inline(always)]
            fn load<S: Simd>($simd: S, $bytes: &[u8]) -> S::Floats {
                $load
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
