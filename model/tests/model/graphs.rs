//! The graphs that models give.

use std::sync::Arc;

use castiron_graph::{Graph, Op, Rows, Weight, WeightType};
use castiron_model::{LoadOptions, ModelFile, Result};
use serde_json::{Value, json};

use crate::support::{Gguf, assert_continues, edited_folder, every_model, expected, fixture, graph_of, read_json};

const TOLERANCE: f32 = 2e-4;

fn weights(graph: &Graph) -> Vec<&Arc<Weight>> {
    let ops = graph.nodes().iter().map(|node| &node.op);
    ops.filter_map(|op| if let Op::Embed(weight) | Op::Matmul(_, weight) = op { Some(weight) } else { None }).collect()
}

fn quantized(path: &str, weight_type: WeightType) -> Result<Graph> {
    ModelFile::open(fixture(path))?.graph(&LoadOptions { quantize: Some(weight_type) })
}

#[test]
fn both_formats_give_transformers_tokens_and_logprobs() {
    for (model, expected) in every_model() {
        let graph = model.graph(&LoadOptions::default()).unwrap();
        for case in [&expected.raw, &expected.chat, &expected.stop] {
            assert_continues(&graph, case, TOLERANCE);
        }
    }
}

#[test]
fn the_older_spelling_of_rope_scaling_gives_the_same_result() {
    let folder = edited_folder("llama", "config.json", |config| {
        config["rope_scaling"] = config["rope_parameters"].take();
        config["rope_theta"] = config["rope_scaling"]["rope_theta"].take();
        config["rope_scaling"]["type"] = config["rope_scaling"]["rope_type"].take();
    });
    assert_continues(&graph_of(&folder), &expected("llama").raw, TOLERANCE);
}

#[test]
fn gguf_version_2_loads() {
    let file = Gguf::new().write(4, &[2]).save();
    assert_continues(&graph_of(&file), &expected("llama").raw, TOLERANCE);
}

#[test]
fn info_comes_from_the_headers() {
    let model = ModelFile::open(fixture("llama/model.gguf")).unwrap();
    let info = model.info();
    assert_eq!((&*info.name, &*info.architecture), ("tiny llama", "llama"));
    assert_eq!((info.trained_context, info.vocabulary_size), (1024, 320));

    let index: Value = read_json(&fixture("llama-spm/hf/model.safetensors.index.json"));
    let folder = ModelFile::open(fixture("llama-spm/hf")).unwrap();
    assert_eq!(json!(folder.info().weight_bytes), index["metadata"]["total_size"]);
}

#[test]
fn a_tied_head_is_the_embedding_itself() {
    for path in ["llama/model.gguf", "llama/hf"] {
        let graph = quantized(path, WeightType::Q4_0).unwrap();
        let weights = weights(&graph);
        assert!(Arc::ptr_eq(weights[0], weights[weights.len() - 1]));
    }
}

#[test]
fn the_last_feed_forward_and_the_head_see_only_output_rows() {
    let graph = graph_of(fixture("llama/model.gguf"));
    let on_outputs = graph.nodes().iter().filter_map(|node| match &node.op {
        Op::Matmul(_, weight) if node.rows == Rows::Outputs => Some(weight.name().trim_end_matches(".weight")),
        _ => None,
    });
    assert_eq!(on_outputs.collect::<Vec<_>>(), ["blk.1.ffn_gate", "blk.1.ffn_up", "blk.1.ffn_down", "token_embd"]);
}

#[test]
fn a_scale_tensor_scales_its_matrix_and_an_input_scale_nothing() {
    let file = Gguf::new().with_scalar("blk.1.ffn_up.scale").with_scalar("blk.0.attn_q.input_scale").save();
    for weight in weights(&graph_of(&file)) {
        assert_eq!(weight.scale(), if weight.name() == "blk.1.ffn_up.weight" { 8.0 } else { 1.0 });
    }
}

#[test]
fn quantizing_to_q8_0_keeps_weights_that_it_can_hold() {
    for (name, file) in [("llama", "hf"), ("llama-spm", "model.gguf")] {
        let graph = quantized(&format!("{name}/{file}"), WeightType::Q8_0).unwrap();
        assert!(weights(&graph).iter().all(|weight| weight.weight_type() == WeightType::Q8_0));
        assert_continues(&graph, &expected(name).raw, TOLERANCE);
    }
}

#[test]
fn quantizing_to_q4_0_spares_the_head_and_what_is_quantized_already() {
    let graph = quantized("llama-spm/hf", WeightType::Q4_0).unwrap();
    for weight in weights(&graph) {
        let wanted = if weight.name() == "lm_head.weight" { WeightType::Q8_0 } else { WeightType::Q4_0 };
        assert_eq!(weight.weight_type(), wanted, "{}", weight.name());
    }
    let graph = quantized("llama/model.gguf", WeightType::Q4_0).unwrap();
    assert!(weights(&graph).iter().all(|weight| weight.weight_type() == WeightType::Q8_0));
}

#[test]
fn quantizing_to_another_type_names_the_choices() {
    let error = quantized("llama/hf", WeightType::Q2_K).unwrap_err();
    assert_eq!(error.to_string(), "cannot quantize to Q2_K; use one of Q8_0, Q6_K, Q5_K_M, Q4_K_M, Q4_0, IQ4_XS");
}
