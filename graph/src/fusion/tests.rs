use super::*;
use crate::{
    Op, Pairing,
    WeightType::{F16, Q8_0},
    conformance::{self, Transformer, attention_shape, random_weight, rope},
};

fn describe(graph: &Graph, accepts: Accepts) -> Vec<String> {
    let words = |parts: &[(bool, &str)]| parts.iter().filter(|part| part.0).map(|part| part.1).collect::<String>();
    let product = |p: &Product| words(&[(true, "W"), (p.bias.is_some(), "+bias"), (p.residual.is_some(), "+residual")]);
    let stage = |stage: &Stage| match stage {
        Stage::Matmul(MatmulStage { norm, products, .. }) => {
            let products = match products {
                Products::Separate(products) => products.iter().map(product).collect::<Vec<_>>().join(","),
                Products::Gated { .. } => "gated".into(),
            };
            words(&[(norm.is_some(), "norm "), (true, &products)])
        }
        Stage::Attention(AttentionStage { norms: [query, key, value], rope, gate, .. }) => {
            let norms = words(&[(query.is_some(), "q "), (key.is_some(), "k "), (value.is_some(), "v ")]);
            words(&[(true, &norms), (rope.is_some(), "rope "), (true, "attention"), (gate.is_some(), " gate")])
        }
        Stage::NormSum(NormSumStage { branch, factor, .. }) => {
            words(&[(true, "norm sum"), (matches!(branch, Branch::Two(_)), " of two"), (*factor != 1.0, " scaled")])
        }
        Stage::Guest(_) => "guest".into(),
        Stage::Single(value) => format!("{:?}", graph.node(*value).op).split('(').next().unwrap().into(),
    };
    fuse(graph, accepts).iter().map(stage).collect()
}

/// The stages after the input, for a graph whose values are all 32 wide.
fn fused(build: impl FnOnce(&mut Graph, Value, &Arc<Weight>) -> crate::Result<Value>) -> Vec<String> {
    let mut graph = Graph::new();
    let x = graph.input(32).unwrap();
    build(&mut graph, x, &random_weight(Q8_0, 32, 32, 0).unwrap()).unwrap();
    describe(&graph, Accepts::EVERYTHING).split_off(1)
}

fn ones() -> Vector {
    vec![1.0; 32].into()
}

#[test]
fn a_llama_layer_is_five_stages() {
    let layer = ["norm W,W,W", "rope attention", "W+residual", "norm gated", "W+residual"];
    let expected = [&["Embed"][..], &layer, &layer, &["SelectOutputs", "norm W"]].concat();
    assert_eq!(describe(&Transformer::of(F16).graph().unwrap(), Accepts::EVERYTHING), expected);
}

#[test]
fn a_norm_stays_out_when_its_matmuls_do_not_fit_one_stage() {
    let stages = describe(&Transformer::of(F16).graph().unwrap(), Accepts { merged: 2, ..Accepts::EVERYTHING });
    assert_eq!(stages[1..4], ["RmsNorm", "W,W", "W"]);
}

#[test]
fn a_value_with_another_reader_is_kept() {
    let norm = fused(|graph, x, weight| {
        let normed = graph.rms_norm(x, ones(), 0.0)?;
        let product = graph.matmul(normed, weight)?;
        graph.add(product, normed)
    });
    assert_eq!(norm, ["RmsNorm", "W+residual"]);
    let product = fused(|graph, x, weight| {
        let product = graph.matmul(x, weight)?;
        let biased = graph.bias(product, ones())?;
        graph.add(biased, product)
    });
    assert_eq!(product, ["W", "Bias", "Add"]);
    let twice = fused(|graph, x, weight| graph.matmul(x, weight).and_then(|product| graph.add(product, product)));
    assert_eq!(twice, ["W", "Add"]);
}

#[test]
fn a_residual_must_be_ready_before_the_stage() {
    let sibling = fused(|graph, x, weight| {
        let (a, b) = (graph.matmul(x, weight)?, graph.matmul(x, weight)?);
        graph.add(a, b)
    });
    assert_eq!(sibling, ["W,W", "Add"]);
    let later = fused(|graph, x, weight| {
        let (product, softmax) = (graph.matmul(x, weight)?, graph.softmax(x)?);
        graph.add(product, softmax)
    });
    assert_eq!(later, ["W", "Softmax", "Add"]);
}

