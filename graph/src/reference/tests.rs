//! Results worked out on paper, as nothing else stands behind the reference.

use std::{f32::consts::LN_2, f64::consts::FRAC_PI_2, sync::Arc};

use super::*;
use crate::{
    Attention, Bytes, Input, WeightType,
    conformance::{random_rows, random_weight, row_error, span},
};

fn plan(width: usize, build: impl FnOnce(&mut Graph, Value) -> Result<Value>) -> Box<dyn Plan> {
    let mut graph = Graph::new();
    let x = graph.input(width).unwrap();
    build(&mut graph, x).unwrap();
    Reference.compile(&graph, &Limits::for_rows(128), &|_, _| ()).unwrap()
}

#[track_caller]
fn assert_gives(rows: &[f32], width: usize, expected: &[f32], build: impl FnOnce(&mut Graph, Value) -> Result<Value>) {
    let found = plan(width, build).run(&Step::from_rows(rows.to_vec(), width)).unwrap().values;
    assert!(row_error(&found, expected) < 1e-6, "{found:?} is not {expected:?}");
}

fn matrix(outputs: usize, weights: &[f32]) -> Weight {
    let bytes = Bytes::new(weights.iter().flat_map(|weight| weight.to_le_bytes()).collect::<Vec<u8>>());
    Weight::new("matrix", WeightType::F32, outputs, weights.len() / outputs, bytes).unwrap()
}

#[test]
fn row_ops() {
    assert_gives(&[1.0, 7.0], 2, &[0.5, -7.0], |graph, x| graph.rms_norm(x, [3.0, -6.0].into(), 11.0));
    assert_gives(&[1.0, 2.0, 3.0, 4.0], 2, &[11.0, 22.0, 13.0, 24.0], |graph, x| graph.bias(x, [10.0, 20.0].into()));
    assert_gives(&[2.0, -3.0], 2, &[6.0, 6.0], |graph, x| graph.mul(x, x).and_then(|square| graph.add(square, x)));
    assert_gives(&[LN_2, -LN_2], 2, &[LN_2 * 2.0 / 3.0, -LN_2 / 3.0], |graph, x| graph.activate(x, Activation::Silu));
    assert_gives(&[0.0, LN_2, 1e4, 1e4], 2, &[1.0 / 3.0, 2.0 / 3.0, 0.5, 0.5], Graph::softmax);
}

#[test]
fn rope_turns_each_pair_by_its_position() {
    let rows = [1.0, 2.0, 3.0, 4.0].repeat(2);
    for (pairing, turned) in [(Pairing::Adjacent, [-2.0, 1.0, 3.0, 4.0]), (Pairing::Halves, [-3.0, 2.0, 1.0, 4.0])] {
        let rope = Rope::new(4, [FRAC_PI_2, 0.0].into(), pairing);
        assert_gives(&rows, 4, &[&rows[..4], &turned].concat(), |graph, x| graph.rope(x, &rope));
    }
}

#[test]
fn the_blocked_matmul_equals_the_definition() {
    let scaled = Arc::new(matrix(2, &[1.0, 2.0, 3.0, 4.0]).scaled(0.5));
    assert_gives(&[10.0, 1.0], 2, &[6.0, 17.0], |graph, x| graph.matmul(x, &scaled));

    let (weight, rows) = (random_weight(WeightType::Q8_0, 71, 96, 0).unwrap(), random_rows(15, 96, 1));
    let mut decoded = vec![0.0; 71 * 96];
    weight.weight_type().decode(weight.bytes(), &mut decoded);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32;
    let expected: Vec<f32> = rows.chunks(96).flat_map(|x| decoded.chunks(96).map(move |w| dot(x, w))).collect();
    assert_gives(&rows, 96, &expected, |graph, x| graph.matmul(x, &weight));
}

#[test]
fn attention_is_causal_and_neighbouring_heads_share_keys() {
    // Keys and values are the input, and the four queries are its first element times 0, 1, 1 and 2.
    let queries = Arc::new(matrix(4, &[0.0, 0.0, 1.0, 0.0, 1.0, 0.0, 2.0, 0.0]));
    let expected = [0.0, 0.0, 3.0, 3.0, 0.5, 2.0 / 3.0, 11.0 / 3.0, 19.0 / 5.0];
    assert_gives(&[0.0, 3.0, 1.0, 4.0], 2, &expected, |graph, x| {
        let query = graph.matmul(x, &queries)?;
        graph.attention(query, x, x, Attention { scale: LN_2, ..Attention::new(4, 2, 1) })
    });
}

#[test]
fn the_cache_makes_chunks_equal_one_pass() {
    let shape = Attention { scale: 0.2, ..Attention::new(1, 1, 9) };
    let (mut plan, rows) = (plan(9, |graph, x| graph.attention(x, x, x, shape)), random_rows(70, 9, 0));
    let mut run = |rows: &[f32], position, pages: &[u32]| {
        let spans = vec![span(Input::Values(rows.to_vec()), position, pages, 9)];
        plan.run(&Step { spans, ..Step::default() }).unwrap().values
    };
    let chunks = [run(&rows[..60 * 9], 0, &[1, 0]), run(&rows[60 * 9..], 60, &[1, 0])].concat();
    assert_eq!(chunks, run(&rows, 0, &[0, 1]));
}

#[test]
fn only_output_rows_come_back() {
    for selects in [false, true] {
        let mut graph = Graph::new();
        let x = graph.embed(&Arc::new(matrix(4, &[0.0, 1.0, 2.0, 3.0]).scaled(2.0))).unwrap();
        if selects {
            graph.select_outputs(x).unwrap();
        }
        let last = |outputs| crate::Span { outputs, ..span(Input::Tokens(vec![3, 1, 2]), 0, &[], 0) };
        let step = Step { spans: vec![last(1), last(0), last(2)], ..Step::default() };
        let mut plan = Reference.compile(&graph, &Limits { sequences: 3, ..Limits::for_rows(9) }, &|_, _| ()).unwrap();
        assert_eq!(plan.run(&step).unwrap().values, [4.0, 2.0, 4.0]);
    }
}
