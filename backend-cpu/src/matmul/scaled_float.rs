//! Products in f32 with 8-bit floats that have a scale for each block.

use super::{SEGMENT, STRIP, Sums, activations::Band, matrix::Layout};
use crate::{
    product::{E4M3, Element, Pair, Strided, accumulate},
    simd::Simd,
};

/// The rows that [`accumulate`] takes in one pass. For more, converting each weight once and keeping it costs less.
const FEW_ROWS: usize = 6;

/// The layout for blocks of an f32 scale and `LEN` codes.
pub fn layout<S: Simd, const LEN: usize>() -> Layout<S> {
    Layout {
        fields: const { &[(1, 4), (LEN, 1)] },
        lanes: 2 * S::LANES,
        decoder: None,
        unit: E4M3::UNIT,
        kernel: multiply::<S, LEN>,
    }
}

fn multiply<S: Simd, const LEN: usize>(simd: S, strip: &[u8], band: &Band, sums: &mut Sums) {
    let (blocks, lanes) = (strip.len() / (STRIP * (4 + LEN)), 2 * S::LANES);
    simd.enable(
        #[inline(always)]
        || {
            let mut kept: [Pair<S>; LEN] = [[simd.splat(0.0); 2]; LEN];
            for (index, block) in strip.chunks_exact((4 + LEN) * lanes).enumerate() {
                let (scales, codes) = (f32::load_pair(simd, block, 0), &block[4 * lanes..]);
                let column = index % blocks * LEN;
                let left = Strided {
                    values: &band.floats[column / SEGMENT * band.rows * SEGMENT + column % SEGMENT..],
                    stride: SEGMENT,
                };
                let sums = Strided { values: &mut sums.0.as_flattened_mut()[index / blocks * lanes..], stride: STRIP };
                if band.rows <= FEW_ROWS {
                    accumulate(
                        simd,
                        (band.rows, LEN),
                        left,
                        #[inline(always)]
                        |line| weights(simd, codes, line, scales),
                        sums,
                    );
                } else {
                    for (line, kept) in kept.iter_mut().enumerate() {
                        *kept = weights(simd, codes, line, scales);
                    }
                    accumulate(simd, (band.rows, LEN), left, |line| kept[line], sums);
                }
            }
        },
    )
}

#[inline(always)]
fn weights<S: Simd>(simd: S, codes: &[u8], line: usize, scales: Pair<S>) -> Pair<S> {
    simd.read_ahead(codes.as_ptr().wrapping_add(line * 2 * S::LANES), 2 * S::LANES);
    let [first, second] = E4M3::load_pair(simd, codes, line * 2 * S::LANES);
    [simd.mul(first, scales[0]), simd.mul(second, scales[1])]
}
