//! The settings and tensor names of published models, in the folders that `fixtures/hollow.py` writes.

use std::fs;

use castiron_graph::Op;
use serde::Deserialize;

use crate::support::{graph_of, read_json};

/// An attention layer as transformers builds it, in f32.
#[derive(Deserialize)]
struct Layer {
    head_dim: usize,
    group: usize,
    scale: f64,
    window: Option<usize>,
    frequencies: Vec<f64>,
    gain: f64,
}

#[test]
#[ignore = "needs CASTIRON_HOLLOW_MODELS, the output of fixtures/hollow.py"]
fn real_configurations_give_transformers_attention() {
    let folders = fs::read_dir(std::env::var_os("CASTIRON_HOLLOW_MODELS").unwrap()).unwrap();
    for folder in folders.map(|entry| entry.unwrap().path()) {
        println!("{}", folder.display());
        let (graph, expected): (_, Vec<Layer>) = (graph_of(&folder), read_json(&folder.join("attention.json")));
        let layers = graph.values().filter_map(|(value, node)| {
            let shape = graph.attention_shape(value)?;
            let Op::Rope(_, rope) = &graph.node(node.op.inputs()[0]).op else { panic!("the queries have no RoPE") };
            Some((shape, rope))
        });
        let layers: Vec<_> = layers.collect();
        assert_eq!(layers.len(), expected.len());
        for ((shape, rope), layer) in layers.into_iter().zip(expected) {
            assert_eq!(
                (shape.head_dim, shape.heads / shape.kv_heads, shape.window, rope.frequencies.len()),
                (layer.head_dim, layer.group, layer.window, layer.frequencies.len())
            );
            let factors = [(shape.scale.into(), layer.scale), (rope.gain.into(), layer.gain)];
            for (ours, theirs) in rope.frequencies.iter().copied().zip(layer.frequencies).chain(factors) {
                assert!((ours - theirs).abs() < 1e-5 * theirs + 1e-20, "{ours} should be {theirs}");
            }
        }
    }
}
