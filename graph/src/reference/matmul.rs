//! The matrix product in f64, blocked just enough to score a real model in a minute.
//!
//! A task decodes a panel of the matrix once, and runs all rows past it a few at a time. Each sum is taken in the
//! order of the inputs.

use rayon::prelude::*;

use crate::Weight;

/// Outputs in a task.
const PANEL: usize = 32;
/// Rows whose sums stay in registers together.
const ROWS: usize = 6;

/// Each row of `x` times the transposed matrix.
pub fn matmul(x: &[f64], weight: &Weight) -> Vec<f64> {
    let (inputs, outputs) = (weight.inputs(), weight.outputs());
    if x.is_empty() {
        return Vec::new();
    }
    let blocks: Vec<Vec<[f64; ROWS]>> =
        x.par_chunks(ROWS * inputs).map(|rows| transpose(rows.chunks(inputs), inputs)).collect();
    let panels: Vec<Vec<[f64; PANEL]>> = (0..outputs.div_ceil(PANEL))
        .into_par_iter()
        .map(|panel| {
            let mut decoded = vec![0.0; PANEL * inputs];
            for (output, row) in (panel * PANEL..outputs).zip(decoded.chunks_mut(inputs)) {
                weight.decode_row(output, row);
            }
            multiply_widest(&blocks, &transpose(decoded.chunks(inputs), inputs))
        })
        .collect();

    let mut result = vec![0.0; x.len() / inputs * outputs];
    result.par_chunks_mut(outputs).enumerate().for_each(|(row, result)| {
        for (result, panel) in result.chunks_mut(PANEL).zip(&panels) {
            result.iter_mut().zip(panel[row]).for_each(|(result, sum)| *result = sum * f64::from(weight.scale()));
        }
    });
    result
}

/// The columns of at most `N` rows, padded with zeros.
fn transpose<'a, T: Copy + Default + 'a, const N: usize>(
    rows: impl Iterator<Item = &'a [T]>,
    width: usize,
) -> Vec<[T; N]>
where
    [T; N]: Default,
{
    let mut columns = vec![<[T; N]>::default(); width];
    for (index, row) in rows.enumerate() {
        columns.iter_mut().zip(row).for_each(|(column, &value)| column[index] = value);
    }
    columns
}

/// Calls [`multiply`] as compiled for the widest vectors that this processor has.
fn multiply_widest(blocks: &[Vec<[f64; ROWS]>], panel: &[[f32; PANEL]]) -> Vec<[f64; PANEL]> {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512(blocks: &[Vec<[f64; ROWS]>], panel: &[[f32; PANEL]]) -> Vec<[f64; PANEL]> {
            multiply::<32, true>(blocks, panel)
        }
        #[target_feature(enable = "avx,fma")]
        fn avx(blocks: &[Vec<[f64; ROWS]>], panel: &[[f32; PANEL]]) -> Vec<[f64; PANEL]> {
            multiply::<8, true>(blocks, panel)
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the processor has the feature.
            return unsafe { avx512(blocks, panel) };
        }
        if is_x86_feature_detected!("fma") {
            // SAFETY: the processor has FMA, which implies AVX.
            return unsafe { avx(blocks, panel) };
        }
    }
    multiply::<4, false>(blocks, panel)
}

/// The panel's products with every row, `WIDTH` outputs at a time.
///
/// Its arithmetic is in no closure: one that is not inlined loses the caller's instruction set, and runs a hundred
/// times slower.
#[inline(always)]
fn multiply<const WIDTH: usize, const FUSED: bool>(
    blocks: &[Vec<[f64; ROWS]>],
    panel: &[[f32; PANEL]],
) -> Vec<[f64; PANEL]> {
    let mut products = vec![[0.0; PANEL]; blocks.len() * ROWS];
    for (block, products) in blocks.iter().zip(products.chunks_exact_mut(ROWS)) {
        for start in (0..PANEL).step_by(WIDTH) {
            let mut sums = [[0.0; WIDTH]; ROWS];
            for (x, weights) in block.iter().zip(panel) {
                // Written out for each row, which keeps the sums in registers.
                let (weights, [a, b, c, d, e, f]) = (&weights[start..][..WIDTH], &mut sums);
                add::<WIDTH, FUSED>(a, x[0], weights);
                add::<WIDTH, FUSED>(b, x[1], weights);
                add::<WIDTH, FUSED>(c, x[2], weights);
                add::<WIDTH, FUSED>(d, x[3], weights);
                add::<WIDTH, FUSED>(e, x[4], weights);
                add::<WIDTH, FUSED>(f, x[5], weights);
            }
            for (row, sums) in products.iter_mut().zip(sums) {
                row[start..][..WIDTH].copy_from_slice(&sums);
            }
        }
    }
    products
}

#[inline(always)]
fn add<const WIDTH: usize, const FUSED: bool>(sums: &mut [f64; WIDTH], x: f64, weights: &[f32]) {
    for i in 0..WIDTH {
        let weight = f64::from(weights[i]);
        sums[i] = if FUSED { x.mul_add(weight, sums[i]) } else { x * weight + sums[i] };
    }
}
