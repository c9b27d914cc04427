//! A mixture of experts, one expert after another.

use super::{activate, each_element, each_row, matmul::matmul, rms_norm, sigmoid, softmax};
use crate::{Expert, Experts, Gating, Norm, Router};

pub fn mix(x: &[f64], experts: &Experts) -> Vec<f64> {
    let Experts { norm, router, .. } = experts;
    let width = norm.gains.len();
    let normed = |norm: &Norm| each_row(x, width, |_, row| rms_norm(row, norm));
    let scored = normed(&Norm { gains: router.gains.as_ref().unwrap_or(&norm.gains).clone(), ..*norm });

    // For each expert, its rows and their weights.
    let mut takers = vec![Vec::new(); experts.all().count()];
    for (row, scores) in matmul(&scored, &router.weight).chunks(experts.routed.len()).enumerate() {
        route(scores, router).for_each(|(expert, weight)| takers[expert].push((row, weight)));
        if let Some(shared) = &experts.shared {
            let score = scored[row * width..].iter().zip(&*shared.score).map(|(x, &weight)| x * f64::from(weight));
            takers[experts.routed.len()].push((row, sigmoid(score.sum())));
        }
    }

    let (normed, mut result) = (normed(norm), if experts.residual { x.to_vec() } else { vec![0.0; x.len()] });
    for (expert, takers) in experts.all().zip(takers) {
        let rows: Vec<f64> = takers.iter().flat_map(|&(row, _)| &normed[row * width..][..width]).copied().collect();
        for (output, (row, weight)) in apply(&rows, expert, experts.gating).chunks(width).zip(takers) {
            result[row * width..].iter_mut().zip(output).for_each(|(sum, output)| *sum += weight * output);
        }
    }
    result
}

/// A row's experts and their weights.
fn route(scores: &[f64], router: &Router) -> impl Iterator<Item = (usize, f64)> {
    let bias = |expert: usize| router.bias.as_ref().map_or(0.0, |bias| f64::from(bias[expert]));
    let mut ranked: Vec<_> = scores.iter().enumerate().map(|(expert, score)| (expert, score + bias(expert))).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (experts, mut weights): (Vec<_>, Vec<_>) = ranked.into_iter().unzip();
    softmax(&mut weights[..if router.renormalize { router.chosen } else { scores.len() }]);
    let scale = |expert: usize| router.scales.as_ref().map_or(1.0, |scales| f64::from(scales[expert]));
    experts.into_iter().zip(weights).take(router.chosen).map(move |(expert, weight)| (expert, weight * scale(expert)))
}

fn apply(x: &[f64], expert: &Expert, gating: Gating) -> Vec<f64> {
    let linear = |x: &[f64], index: usize| {
        let product = matmul(x, &expert.matrices[index]);
        let Some(bias) = expert.biases.as_ref().map(|biases| &biases[index]) else { return product };
        each_element(&product, |at, sum| sum + f64::from(bias[at % bias.len()]))
    };
    let up = linear(x, 1);
    let hidden = each_element(&linear(x, 0), |at, gate| match gating {
        Gating::Plain(activation) => activate(activation, gate) * up[at],
        Gating::Clamped { slope, limit } => {
            let (slope, limit) = (f64::from(slope), f64::from(limit));
            let gate = gate.clamp(f64::NEG_INFINITY, limit);
            gate * sigmoid(slope * gate) * (up[at].clamp(-limit, limit) + 1.0)
        }
    });
    linear(&hidden, 2)
}
