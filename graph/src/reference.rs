//! The meaning of every op, as plain f64 arithmetic with no fusion and an exact cache.

mod attention;
mod delta_net;
mod experts;
mod matmul;
#[cfg(test)]
mod tests;

use rayon::prelude::*;

use crate::{
    Activation, Backend, CacheType, Ceilings, Error, Footprint, Graph, Limits, Memory, Norm, Op, PAGE_POSITIONS,
    Pairing, Plan, Progress, Result, Rope, Row, Rows, Signature, Step, StepOutput, StepSize, Value, Weight,
    host::{Evaluate, HostPlan},
};

/// The backend that the others are measured against. It runs on rayon's global pool, and allocates as it goes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

impl Backend for Reference {
    fn name(&self) -> String {
        "f64 reference".into()
    }

    /// The reference plans no memory, so it sets no limit.
    fn memory(&self) -> Result<Memory> {
        Ok(Memory { free: i64::MAX as u64, total: i64::MAX as u64 })
    }

    fn footprint(&self, graph: &Graph, _: CacheType) -> Footprint {
        let narrow =
            Footprint::of(graph, |shape| 2 * shape.kv_heads * shape.head_dim * PAGE_POSITIONS * size_of::<f64>());
        Footprint { state: 2 * narrow.state, ..narrow }
    }

    fn compile(&self, graph: &Graph, limits: &Limits, _: Progress<'_>) -> Result<Box<dyn Plan>> {
        Ok(Box::new(HostPlan::new(graph, limits, |signature| Ok(Evaluator::new(graph, signature)))?))
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        Err(Error::Unsupported("the reference is not built for speed, and has no ceilings to measure".into()))
    }

    /// Results are rounded once, to f32.
    fn tolerance(&self, _: &Graph, _: CacheType) -> f64 {
        f32::EPSILON.into()
    }
}

struct Evaluator {
    graph: Graph,
    signature: Signature,
    /// One for each node, and empty unless it attends.
    caches: Vec<attention::Cache>,
    /// One for each node, and empty unless it is a delta net.
    states: Vec<delta_net::States>,
    /// The node after which each value can be freed.
    last_readers: Vec<Option<Value>>,
}

impl Evaluator {
    fn new(graph: &Graph, signature: Signature) -> Self {
        let mut last_readers = vec![None; graph.nodes().len()];
        for (reader, node) in graph.values() {
            node.op.inputs().into_iter().for_each(|input| last_readers[input.0] = Some(reader));
        }
        let caches = graph.nodes().iter().map(|_| attention::Cache::default()).collect();
        let states = graph.nodes().iter().map(|_| delta_net::States::default()).collect();
        Self { graph: graph.clone(), signature, caches, states, last_readers }
    }
}

