//! Causal attention over a cache that rounds nothing.

use std::collections::HashMap;

use rayon::prelude::*;

use super::{soft_cap, softmax};
use crate::{Attention, Row};

/// The row of keys and the row of values in each slot that has been written.
#[derive(Default)]
pub struct Cache(HashMap<usize, (Vec<f64>, Vec<f64>)>);

impl Cache {
    pub fn store(&mut self, rows: &[Row], keys: &[f64], values: &[f64], shape: &Attention) {
        let width = shape.kv_heads * shape.head_dim;
        for (row, (keys, values)) in rows.iter().zip(keys.chunks(width).zip(values.chunks(width))) {
            self.0.insert(row.span.slot(shape, row.position), (keys.to_vec(), values.to_vec()));
        }
    }

    /// A slot that was never written holds zeros.
    pub fn attend(&self, rows: &[Row], queries: &[f64], shape: &Attention, sinks: Option<&[f32]>) -> Vec<f64> {
        let &Attention { heads, kv_heads, head_dim, .. } = shape;
        let unwritten = (vec![0.0; kv_heads * head_dim], vec![0.0; kv_heads * head_dim]);
        let mut result = vec![0.0; queries.len()];
        let width = heads * head_dim;
        result.par_chunks_mut(width).zip(queries.par_chunks(width)).zip(rows).for_each(|((result, queries), row)| {
            let (seen, scale) = (shape.first_seen(row.position)..=row.position, shape.scale_at(row.position));
            let past: Vec<_> = seen.map(|at| self.0.get(&row.span.slot(shape, at)).unwrap_or(&unwritten)).collect();
            for (head, (result, query)) in result.chunks_mut(head_dim).zip(queries.chunks(head_dim)).enumerate() {
                let start = head / (heads / kv_heads) * head_dim;
                let score = |keys: &[f64]| dot(query, &keys[start..][..head_dim]) * scale;
                let capped = |score| shape.soft_cap.map_or(score, |cap| soft_cap(score, cap));
                let mut weights: Vec<f64> = past.iter().map(|(keys, _)| capped(score(keys))).collect();
                weights.extend(sinks.map(|sinks| f64::from(sinks[head])));
                softmax(&mut weights);
                for (weight, (_, values)) in weights.iter().zip(&past) {
                    result.iter_mut().zip(&values[start..]).for_each(|(sum, value)| *sum += weight * value);
                }
            }
        });
        result
    }
}

/// Sums in eight lanes, so that the loop vectorises.
pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a_runs, a_rest), (b_runs, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut lanes = [0.0; 8];
    for (a, b) in a_runs.iter().zip(b_runs) {
        (0..8).for_each(|lane| lanes[lane] += a[lane] * b[lane]);
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
