//! Products in f32, with no rounding of the activations.

use super::{SEGMENT, STRIP, Sums, activations::Band, matrix::Layout};
use crate::{
    product::{Element, Strided, accumulate},
    simd::Simd,
};

/// Up to this many rows, converting 8-bit weights again for each few rows costs less than keeping them. Wider weights
/// convert as they load.
const FEW_ROWS: usize = 12;
/// The weights in a [`Panel`], which stays in the first-level cache.
const PANEL: usize = 4096;

/// Some lines of a tile, widened to f32.
#[repr(align(64))]
struct Panel([f32; PANEL]);

pub fn layout<S: Simd, E: Element>() -> Layout<S> {
    let fields = const { &[(1, E::BYTES)] };
    Layout { fields, lanes: 2 * S::LANES, unit: E::UNIT, kernel: multiply::<S, E>, decoder: None }
}

/// Adds the products of a strip's tiles with the band's rows to `sums`.
fn multiply<S: Simd, E: Element>(simd: S, strip: &[u8], band: &Band, sums: &mut Sums) {
    let (depth, lanes) = (strip.len() / (STRIP * E::BYTES), 2 * S::LANES);
    for (index, tile) in strip.chunks_exact(depth * lanes * E::BYTES).enumerate() {
        let segments = tile.chunks(SEGMENT * lanes * E::BYTES).skip(band.first_segment);
        for (lines, values) in segments.zip(band.floats.chunks(band.rows * SEGMENT)) {
            let sums = &mut sums.0.as_flattened_mut()[index * lanes..];
            if E::BYTES == 1 && band.rows > FEW_ROWS {
                widen_and_multiply::<S, E>(simd, lines, band.rows, values, sums);
            } else {
                multiply_lines::<S, E>(simd, lines, band.rows, values, sums);
            }
        }
    }
}

/// Converts each weight once for all rows. The sums keep their order, and so their bits.
fn widen_and_multiply<S: Simd, E: Element>(simd: S, tile: &[u8], rows: usize, left: &[f32], sums: &mut [f32]) {
    let mut panel = Panel([0.0; PANEL]);
    for (index, lines) in tile.chunks(PANEL * E::BYTES).enumerate() {
        let panel = &mut panel.0[..lines.len() / E::BYTES];
        simd.enable(
            #[inline(always)]
            || {
                for (line, values) in panel.chunks_exact_mut(2 * S::LANES).enumerate() {
                    let [first, second] = E::load_pair(simd, lines, line * 2 * S::LANES);
                    simd.store(first, values);
                    simd.store(second, &mut values[S::LANES..]);
                }
            },
        );
        let left = &left[index * PANEL / (2 * S::LANES)..];
        multiply_lines::<S, f32>(simd, bytemuck::cast_slice(panel), rows, left, sums);
    }
}

/// Multiplies lines of `2 * LANES` weights, each by one column of a segment's rows.
fn multiply_lines<S: Simd, E: Element>(simd: S, lines: &[u8], rows: usize, left: &[f32], sums: &mut [f32]) {
    simd.enable(
        #[inline(always)]
        || {
            accumulate(
                simd,
                (rows, lines.len() / (2 * S::LANES * E::BYTES)),
                Strided { values: left, stride: SEGMENT },
                #[inline(always)]
                |line| {
                    let line_bytes = 2 * S::LANES * E::BYTES;
                    simd.read_ahead(lines.as_ptr().wrapping_add(line * line_bytes), line_bytes);
                    E::load_pair(simd, lines, line * 2 * S::LANES)
                },
                Strided { values: sums, stride: STRIP },
            );
        },
    )
}
