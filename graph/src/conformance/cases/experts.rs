//! Mixtures of experts, shaped after the families that use them.

use super::{Table, changed_rows, plain_rows, scale, step, trial, values};
use crate::{
    Activation, Expert, Experts, Gating, Graph, Norm, Result, Router, SharedExpert, Vector,
    WeightType::{self, *},
    conformance::{Trial, graphs::graph_on, random_rows, random_weight},
};

/// One row, few rows, and enough for each size of group.
const ROW_COUNTS: [usize; 7] = [1, 2, 16, 17, 60, 150, 700];

pub(super) fn add(table: &mut Table) {
    table.case("experts/many/rows", || plain_rows(graph(many()?)?, &ROW_COUNTS));
    table.case("experts/many/same_bits", || same_bits(many()?));
    table.case("experts/many/range", || {
        changed_rows(graph(many()?)?, &[1, 5, 40], |index, row| scale(row, [1e5, 1e-7][index % 2]))
    });
    // Every score is zero, so the lowest experts take all the rows.
    table.case("experts/many/ties", || {
        let mut experts = many()?;
        experts.router.gains = Some(vec![0.0; 512].into());
        plain_rows(graph(experts)?, &[1, 16, 300])
    });
    table.case("experts/clamped/rows", || plain_rows(graph(clamped()?)?, &ROW_COUNTS));
    table.case("experts/clamped/same_bits", || same_bits(clamped()?));
    table.case("experts/unnormalized/rows", || plain_rows(graph(unnormalized()?)?, &[1, 7, 90]));
}

fn graph(experts: Experts) -> Result<Graph> {
    graph_on(experts.norm.gains.len(), |graph, x| graph.experts(x, experts))
}

fn vector(length: usize, mean: f32, deviation: f32, seed: u64) -> Vector {
    random_rows(1, length, seed).into_iter().map(|value| mean + deviation * value).collect()
}

fn expert(types: [WeightType; 3], width: usize, hidden: usize, seed: u64) -> Result<Expert> {
    let matrix = |index: usize, outputs, inputs| random_weight(types[index], outputs, inputs, 3 * seed + index as u64);
    Ok(Expert {
        matrices: [matrix(0, hidden, width)?, matrix(1, hidden, width)?, matrix(2, width, hidden)?],
        biases: None,
    })
}

fn mixture(types: [WeightType; 3], width: usize, hidden: usize, count: usize, chosen: usize) -> Result<Experts> {
    let weight = random_weight(F32, count, width, 1)?;
    Ok(Experts {
        norm: Norm { gains: vector(width, 2.0, 0.3, 2), epsilon: 1e-20 },
        router: Router { weight, bias: None, gains: None, chosen, renormalize: true, scales: None },
        routed: (0..count as u64).map(|seed| expert(types, width, hidden, seed)).collect::<Result<_>>()?,
        shared: None,
        gating: Gating::Plain(Activation::Silu),
        residual: false,
    })
}

/// More experts than a warp has lanes, and a shared one of another type and width.
fn many() -> Result<Experts> {
    let shared = SharedExpert { expert: expert([Q8_0; 3], 512, 320, 99)?, score: vector(512, 0.0, 0.02, 3) };
    Ok(Experts { shared: Some(shared), ..mixture([Q4_K, Q4_K, Q6_K], 512, 256, 40, 4)? })
}

/// Biases throughout, a limit that products pass, and rows that end within a tile.
fn clamped() -> Result<Experts> {
    let mut experts = mixture([MXFP4; 3], 288, 160, 5, 2)?;
    for (seed, expert) in (10..).step_by(3).zip(&mut experts.routed) {
        expert.biases =
            Some([vector(160, 0.0, 0.5, seed), vector(160, 0.0, 0.5, seed + 1), vector(288, 0.0, 0.1, seed + 2)]);
    }
    experts.router.bias = Some(vector(5, 0.0, 0.5, 4));
    Ok(Experts { gating: Gating::Clamped { slope: 1.702, limit: 1.2 }, ..experts })
}

/// A router with gains and scales of its own, and a residual.
fn unnormalized() -> Result<Experts> {
    let experts = mixture([F16; 3], 70, 50, 6, 3)?;
    let (gains, scales) = (Some(vector(70, 3.0, 1.0, 5)), Some(vector(6, 40.0, 10.0, 6)));
    let router = Router { gains, scales, renormalize: false, ..experts.router };
    Ok(Experts { router, gating: Gating::Plain(Activation::GeluTanh), residual: true, ..experts })
}

fn same_bits(experts: Experts) -> Result<Trial> {
    let width = experts.norm.gains.len();
    let steps = [1, 2, 9, 16].map(|rows| step([values(random_rows(rows, width, 7), width)]));
    Ok(Trial { same_bits: (0..steps.len()).collect(), ..trial(graph(experts)?, steps)? })
}
