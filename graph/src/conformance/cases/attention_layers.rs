//! Attention with the features that families of models add to it, combined as they combine them.

use super::{
    Table,
    attention::{chunks, long, same_bits, sequences},
};
use crate::{
    Activation, Attention,
    CacheType::{self, Bf16, F16, Q8_0},
    Graph, LongRope, PAGE_POSITIONS, Pairing, Result, Rope, Sharpening, Value, WeightType,
    conformance::{
        ATTENTION_INPUTS, Trial,
        graphs::{graph_on, normalize_runs, project},
        random_rows, rope,
    },
};

type Layer = fn(&mut Graph, Value) -> Result<Value>;
type Steps = (&'static str, fn(Graph, CacheType) -> Result<Trial>);

const CHUNKS: Steps = ("chunks", chunks);
const SEQUENCES: Steps = ("sequences", sequences);
const LONG: Steps = ("long", long);
const SAME_BITS: Steps = ("same_bits", same_bits);

pub(super) fn add(table: &mut Table) {
    let mut add = |name: &str, layer: Layer, cache_type, all_steps: &[Steps]| {
        for &(steps_name, steps) in all_steps {
            let build = move || vary_spans(steps(graph_on(ATTENTION_INPUTS, layer)?, cache_type)?);
            table.case(format!("attention/{cache_type}/{name}/{steps_name}"), build);
        }
    };
    add("head_norms", head_norms, F16, &[CHUNKS]);
    add("gate", gate, F16, &[CHUNKS, SAME_BITS]);
    add("sinks", sinks, F16, &[CHUNKS, SEQUENCES]);
    add("sinks", sinks, Bf16, &[CHUNKS]);
    add("scaled_scores", scaled_scores, F16, &[SEQUENCES]);
    add("wide_window", wide_window, F16, &[LONG, SAME_BITS]);
    add("two_pools", two_pools, F16, &[CHUNKS, SEQUENCES]);
    add("keys_as_values", keys_as_values, F16, &[CHUNKS, SAME_BITS]);
    add("keys_as_values", keys_as_values, Q8_0, &[CHUNKS]);
    add("widest_head", widest_head, F16, &[CHUNKS]);
}

/// Moves the window pages away from the others, gives up those behind the window, and makes some sequences long.
fn vary_spans(Trial { graph, limits, mut steps, same_bits, .. }: Trial) -> Result<Trial> {
    let window = graph.window().unwrap_or(usize::MAX);
    for span in steps.iter_mut().flat_map(|step| &mut step.spans) {
        let behind = (span.position + 1).saturating_sub(window) / PAGE_POSITIONS;
        span.window_pages.iter_mut().for_each(|page| *page += 1);
        span.window_pages[..behind].fill(0);
        span.long = span.pages[0] % 2 == 0;
    }
    Ok(Trial { same_bits, ..Trial::new(graph, limits.cache_type, steps)? })
}

fn heads(graph: &mut Graph, x: Value, count: usize, shape: Attention) -> Result<Value> {
    project(graph, x, WeightType::F16, count * shape.head_dim)
}

fn turned_heads(graph: &mut Graph, x: Value, count: usize, shape: Attention, rope: &Rope) -> Result<Value> {
    heads(graph, x, count, shape).and_then(|heads| graph.rope(heads, rope))
}

fn norm_and_turn(graph: &mut Graph, heads: Value, rope: &Rope) -> Result<Value> {
    normalize_runs(graph, heads, rope.head_dim).and_then(|normed| graph.rope(normed, rope))
}

/// Queries, keys and values, before any norm or turn.
fn projections(graph: &mut Graph, x: Value, shape: Attention) -> Result<[Value; 3]> {
    let mut of = |count| heads(graph, x, count, shape);
    Ok([of(shape.heads)?, of(shape.kv_heads)?, of(shape.kv_heads)?])
}

fn normed_attention(
    graph: &mut Graph,
    [query, key, value]: [Value; 3],
    shape: Attention,
    rope: &Rope,
) -> Result<Value> {
    let (query, key) = (norm_and_turn(graph, query, rope)?, norm_and_turn(graph, key, rope)?);
    graph.attention(query, key, value, shape)
}

fn turned_attention(graph: &mut Graph, x: Value, shape: Attention, rope: &Rope, has_sinks: bool) -> Result<Value> {
    let [query, key, value] = projections(graph, x, shape)?;
    let (query, key) = (graph.rope(query, rope)?, graph.rope(key, rope)?);
    let sinks = has_sinks.then(|| random_rows(1, shape.heads, 7).iter().map(|sink| 2.0 + 3.0 * sink).collect());
    graph.attention_with_sinks(query, key, value, shape, sinks)
}

/// As in Qwen3.
fn head_norms(graph: &mut Graph, x: Value) -> Result<Value> {
    let shape = Attention::new(8, 2, 128);
    projections(graph, x, shape).and_then(|inputs| normed_attention(graph, inputs, shape, &rope(128, Pairing::Halves)))
}

/// As in Qwen3.5, where a quarter of each head turns. A matmul takes the result as its operand.
fn gate(graph: &mut Graph, x: Value) -> Result<Value> {
    let (shape, rope) = (Attention::new(6, 1, 256), Rope { head_dim: 256, ..rope(64, Pairing::Halves) });
    let (inputs, gate) = (projections(graph, x, shape)?, heads(graph, x, shape.heads, shape)?);
    let (attended, gate) = (normed_attention(graph, inputs, shape, &rope)?, graph.activate(gate, Activation::Sigmoid)?);
    graph.mul(attended, gate).and_then(|gated| project(graph, gated, WeightType::F16, ATTENTION_INPUTS))
}

/// As in gpt-oss, but with more heads in a group than one block takes.
fn sinks(graph: &mut Graph, x: Value) -> Result<Value> {
    let shape = Attention { window: Some(100), ..Attention::new(9, 1, 64) };
    turned_attention(graph, x, shape, &Rope { gain: 1.1, ..rope(64, Pairing::Halves) }, true)
}

/// Phi's RoPE, Mistral 3's sharpening and a soft cap.
fn scaled_scores(graph: &mut Graph, x: Value) -> Result<Value> {
    let sharpening = Some(Sharpening { rate: 0.3, period: 50 });
    let shape = Attention { sharpening, soft_cap: Some(2.0), ..Attention::new(4, 2, 96) };
    let usual = rope(72, Pairing::Halves);
    let long = Some(LongRope { after: 64, frequencies: usual.frequencies.iter().map(|usual| usual / 3.0).collect() });
    turned_attention(graph, x, shape, &Rope { head_dim: 96, long, gain: 1.1, ..usual }, false)
}

/// As in Gemma 4's local layers, one of which shares the cache of another.
fn wide_window(graph: &mut Graph, x: Value) -> Result<Value> {
    let (shape, rope) = (Attention { window: Some(601), ..Attention::new(2, 1, 256) }, rope(256, Pairing::Halves));
    let [query, key, value] = projections(graph, x, shape)?;
    let later = heads(graph, x, shape.heads, shape).and_then(|later| norm_and_turn(graph, later, &rope))?;
    let value = normalize_runs(graph, value, shape.head_dim)?;
    let first = normed_attention(graph, [query, key, value], shape, &rope)?;
    graph.shared_attention(later, first).and_then(|second| graph.add(first, second))
}

/// Caches in both pools, one of them read again by queries that turn otherwise than its keys.
fn two_pools(graph: &mut Graph, x: Value) -> Result<Value> {
    let (whole, halves) = (Attention::new(2, 1, 64), rope(64, Pairing::Halves));
    let mut layer = |window| turned_attention(graph, x, Attention { window, ..whole }, &halves, false);
    let layers = [layer(Some(5))?, layer(None)?, layer(Some(5))?];
    let later = turned_heads(graph, x, whole.heads, whole, &rope(64, Pairing::Adjacent))?;
    let shared = graph.shared_attention(later, layers[2])?;
    layers.into_iter().try_fold(shared, |sum, layer| graph.add(sum, layer))
}

/// As in Gemma 4's global layers, where one product is both keys and values.
fn keys_as_values(graph: &mut Graph, x: Value) -> Result<Value> {
    let shape = Attention::new(8, 1, 512);
    let (query, key) = (heads(graph, x, shape.heads, shape)?, heads(graph, x, shape.kv_heads, shape)?);
    let value = normalize_runs(graph, key, shape.head_dim)?;
    normed_attention(graph, [query, key, value], shape, &rope(512, Pairing::Halves))
}

/// Wider than any model's, and than the kernels for tensor cores take.
fn widest_head(graph: &mut Graph, x: Value) -> Result<Value> {
    turned_attention(graph, x, Attention::new(2, 1, 520), &rope(520, Pairing::Adjacent), false)
}
