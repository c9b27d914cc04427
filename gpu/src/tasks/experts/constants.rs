//! A router and the experts' biases, as kernels take them.

use castiron_graph::{Bytes, Expert, Experts, Gating, Result, Weight, WeightType};
use rayon::prelude::*;

use crate::{SPAN_COLUMNS, Tiling};

/// The weights of every score: the router's rows, and then the shared expert's.
pub(super) struct Scorer(Vec<Vec<f32>>);

impl Scorer {
    pub(super) fn new(experts: &Experts) -> Self {
        let weight = &experts.router.weight;
        let decode = |expert| {
            let mut row = vec![0.0; weight.inputs()];
            weight.decode_row(expert, &mut row);
            row.iter_mut().for_each(|value| *value *= weight.scale());
            row
        };
        let mut rows: Vec<_> = (0..weight.outputs()).into_par_iter().map(decode).collect();
        rows.extend(experts.shared.iter().map(|shared| shared.score.to_vec()));
        Self(rows)
    }

    /// Times the gains, in rows padded to whole spans.
    pub(super) fn gained(&self, gains: &[f32]) -> Vec<f32> {
        let stride = gains.len().next_multiple_of(SPAN_COLUMNS);
        let mut all = vec![0.0; self.0.len() * stride];
        all.par_chunks_mut(stride).zip(&self.0).for_each(|(padded, row)| {
            padded.iter_mut().zip(row).zip(gains).for_each(|((to, weight), gain)| *to = weight * gain);
        });
        all
    }

    /// Each row as two, which f16 holds: its weights' leading bits, and the rest.
    pub(super) fn split(&self, name: &str) -> Result<Weight> {
        const DROPPED_BITS: u32 = f32::MANTISSA_DIGITS - 11;
        let (width, mut all) = (self.0[0].len(), vec![0f32; 2 * self.0.len() * self.0[0].len()]);
        all.par_chunks_mut(2 * width).zip(&self.0).for_each(|(both, row)| {
            let (leading, rest) = both.split_at_mut(width);
            for ((leading, rest), weight) in leading.iter_mut().zip(rest).zip(row) {
                *leading = f32::from_bits(weight.to_bits() >> DROPPED_BITS << DROPPED_BITS);
                *rest = weight - *leading;
            }
        });
        Weight::new(
            name,
            WeightType::F32,
            2 * self.0.len(),
            width,
            Bytes::new(bytemuck::cast_slice::<_, u8>(&all).to_vec()),
        )
    }
}

/// A bias for every score, zero where there is none.
pub(super) fn router_bias(experts: &Experts) -> Vec<f32> {
    let mut bias = experts.router.bias.as_deref().unwrap_or_default().to_vec();
    bias.resize(experts.all().count(), 0.0);
    bias
}

/// The biases of a stack's gates paired with its up matrices', or else of its down matrices, padded to whole strips.
pub(super) fn biases(stack: &[Expert], gated: bool, tiling: Tiling) -> Vec<[f32; 2]> {
    let pair = |expert: &Expert, index: usize| {
        let at = |matrix: usize, row: usize| expert.biases.as_ref().and_then(|biases| biases[matrix].get(row).copied());
        if gated { [at(0, index), at(1, index)] } else { [at(2, 2 * index), at(2, 2 * index + 1)] }
            .map(Option::unwrap_or_default)
    };
    stack.iter().flat_map(|expert| (0..tiling.strips * 8).map(move |index| pair(expert, index))).collect()
}

/// The most by which the two factors of any gate exceed the products that they come from.
pub(super) fn gate_offsets(experts: &Experts) -> [f32; 2] {
    let largest = |matrix: usize| {
        let biases = experts.all().flat_map(|expert| &expert.biases).flat_map(|biases| biases[matrix].iter());
        biases.fold(0f32, |largest, bias| largest.max(bias.abs()))
    };
    [largest(0), largest(1) + f32::from(matches!(experts.gating, Gating::Clamped { .. }))]
}
