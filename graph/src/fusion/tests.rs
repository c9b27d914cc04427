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
        Stage::Attention(stage) => words(&[(stage.rope.is_some(), "rope "), (true, "attention")]),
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
fn nodes_that_the_result_does_not_need_are_dropped() {
    assert_eq!(fused(|graph, x, weight| graph.matmul(x, weight).and_then(|_| graph.softmax(x))), ["Softmax"]);
}

#[test]
fn every_stage_reads_what_an_earlier_one_wrote() {
    let wanted = |name: &str| name.starts_with("fusion/") || name.starts_with("transformer/");
    for case in conformance::cases().iter().filter(|case| wanted(case.name())) {
        let graph = case.build().unwrap().graph;
        assert_eq!(fuse(&graph, Accepts::NOTHING).len(), graph.nodes().len());
        for bits in 0..32 {
            let accepts = Accepts { norm: bits & 1 > 0, epilogue: bits & 2 > 0, rope: bits & 4 > 0, merged: bits >> 3 };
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
