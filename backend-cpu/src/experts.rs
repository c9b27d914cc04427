//! A mixture of experts: rows are routed in f32, grouped by expert, and all the experts' products run together.

use std::sync::Arc;

use castiron_graph::{Activation, Expert, Experts, Norm, Result, Router, Vector, Weight};
use rayon::prelude::*;

use crate::{
    math,
    matmul::{self, Activations, BAND, Job, Linear, Matrix, Product},
    simd::Simd,
};

pub struct Mixture<S> {
    norm: Norm,
    router_norm: Norm,
    router: Product<S>,
    chosen: usize,
    renormalize: bool,
    scales: Option<Vector>,
    /// The two products of each routed expert, and then of the shared one.
    experts: Vec<[Product<S>; 2]>,
    shared_score: Option<Vector>,
    residual: bool,
}

/// A row's use of an expert.
#[derive(Clone, Copy, Default)]
struct Pick {
    expert: usize,
    weight: f32,
}

fn picks_per_row(experts: &Experts) -> usize {
    experts.router.chosen + usize::from(experts.shared.is_some())
}

/// The most bands that the picks of some rows make.
pub fn most_bands(experts: &Experts, rows: usize) -> usize {
    let picks = rows.saturating_mul(picks_per_row(experts));
    picks.min(picks / BAND + experts.all().count())
}

/// The spare values that each row needs.
pub fn spare_width(experts: &Experts) -> usize {
    let widest = experts.all().map(Expert::hidden_width).fold(experts.norm.gains.len(), usize::max);
    experts.routed.len().max(picks_per_row(experts).saturating_mul(widest))
}

impl<S: Simd> Mixture<S> {
    /// `load` is told whether the matrix must leave its activations unrounded.
    pub fn new(experts: &Experts, mut load: impl FnMut(&Arc<Weight>, bool) -> Result<Arc<Matrix<S>>>) -> Result<Self> {
        let Experts { norm, router: Router { weight, bias, gains, chosen, renormalize, scales }, .. } = experts;
        let router = Product { linear: Linear { matrix: load(weight, true)?, bias: bias.clone() }, gate: None };
        let products = |expert: &Expert| {
            let mut linear = |index: usize| {
                let bias = expert.biases.as_ref().map(|biases| biases[index].clone());
                load(&expert.matrices[index], false).map(|matrix| Linear { matrix, bias })
            };
            let gate = Some((linear(0)?, experts.gating));
            Ok([Product { linear: linear(1)?, gate }, Product { linear: linear(2)?, gate: None }])
        };
        Ok(Self {
            norm: norm.clone(),
            router_norm: Norm { gains: gains.as_ref().unwrap_or(&norm.gains).clone(), ..*norm },
            router,
            chosen: *chosen,
            renormalize: *renormalize,
            scales: scales.clone(),
            experts: experts.all().map(products).collect::<Result<_>>()?,
            shared_score: experts.shared.as_ref().map(|shared| shared.score.clone()),
            residual: experts.residual,
        })
    }

    pub fn run(&self, simd: S, x: &[f32], result: &mut [f32], activations: &mut Activations, spare: &mut [f32]) {
        let width = self.norm.gains.len();
        let rows: Vec<_> = x.chunks(width).collect();
        let picks = self.route(simd, &rows, activations, spare);
        let per_row = picks.len() / rows.len();

        let mut order: Vec<usize> = (0..picks.len()).collect();
        order.sort_by_key(|&pick| picks[pick].expert);
        let groups: Vec<_> =
            order.chunk_by(|&a, &b| picks[a].expert == picks[b].expert).flat_map(|all| all.chunks(BAND)).collect();
        let mut sources: Vec<&[f32]> = order.iter().map(|pick| rows[pick / per_row]).collect();
        let spare_start = spare.as_mut_ptr();
        for (pass, norm) in [Some(&self.norm), None].into_iter().enumerate() {
            let products: Vec<_> = groups.iter().map(|group| &self.experts[picks[group[0]].expert][pass]).collect();
            let mut rest = &sources[..];
            let lists: Vec<_> = groups.iter().filter_map(|group| rest.split_off(..group.len())).collect();
            let bands = activations.prepare(simd, &lists, norm, products.iter().any(|product| product.rounds()));
            // SAFETY: the bands hold copies of `sources`, which are not read again until they are replaced.
            let mut rest = unsafe { std::slice::from_raw_parts_mut(spare_start, spare.len()) };
            let jobs = products.iter().zip(bands).filter_map(|(product, band)| {
                let result = rest.split_off_mut(..band.rows * product.outputs())?;
                Some(Job { product, band, residual: None, result })
            });
            matmul::multiply(simd, jobs.collect());
            // SAFETY: the jobs are done.
            let mut rest = unsafe { std::slice::from_raw_parts(spare_start, spare.len()) };
            let widths = order.iter().map(|&pick| self.experts[picks[pick].expert][pass].outputs());
            sources = widths.filter_map(|width| rest.split_off(..width)).collect();
        }

        let mut outputs = vec![&[][..]; picks.len()];
        order.iter().zip(sources).for_each(|(&pick, output)| outputs[pick] = output);
        result.par_chunks_mut(width).enumerate().for_each(|(row, sums)| {
            if self.residual {
                sums.copy_from_slice(rows[row])
            } else {
                sums.fill(0.0)
            }
            for pick in row * per_row..(row + 1) * per_row {
                math::add_scaled(sums, outputs[pick], picks[pick].weight);
            }
        });
    }

    /// Each row's picks, best first and the shared expert last.
    fn route(&self, simd: S, rows: &[&[f32]], activations: &mut Activations, scores: &mut [f32]) -> Vec<Pick> {
        let bands = activations.prepare(simd, &rows.chunks(BAND).collect::<Vec<_>>(), Some(&self.router_norm), false);
        let (count, width) = (self.router.outputs(), rows[0].len());
        let scores = &mut scores[..rows.len() * count];
        let jobs = bands.iter().zip(scores.chunks_mut(BAND * count));
        matmul::multiply(
            simd,
            jobs.map(|(band, result)| Job { product: &self.router, band, residual: None, result }).collect(),
        );

        let per_row = self.chosen + usize::from(self.shared_score.is_some());
        let mut picks = vec![Pick::default(); rows.len() * per_row];
        picks.par_chunks_mut(per_row).zip(scores.par_chunks_mut(count)).enumerate().for_each(
            |(row, (picks, scores))| {
                self.choose(simd, scores, &mut picks[..self.chosen]);
                if let Some(weights) = &self.shared_score {
                    let normed = &bands[row / BAND].values[row % BAND * width..][..width];
                    let terms: Vec<f32> = normed.iter().zip(&**weights).map(|(x, weight)| x * weight).collect();
                    let weight = math::activate(simd, Activation::Sigmoid, math::sum(&terms, |x| x));
                    picks[self.chosen] = Pick { expert: count, weight };
                }
            },
        );
        picks
    }

    fn choose(&self, simd: S, scores: &mut [f32], picks: &mut [Pick]) {
        let mut ranked: Vec<usize> = (0..scores.len()).collect();
        let better = |&a: &usize, &b: &usize| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)).then(a.cmp(&b));
        ranked.select_nth_unstable_by(picks.len() - 1, better);
        ranked.truncate(picks.len());
        ranked.sort_unstable_by(better);
        if !self.renormalize {
            math::softmax(simd, scores);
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