#[test]
fn a_gate_is_found_in_either_order_but_not_with_a_bias() {
    let gate = |biased: bool| {
        fused(|graph, x, weight| {
            let (up, gate) = (graph.matmul(x, weight)?, graph.matmul(x, weight)?);
            let up = if biased { graph.bias(up, ones())? } else { up };
            let gate = graph.activate(gate, Activation::Silu)?;
            graph.mul(up, gate)
        })
    };
    assert_eq!(gate(false), ["gated"]);
    assert_eq!(gate(true), ["W+bias,W", "Activate", "Mul"]);
}

#[test]
fn unlike_rotations_stay_outside_attention() {
    let stages = fused(|graph, x, _| {
        let (query, key) = (graph.rope(x, &rope(32, Pairing::Halves))?, graph.rope(x, &rope(32, Pairing::Adjacent))?);
        graph.attention(query, key, x, attention_shape(1, 1, 32))
    });
    assert_eq!(stages, ["Rope", "Rope", "attention"]);
}

#[test]
fn what_todays_models_add_to_a_layer_takes_no_stage_of_its_own() {
    let cases = conformance::cases();
    for (name, expected) in [
        ("f16/head_norms", &["W,W,W", "q k rope attention"][..]),
        ("f16/gate", &["W,W,W,W", "q k rope attention gate", "W"]),
        ("f16/keys_as_values", &["W,W", "q k v rope attention"]),
        ("f16/wide_window", &["W,W,W,W", "q k v rope attention", "q rope attention", "Add"]),
        ("norm_sum/1", &["Bias", "norm sum"]),
        ("norm_sum/2", &["Bias", "Mul", "norm sum of two scaled"]),
    ] {
        let case = cases.iter().find(|case| case.name().contains(name)).unwrap();
        assert_eq!(describe(&case.build().unwrap().graph, Accepts::EVERYTHING)[1..], *expected);
    }
}

#[test]
fn a_gate_never_moves_attention_behind_a_reader_of_its_cache() {
    let stages = fused(|graph, x, _| {
        let first = graph.attention(x, x, x, attention_shape(1, 1, 32))?;
        let gate = graph.shared_attention(x, first).and_then(|second| graph.activate(second, Activation::Sigmoid))?;
        graph.mul(first, gate)
    });
    assert_eq!(stages, ["attention", "attention", "Activate", "Mul"]);
}

#[test]
fn a_norm_over_other_runs_than_heads_or_rows_stays_apart() {
    let stages = fused(|graph, x, _| {
        let query = graph.rms_norm(x, ones(), 0.0)?;
        let attended = graph.attention(query, x, x, attention_shape(2, 2, 16))?;
        graph.rms_norm(attended, ones()[..16].into(), 0.0).and_then(|normed| graph.add(x, normed))
    });
    assert_eq!(stages, ["RmsNorm", "attention", "RmsNorm", "Add"]);
}

#[test]
fn nodes_that_the_result_does_not_need_are_dropped() {
    assert_eq!(fused(|graph, x, weight| graph.matmul(x, weight).and_then(|_| graph.softmax(x))), ["Softmax"]);
}

#[test]
fn every_stage_reads_what_an_earlier_one_wrote() {
    let wanted =
        |name: &str| ["fusion/", "transformer/", "attention/f16/"].iter().any(|family| name.starts_with(family));
    for case in conformance::cases().iter().filter(|case| wanted(case.name())) {
        let graph = case.build().unwrap().graph;
        assert_eq!(fuse(&graph, Accepts::NOTHING).len(), graph.nodes().len());
        for bits in 0..512 {
            let [norm, epilogue, rope, shared_rope, head_norms, attention_gate, sums] =
                std::array::from_fn(|bit| bits >> bit & 1 > 0);
            let (merged, norm_sums) = (bits >> 7, if sums { usize::MAX } else { 0 });
            let accepts = Accepts { norm, epilogue, merged, rope, shared_rope, head_norms, attention_gate, norm_sums };
            let mut written = Vec::new();
            for stage in fuse(&graph, accepts) {
                assert!(stage.inputs(&graph).iter().all(|input| written.contains(input)), "{}", case.name());
                assert!(stage.outputs().iter().all(|output| !written.contains(output)), "{}", case.name());
                assert!(!matches!(stage, Stage::Single(value) if matches!(graph.node(value).op, Op::Matmul(..))));
                written.extend(stage.outputs());
            }
            assert_eq!(written.last(), graph.result().ok().as_ref());
        }
    }
}
