//! Picks each row's experts, in f32.

use castiron_graph::{Experts, Norm, Vector};

use crate::{
    buffer::size,
    cores::{Cores, Disjoint},
    math,
    matmul::{self, Activations, BAND, Band, Job, Linear, Matrices, Product, SEGMENT, Scratch, Source, Use},
    simd::Simd,
};

pub struct Router<S: Simd> {
    norm: Norm,
    product: Product<S>,
    bias: Option<Vector>,
    chosen: usize,
    renormalize: bool,
    scales: Option<Vector>,
    shared_score: Option<Vector>,
}

/// A row's use of an expert.
#[derive(Clone, Copy, Default)]
pub struct Pick {
    pub expert: usize,
    pub weight: f32,
}

/// The spare values that each row needs.
pub fn spare_width(experts: &Experts) -> usize {
    size([experts.routed.len(), experts.norm.gains.len().div_ceil(SEGMENT)])
}

impl<S: Simd> Router<S> {
    pub fn new(Experts { norm, router, shared, .. }: &Experts, matrices: &Matrices) -> Self {
        let linear = Linear { matrix: matrices.get(&router.weight, Use::Exact), bias: None };
        Self {
            norm: Norm { gains: router.gains.as_ref().unwrap_or(&norm.gains).clone(), ..*norm },
            product: Product { linear, gate: None },
            bias: router.bias.clone(),
            chosen: router.chosen,
            renormalize: router.renormalize,
            scales: router.scales.clone(),
            shared_score: shared.as_ref().map(|shared| shared.score.clone()),
        }
    }

    /// Each row's picks, best first and the shared expert last.
    pub fn route(
        &self,
        cores: Cores<S>,
        rows: &[&[f32]],
        room: (&mut Activations, &Scratch),
        spare: &mut [f32],
    ) -> Vec<Pick> {
        let (count, per_row) = (self.product.outputs(), self.chosen + usize::from(self.shared_score.is_some()));
        let parts = &mut spare[..rows[0].len().div_ceil(SEGMENT) * rows.len() * count];
        self.score(cores, rows, room, parts);
        let mut picks = vec![Pick::default(); rows.len() * per_row];
        cores.rows(
            &mut picks,
            per_row,
            rows[0].len() + 16 * count,
            #[inline(always)]
            |row, picks| {
                let mut scores = self.bias.as_deref().map_or_else(|| vec![0.0; count], <[f32]>::to_vec);
                for part in parts.chunks_exact(rows.len() * count) {
                    math::add(cores.simd, &mut scores, &part[row * count..]);
                }
                self.choose(cores.simd, scores, &mut picks[..self.chosen]);
                if let Some(weights) = &self.shared_score {
                    let mut terms = rows[row].to_vec();
                    math::rms_norm(cores.simd, &mut terms, &self.norm);
                    math::apply_gains(cores.simd, &mut terms, weights, 1.0);
                    let weight = math::sigmoid(cores.simd, math::sum(cores.simd, &terms));
                    picks[self.chosen] = Pick { expert: count, weight };
                }
            },
        );
        picks
    }

    /// What each segment of the rows adds to their scores. Whole sums would keep only a few threads busy for one row.
    fn score(
        &self,
        cores: Cores<S>,
        rows: &[&[f32]],
        (activations, scratch): (&mut Activations, &Scratch),
        parts: &mut [f32],
    ) {
        let sources: Vec<_> = rows.chunks(BAND).map(|rows| Source { rows, tiled: false }).collect();
        let bands = activations.prepare(cores, &sources, Some(&self.norm), self.product.forms());
        let parts = parts.chunks_exact_mut(rows.len() * self.product.outputs());
        let segments: Vec<Band> =
            (0..parts.len()).flat_map(|index| bands.iter().map(move |band| band.segment(index))).collect();
        let jobs = (segments.chunks(bands.len()).zip(parts)).map(|(bands, part)| Job {
            product: &self.product,
            bands,
            residual: None,
            result: Disjoint::new(part),
        });
        matmul::multiply(cores, &jobs.collect::<Vec<_>>(), scratch);
    }

    #[inline(always)]
    fn choose(&self, simd: S, mut scores: Vec<f32>, picks: &mut [Pick]) {
        let mut ranked: Vec<usize> = (0..scores.len()).collect();
        // Adding zero makes the two zeros tie.
        let better = |&a: &usize, &b: &usize| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)).then(a.cmp(&b));
        ranked.select_nth_unstable_by(picks.len() - 1, better);
        ranked.truncate(picks.len());
        ranked.sort_unstable_by(better);
        if !self.renormalize {
            math::softmax(simd, &mut scores);
        }
        let mut weights: Vec<f32> = ranked.iter().map(|&expert| scores[expert]).collect();
        if self.renormalize {
            math::softmax(simd, &mut weights);
        }
        for ((pick, expert), weight) in picks.iter_mut().zip(ranked).zip(weights) {
            *pick = Pick { expert, weight: weight * self.scales.as_ref().map_or(1.0, |scales| scales[expert]) };
        }
    }
}
