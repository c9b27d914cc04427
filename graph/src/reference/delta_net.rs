//! A gated delta net, one row after another.

use std::collections::HashMap;

use rayon::prelude::*;

use super::{activate, attention::dot, rms_norm, sigmoid};
use crate::{Activation::Silu, DeltaNet, DeltaShape, Row};

/// The state in each slot that has been written.
#[derive(Default)]
pub struct States(HashMap<u32, State>);

#[derive(Clone)]
struct State {
    /// The last `taps` mixed rows, oldest first.
    rows: Vec<f64>,
    /// For each head and each element of its values, a vector to meet keys and queries.
    memory: Vec<f64>,
}

impl States {
    /// The inputs are the op's `mixed`, `gate`, `decay` and `strength`. A slot that was never written holds zeros.
    pub fn advance(&mut self, rows: &[Row], inputs: [&[f64]; 4], net: &DeltaNet) -> Vec<f64> {
        let (shape, mut result) = (net.shape, Vec::new());
        let zeros = || State {
            rows: vec![0.0; shape.taps * shape.mixed_width()],
            memory: vec![0.0; shape.value_width() * shape.key_dim],
        };
        for span_rows in rows.chunk_by(|a, b| std::ptr::eq(a.span, b.span)) {
            let span = span_rows[0].span;
            let mut state = self.0.get(&span.state.read).filter(|_| span.position > 0).cloned().unwrap_or_else(zeros);
            for _ in span_rows {
                let index = result.len() / shape.value_width();
                let row = inputs.map(|input| &input[index * (input.len() / rows.len())..][..input.len() / rows.len()]);
                result.extend(state.advance(row, net));
            }
            self.0.insert(span.state.write, state);
        }
        result
    }
}

impl State {
    fn convolve(&mut self, mixed: &[f64], net: &DeltaNet) -> Vec<f64> {
        self.rows.drain(..mixed.len());
        self.rows.extend(mixed);
        let column = |(column, taps): (usize, &[f32])| {
            let terms = self.rows.chunks(mixed.len()).zip(taps).map(|(row, &tap)| row[column] * f64::from(tap));
            activate(Silu, terms.sum())
        };
        net.convolution.chunks(net.shape.taps).enumerate().map(column).collect()
    }

    fn advance(&mut self, [mixed, gate, decay, strength]: [&[f64]; 4], net: &DeltaNet) -> Vec<f64> {
        let shape @ DeltaShape { key_dim, value_dim, .. } = net.shape;
        let mut mixed = self.convolve(mixed, net);
        let (queries_and_keys, values) = mixed.split_at_mut(2 * shape.key_width());
        for head in queries_and_keys.chunks_mut(key_dim) {
            let length = (dot(head, head) + f64::from(DeltaShape::LENGTH_EPSILON)).sqrt();
            head.iter_mut().for_each(|x| *x /= length);
        }
        let heads = self.memory.par_chunks_mut(key_dim * value_dim).zip(values.par_chunks_mut(value_dim));
        heads.enumerate().for_each(|(head, (memory, values))| {
            let [query, key] = [0, shape.key_width()]
                .map(|start| &queries_and_keys[start + shape.key_head(head) * key_dim..][..key_dim]);
            let kept =
                (f64::from(net.decay_rates[head]) * softplus(decay[head] + f64::from(net.decay_biases[head]))).exp();
            for (memory, value) in memory.chunks_mut(key_dim).zip(values.iter_mut()) {
                let change = sigmoid(strength[head]) * (*value - kept * dot(memory, key));
                memory.iter_mut().zip(key).for_each(|(held, key)| *held = kept * *held + change * key);
                *value = dot(memory, query) / (key_dim as f64).sqrt();
            }
            rms_norm(values, &net.norm);
        });
        values.iter().zip(gate).map(|(value, &gate)| value * activate(Silu, gate)).collect()
    }
}

fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
