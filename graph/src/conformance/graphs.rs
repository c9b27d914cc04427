//! Graphs with random weights.

use std::sync::Arc;

use super::{random_rows, random_weight};
use crate::{Activation, Attention, Graph, Pairing, Result, Rope, Value, Vector, Weight, WeightType};

/// The width of an [`attention_graph`]'s input.
pub const ATTENTION_INPUTS: usize = 64;

/// An input of `width`, and then what `build` adds.
pub fn graph_on(width: usize, build: impl FnOnce(&mut Graph, Value) -> Result<Value>) -> Result<Graph> {
    let mut graph = Graph::new();
    let input = graph.input(width)?;
    build(&mut graph, input)?;
    Ok(graph)
}

/// The input times the matrix.
pub fn matmul_graph(weight: &Arc<Weight>) -> Result<Graph> {
    graph_on(weight.inputs(), |graph, x| graph.matmul(x, weight))
}

/// Heads with the usual scale.
pub fn attention_shape(heads: usize, kv_heads: usize, head_dim: usize) -> Attention {
    Attention::new(heads, kv_heads, head_dim)
}

/// RoPE with a base of 10,000.
pub fn rope(head_dim: usize, pairing: Pairing) -> Rope {
    let frequencies = (0..head_dim / 2).map(|pair| 1e4f64.powf(-2.0 * pair as f64 / head_dim as f64)).collect();
    Rope::new(head_dim, frequencies, pairing)
}

/// Attention, with RoPE if there is a pairing. A graph has one input, so three thin f16 matrices make the queries, keys
/// and values from rows of [`ATTENTION_INPUTS`].
pub fn attention_graph(shape: Attention, pairing: Option<Pairing>) -> Result<Graph> {
    graph_on(ATTENTION_INPUTS, |graph, x| attend(graph, x, [WeightType::F16; 3], shape, pairing))
}

/// `x` times a random matrix.
pub fn project(graph: &mut Graph, x: Value, weight_type: WeightType, outputs: usize) -> Result<Value> {
    let weight = random_weight(weight_type, outputs, graph.node(x).width, graph.nodes().len() as u64)?;
    graph.matmul(x, &weight)
}

/// A random vector as wide as `x`.
fn vector_for(graph: &Graph, x: Value, mean: f32, deviation: f32) -> Vector {
    let values = random_rows(1, graph.node(x).width, graph.nodes().len() as u64);
    values.into_iter().map(|value| mean + deviation * value).collect()
}

/// `x` under a norm with random gains near two.
pub fn normalize(graph: &mut Graph, x: Value) -> Result<Value> {
    graph.rms_norm(x, vector_for(graph, x, 2.0, 0.3), 1e-5)
}

/// `x` under a norm over runs of `width`, with random gains near one.
pub fn normalize_runs(graph: &mut Graph, x: Value, width: usize) -> Result<Value> {
    let gains = vector_for(graph, x, 1.0, 0.2)[..width].into();
    graph.rms_norm(x, gains, 1e-5)
}

/// `x` plus a random bias.
pub fn add_bias(graph: &mut Graph, x: Value, mean: f32) -> Result<Value> {
    graph.bias(x, vector_for(graph, x, mean, 0.3))
}

/// `down(silu(gate(x)) * up(x))`, with matrices of those three types in turn: gate, up, down.
pub fn feed_forward(graph: &mut Graph, x: Value, types: [WeightType; 3], hidden: usize) -> Result<Value> {
    let gate = project(graph, x, types[0], hidden)?;
    let gate = graph.activate(gate, Activation::Silu)?;
    let up = project(graph, x, types[1], hidden)?;
    let gated = graph.mul(gate, up)?;
    project(graph, gated, types[2], graph.node(x).width)
}

fn attend(
    graph: &mut Graph,
    x: Value,
    types: [WeightType; 3],
    shape: Attention,
    pairing: Option<Pairing>,
) -> Result<Value> {
    let width = |heads: usize| heads.saturating_mul(shape.head_dim);
    let mut query = project(graph, x, types[0], width(shape.heads))?;
    let mut key = project(graph, x, types[1], width(shape.kv_heads))?;
    let value = project(graph, x, types[2], width(shape.kv_heads))?;
    if let Some(rope) = pairing.map(|pairing| rope(shape.head_dim, pairing)) {
        (query, key) = (graph.rope(query, &rope)?, graph.rope(key, &rope)?);
    }
    graph.attention(query, key, value, shape)
}

/// A Llama of two layers, 256 wide, whose embedding is also its output matrix.
#[derive(Clone, Copy, Debug)]
pub struct Transformer {
    /// The type of most matrices.
    pub common: WeightType,
    /// The type of the embedding and of the value and down matrices, on which real files spend more bits.
    pub finer: WeightType,
}

impl Transformer {
    /// The number of tokens.
    pub const VOCABULARY: usize = 333;
    const WIDTH: usize = 256;

    /// With one type throughout.
    pub fn of(weight_type: WeightType) -> Self {
        Self { common: weight_type, finer: weight_type }
    }

    /// From tokens to the logits of the output rows.
    pub fn graph(self) -> Result<Graph> {
        let types = [self.common, self.common, self.finer];
        let table = random_weight(self.finer, Self::VOCABULARY, Self::WIDTH, 0)?;
        let mut graph = Graph::new();
        let mut x = graph.embed(&table)?;
        for _ in 0..2 {
            let normed = normalize(&mut graph, x)?;
            let attended = attend(&mut graph, normed, types, attention_shape(4, 2, 64), Some(Pairing::Adjacent))?;
            let attended = project(&mut graph, attended, self.common, Self::WIDTH)?;
            x = graph.add(x, attended)?;
            // As in a trained model, a block adds to the stream without drowning it, so errors do not compound.
            let normed = graph.rms_norm(x, vector_for(&graph, x, 0.8, 0.1), 1e-5)?;
            let fed = feed_forward(&mut graph, normed, types, 512)?;
            x = graph.add(x, fed)?;
        }
        let outputs = graph.select_outputs(x)?;
        let normed = normalize(&mut graph, outputs)?;
        graph.matmul(normed, &table)?;
        Ok(graph)
    }
}