impl Evaluate for Evaluator {
    fn evaluate(&mut self, step: &Step, _: StepSize) -> Result<StepOutput> {
        let rows: Vec<Row> = step.rows(self.signature.input_width).collect();
        let mut values: Vec<Vec<f64>> = Vec::new();
        for (this, node) in self.graph.values() {
            let (of, width) = (|value: &Value| values[value.0].as_slice(), node.width);
            let result = match &node.op {
                Op::Input => input(step),
                Op::Embed(table) => embed(step, table),
                Op::RmsNorm(x, norm) => each_row(of(x), norm.gains.len(), |_, row| rms_norm(row, norm)),
                Op::Matmul(x, weight) => matmul::matmul(of(x), weight),
                Op::Bias(x, bias) => each_element(of(x), |index, x| x + f64::from(bias[index % width])),
                Op::Add(a, b) => each_element(of(a), |index, a| a + of(b)[index]),
                Op::Mul(a, b) => each_element(of(a), |index, a| a * of(b)[index]),
                Op::Activate(x, activation) => each_element(of(x), |_, x| activate(*activation, x)),
                Op::Scale(x, factor) => each_element(of(x), |_, x| x * f64::from(*factor)),
                Op::SoftCap(x, cap) => each_element(of(x), |_, x| soft_cap(x, *cap)),
                Op::Columns(x, columns) => {
                    let rows = of(x).chunks(self.graph.node(*x).width);
                    rows.flat_map(|row| columns.iter().map(|&column| row[column as usize])).collect()
                }
                Op::Softmax(x) => each_row(of(x), width, |_, row| softmax(row)),
                Op::Rope(x, rope) => each_row(of(x), width, |index, row| rotate(row, rope, rows[index])),
                Op::Attention { query, key, value, shape, sinks } => {
                    self.caches[this.0].store(&rows, of(key), of(value), shape);
                    self.caches[this.0].attend(&rows, of(query), shape, sinks.as_deref())
                }
                Op::SharedAttention { query, source } => {
                    let shape = self.graph.attention_shape(*source).expect("the graph checked its source");
                    self.caches[source.0].attend(&rows, of(query), &shape, None)
                }
                Op::DeltaNet { mixed, gate, decay, strength, net } => {
                    self.states[this.0].advance(&rows, [mixed, gate, decay, strength].map(of), net)
                }
                Op::Experts(x, experts) => experts::mix(of(x), experts),
                Op::AllReduce(x, ranks) => {
                    let mut sums: Vec<f32> = of(x).iter().map(|&value| value as f32).collect();
                    ranks.sum_on_host(&mut sums)?;
                    sums.into_iter().map(f64::from).collect()
                }
                Op::SelectOutputs(x) => {
                    let outputs = self.signature.output_rows(step, of(x), Rows::All, width);
                    outputs.flat_map(|(_, row)| row).copied().collect()
                }
            };
            values.push(result);
            for input in node.op.inputs().into_iter().filter(|input| self.last_readers[input.0] == Some(this)) {
                values[input.0] = Vec::new();
            }
        }
        let result: Vec<f32> = values.pop().unwrap_or_default().into_par_iter().map(|value| value as f32).collect();
        Ok(self.signature.read_back(step, &result))
    }
}

fn each_element(x: &[f64], function: impl Fn(usize, f64) -> f64 + Sync) -> Vec<f64> {
    x.par_iter().enumerate().map(|(index, &x)| function(index, x)).collect()
}

fn each_row(x: &[f64], width: usize, change: impl Fn(usize, &mut [f64]) + Sync) -> Vec<f64> {
    let mut result = x.to_vec();
    result.par_chunks_mut(width).enumerate().for_each(|(index, row)| change(index, row));
    result
}

fn input(step: &Step) -> Vec<f64> {
    step.spans.iter().flat_map(|span| span.input.values()).map(|&value| value.into()).collect()
}

fn embed(step: &Step, table: &Weight) -> Vec<f64> {
    let (mut result, mut row) = (Vec::new(), vec![0.0; table.inputs()]);
    for &token in step.spans.iter().flat_map(|span| span.input.tokens()) {
        table.decode_row(token as usize, &mut row);
        result.extend(row.iter().map(|&weight| f64::from(weight) * f64::from(table.scale())));
    }
    result
}

fn rms_norm(row: &mut [f64], norm: &Norm) {
    let mean_square = row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64;
    let rms = (mean_square + f64::from(norm.epsilon)).sqrt();
    row.iter_mut().zip(norm.gains.iter()).for_each(|(x, &gain)| *x = *x / rms * f64::from(gain));
}

fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Silu => x * sigmoid(x),
        Activation::GeluTanh => x * sigmoid(2.0 * (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))),
        Activation::Sigmoid => sigmoid(x),
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn soft_cap(x: f64, cap: f32) -> f64 {
    f64::from(cap) * (x / f64::from(cap)).tanh()
}

fn softmax(row: &mut [f64]) {
    let largest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    row.iter_mut().for_each(|x| *x = (*x - largest).exp());
    let total: f64 = row.iter().sum();
    row.iter_mut().for_each(|x| *x /= total);
}

fn rotate(row: &mut [f64], rope: &Rope, Row { span, position, .. }: Row) {
    for (pair, frequency) in rope.frequencies_for(span.long).iter().enumerate() {
        let (sin, cos) = (position as f64 * frequency).sin_cos();
        let (sin, cos) = (sin * f64::from(rope.gain), cos * f64::from(rope.gain));
        let (a, b) = match rope.pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + rope.frequencies.len()),
        };
        for head in row.chunks_exact_mut(rope.head_dim) {
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
}
