//! A graph with every kind of layer, whose bits depend on neither the threads nor where a sequence is cut.

use castiron_cpu::{CpuBackend, InstructionSet, Options};
use castiron_graph::{
    Activation, Attention, Backend, CacheType, DeltaNet, DeltaShape, Expert, Experts, Gating, Graph, HeadOrder, Input,
    LongRope, Norm, Pairing, Result, Rope, Router, SharedExpert, Sharpening, Span, StateSlots, Step, Value, Vector,
    WeightType,
    conformance::{Trial, random_rows, random_weight},
};

const WIDTH: usize = 96;
const ROWS: usize = 600;

fn vector(len: usize, seed: u64) -> Vector {
    random_rows(1, len, seed).into()
}

fn project(graph: &mut Graph, x: Value, outputs: usize) -> Result<Value> {
    let weight = random_weight(WeightType::F32, outputs, graph.node(x).width, graph.nodes().len() as u64)?;
    graph.matmul(x, &weight)
}

fn attention(graph: &mut Graph, x: Value) -> Result<Value> {
    let sharpening = Some(Sharpening { rate: 0.1, period: 50 });
    let shape = Attention { window: Some(70), soft_cap: Some(2.0), sharpening, ..Attention::new(4, 2, 24) };
    let long = Some(LongRope { after: 1, frequencies: [0.7, 0.03].into() });
    let partial = Rope { gain: 1.2, long, ..Rope::new(24, [1.0, 0.1].into(), Pairing::Halves) };
    let (query, key, value) = (project(graph, x, 96)?, project(graph, x, 48)?, project(graph, x, 48)?);
    let query = graph.rms_norm(query, vector(24, 1), 1e-6)?;
    let (query, key) = (graph.rope(query, &partial)?, graph.rope(key, &partial)?);
    let first = graph.attention_with_sinks(query, key, value, shape, Some(vector(4, 2)))?;
    let query = graph.rope(x, &Rope::new(24, [0.5; 12].into(), Pairing::Adjacent))?;
    let second = graph.shared_attention(query, first)?;
    let second = graph.soft_cap(second, 0.5).and_then(|x| graph.scale(x, 3.0))?;
    let second = graph.columns(second, (0..WIDTH as u32).rev().collect())?;
    graph.add(first, second)
}

fn delta_net(graph: &mut Graph, x: Value) -> Result<Value> {
    let shape =
        DeltaShape { key_heads: 2, value_heads: 4, key_dim: 20, value_dim: 40, taps: 4, order: HeadOrder::Tiled };
    let inputs = [shape.mixed_width(), shape.value_width(), 4, 4].map(|width| project(graph, x, width).unwrap());
    let (convolution, decay_rates) = (vector(4 * shape.mixed_width(), 3), [0.0, -0.01, -0.3, -4.0].into());
    let norm = Norm { gains: vector(40, 4), epsilon: 1e-6 };
    graph.delta_net(inputs, DeltaNet { shape, convolution, decay_rates, decay_biases: vector(4, 5), norm })
}

fn experts(graph: &mut Graph, x: Value, weight_type: WeightType, gating: Gating) -> Result<Value> {
    let width = graph.node(x).width;
    let expert = |seed: u64, hidden| {
        let shapes = [(0, hidden, width), (1, hidden, width), (2, width, hidden)];
        let matrices =
            shapes.map(|(at, rows, columns)| random_weight(weight_type, rows, columns, 3 * seed + at).unwrap());
        Expert { matrices, biases: Some(shapes.map(|(at, rows, _)| vector(rows, seed + at))) }
    };
    let router = Router {
        weight: random_weight(weight_type, 7, width, 99)?,
        bias: Some(vector(7, 6)),
        gains: Some(vector(width, 7)),
        chosen: 3,
        renormalize: weight_type.is_float(),
        scales: Some(vector(7, 8)),
    };
    let shared = Some(SharedExpert { expert: expert(9, 160), score: vec![0.1; width].into() });
    let (norm, routed) =
        (Norm { gains: vector(width, 9), epsilon: 1e-6 }, (0..7).map(|seed| expert(seed, 64)).collect());
    graph.experts(x, Experts { norm, router, routed, shared, gating, residual: weight_type.is_float() })
}

fn check(layer: impl Fn(&mut Graph, Value) -> Result<Value>) {
    let mut graph = Graph::new();
    let x = graph.input(WIDTH).unwrap();
    layer(&mut graph, x).unwrap();
    let values = random_rows(ROWS, WIDTH, 0);
    let results = [(1, ROWS), (7, 25), (2, 2), (3, 1)].map(|(threads, rows)| {
        let step = |(index, values): (usize, &[f32])| {
            let state = StateSlots { read: index as u32 / 2 % 2, write: (index as u32).div_ceil(2) % 2 };
            let span = Span::new(
                Input::Values(values.into()),
                index * rows,
                (0..10).map(|page| page * 7 % 10).collect(),
                rows,
            );
            Step { spans: vec![Span { state, long: true, ..span }], ..Step::default() }
        };
        let steps = values.chunks(rows * WIDTH).enumerate().map(step).collect();
        let trial = Trial::new(graph.clone(), CacheType::F16, steps).unwrap();
        // AMX rounds long spans in another way.
        let backend =
            CpuBackend::new(&Options { threads: Some(threads), instruction_set: Some(InstructionSet::Avx512) })
                .unwrap();
        let outcome = trial.run(&backend);
        assert!(outcome.passed(), "{rows} rows: {outcome}");
        let mut plan = backend.compile(&graph, &trial.limits, &|_, _| ()).unwrap();
        trial.steps.iter().flat_map(|step| plan.run(step).unwrap().values).collect::<Vec<_>>()
    });
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn windows_and_shared_caches() {
    check(attention);
}

#[test]
fn delta_nets() {
    check(delta_net);
}

#[test]
fn mixtures() {
    check(|graph, x| experts(graph, x, WeightType::F16, Gating::Clamped { slope: 1.7, limit: 1.0 }));
    check(|graph, x| {
        // The router's scores are summed in two parts.
        let wide = project(graph, x, 544)?;
        experts(graph, wide, WeightType::Q8_0, Gating::Plain(Activation::GeluTanh))
    });
}
