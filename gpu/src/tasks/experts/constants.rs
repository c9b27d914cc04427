//! A router and the experts' biases, as kernels take them.

use castiron_graph::{Expert, Experts, Gating};
use rayon::prelude::*;

use crate::{SPAN_COLUMNS, Tiling};

/// The distance between two rows' scores.
pub(super) fn score_stride(scores: usize) -> usize {
    scores.next_multiple_of(16)
}

/// For each four columns, those weights of every score, times the norm's gains.
pub(super) fn router(experts: &Experts) -> Vec<[f32; 4]> {
    let (weight, gains) = (&experts.router.weight, experts.router.gains.as_ref().unwrap_or(&experts.norm.gains));
    let decode = |expert| {
        let mut row = vec![0.0; gains.len()];
        weight.decode_row(expert, &mut row);
        row.iter_mut().for_each(|value| *value *= weight.scale());
        row
    };
    let mut rows: Vec<_> = (0..weight.outputs()).into_par_iter().map(decode).collect();
    rows.extend(experts.shared.iter().map(|shared| shared.score.to_vec()));
    let stride = score_stride(rows.len());
    let mut quads = vec![[0.0; 4]; gains.len().div_ceil(4) * stride];
    quads.par_chunks_mut(stride).zip(gains.par_chunks(4)).enumerate().for_each(|(index, (quads, gains))| {
        for (quad, row) in quads.iter_mut().zip(&rows) {
            quad.iter_mut().zip(&row[4 * index..]).zip(gains).for_each(|((to, weight), gain)| *to = weight * gain);
        }
    });
    quads
}

/// A bias for every score, zero where there is none.
pub(super) fn router_bias(experts: &Experts) -> Vec<f32> {
    let mut bias = experts.router.bias.as_deref().unwrap_or_default().to_vec();
    bias.resize(score_stride(experts.all().count()), 0.0);
    bias
}

/// The biases of a stack's gates and up matrices, or else of its down matrices: a pair for each line of each strip.
pub(super) fn biases(stack: &[Expert], gated: bool, tiling: Tiling) -> Vec<[f32; 2]> {
    let pair = |expert: &Expert, line: usize| {
        let at = |matrix: usize, row: usize| expert.biases.as_ref().and_then(|biases| biases[matrix].get(row).copied());
        // A gate's rows are in the order of an operand's columns: see `column_of` in operand.cuh.
        let column = line / SPAN_COLUMNS * SPAN_COLUMNS + line % 8 / 2 * 32 + line / 8 % 16 * 2 + line % 2;
        if gated { [at(0, column), at(1, column)] } else { [at(2, 2 * line), at(2, 2 * line + 1)] }
            .map(Option::unwrap_or_default)
    };
    stack.iter().flat_map(|expert| (0..tiling.strips * 8).map(move |line| pair(expert, line))).collect()
}

/// The most by which the two factors of any gate exceed the products that they come from.
pub(super) fn gate_offsets(experts: &Experts) -> [f32; 2] {
    let largest = |matrix: usize| {
        let biases = experts.all().flat_map(|expert| &expert.biases).flat_map(|biases| biases[matrix].iter());
        biases.fold(0f32, |largest, bias| largest.max(bias.abs()))
    };
    [largest(0), largest(1) + f32::from(matches!(experts.gating, Gating::Clamped { .. }))]
}
