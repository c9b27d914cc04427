//! Products in f32, with no rounding of the activations.

use castiron_graph::Weight;

use super::{STRIP, Sums, activations::Band};
use crate::{
    product::{Element, Strided, accumulate},
    simd::Simd,
};

/// The columns of a strip that are decoded at once: whole blocks of any type, and 32 KiB in all.
const DECODED_COLUMNS: usize = 256;

/// Adds the products of a strip's tiles, of `2 * LANES` rows each, with the band's rows to `sums`.
pub fn multiply<S: Simd, E: Element>(simd: S, strip: &[u8], band: &Band, sums: &mut Sums) {
    let inputs = strip.len() / (STRIP * E::BYTES);
    multiply_columns::<S, E>(simd, strip, band.rows, Strided { values: &band.values, stride: inputs }, sums);
}

fn multiply_columns<S: Simd, E: Element>(simd: S, strip: &[u8], rows: usize, left: Strided<&[f32]>, sums: &mut Sums) {
    let (depth, lanes) = (strip.len() / (STRIP * E::BYTES), 2 * S::LANES);
    simd.enable(
        #[inline(always)]
        || {
            for (index, tile) in strip.chunks_exact(depth * lanes * E::BYTES).enumerate() {
                let sums = Strided { values: &mut sums.0.as_flattened_mut()[index * lanes..], stride: STRIP };
                accumulate(
                    simd,
                    (rows, depth),
                    left,
                    #[inline(always)]
                    |line| E::load_pair(simd, tile, line * 2 * S::LANES),
                    sums,
                );
            }
        },
    )
}

/// The same for a type with no unpacker, whose rows go through the reference decoder each time.
pub fn decode_and_multiply<S: Simd>(simd: S, weight: &Weight, strip: usize, band: &Band, sums: &mut Sums) {
    let (weight_type, inputs, lanes) = (weight.weight_type(), weight.inputs(), 2 * S::LANES);
    let bytes = |columns: usize| columns / weight_type.block_len() * weight_type.block_bytes();
    let rows = weight.rows(strip * STRIP..weight.outputs().min((strip + 1) * STRIP));
    let (mut decoded, mut tiles) = ([0.0; DECODED_COLUMNS], [0.0f32; STRIP * DECODED_COLUMNS]);
    for start in (0..inputs).step_by(DECODED_COLUMNS) {
        let depth = DECODED_COLUMNS.min(inputs - start);
        for (index, row) in rows.chunks_exact(weight.row_bytes()).enumerate() {
            weight_type.decode(&row[bytes(start)..bytes(start + depth)], &mut decoded[..depth]);
            let lines = tiles[index / lanes * lanes * depth..].chunks_exact_mut(lanes);
            lines.zip(&decoded[..depth]).for_each(|(line, &weight)| line[index % lanes] = weight);
        }
        let left = Strided { values: &band.values[start..], stride: inputs };
        multiply_columns::<S, f32>(simd, bytemuck::cast_slice(&tiles[..STRIP * depth]), band.rows, left, sums);
    }
}
