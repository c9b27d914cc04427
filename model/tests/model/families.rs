//! Every family against transformers, on the reference evaluator.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use castiron_graph::{
    Op,
    fusion::{Accepts, Stage, fuse},
};
use castiron_model::{LoadOptions, ModelFile};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    Case, Gguf, assert_continues, assert_rejected, copy_folder, edited_folder, fixture, graph_of, read_json,
};

const TOLERANCE: f32 = 1e-3;

/// Each model under `root`, in the formats that it has.
fn models_in(root: &Path) -> Vec<PathBuf> {
    let folders = root.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let models = folders.flat_map(|folder| ["hf", "model.gguf"].map(|file| folder.join(file)));
    let models: Vec<_> = models.filter(|model| model.exists()).collect();
    assert!(!models.is_empty());
    models
}

fn assert_all_continue(root: &Path) {
    for model in models_in(root) {
        println!("{}", model.display());
        assert_continues(&graph_of(&model), &read_json(&model.with_file_name("expected.json")), TOLERANCE);
    }
}

#[track_caller]
fn assert_is(family: &str, model: impl AsRef<Path>) {
    println!("{family}");
    let case: Case = read_json(&fixture(&format!("families/{family}/expected.json")));
    assert_continues(&graph_of(model), &case, TOLERANCE);
}

/// A copy of a family's folder in which these settings of the language model are replaced, or removed by a null.
fn with_settings(family: &str, settings: &Value) -> TempDir {
    edited_folder(&format!("families/{family}"), "config.json", |config| {
        let config = if config.get("text_config").is_some() { &mut config["text_config"] } else { config };
        for (key, value) in settings.as_object().unwrap() {
            config[key] = value.clone();
            config.as_object_mut().unwrap().retain(|each, value| each != key || !value.is_null());
        }
    })
}

/// A copy of a family's folder in which each tensor is stored under all the names that `rename` gives it.
fn with_names(family: &str, rename: impl Fn(&str) -> Vec<String>) -> TempDir {
    let folder = copy_folder(&format!("families/{family}"));
    let path = folder.path().join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let renamed = tensors.flat_map(|(name, view)| rename(&name).into_iter().map(move |name| (name, view.clone())));
    fs::write(path, safetensors::serialize(renamed, None).unwrap()).unwrap();
    folder
}

#[test]
fn every_family_gives_transformers_tokens_and_logprobs() {
    assert_all_continue(&fixture("families"));
}

#[test]
#[ignore = "needs CASTIRON_TINY_MODELS, a folder laid out like fixtures/families"]
fn other_tiny_models_give_transformers_tokens_and_logprobs() {
    assert_all_continue(std::env::var_os("CASTIRON_TINY_MODELS").unwrap().as_ref());
}

#[test]
fn the_spellings_of_published_models_give_the_same_result() {
    let yarn = json!({"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 32});
    let mut exact_yarn = yarn.clone();
    exact_yarn["truncate"] = false.into();
    let long = |kind: &str| {
        let factors = |step: f64| (0..12).map(|pair| 1.0 + step * f64::from(pair)).collect::<Vec<_>>();
        let scaling = json!({"type": kind, "short_factor": factors(0.0625), "long_factor": factors(1.0)});
        json!({"rope_parameters": null, "rope_scaling": scaling, "rope_theta": 1e4, "partial_rotary_factor": 0.75})
    };
    for (family, settings) in [
        ("qwen2", json!({"rope_parameters": null, "rope_scaling": yarn, "rope_theta": 1e4})),
        ("qwen2", json!({"layer_types": null, "sliding_window": 8, "max_window_layers": 0})),
        ("qwen3", json!({"rope_parameters": null, "rope_scaling": {"type": "linear", "factor": 4}})),
        ("qwen3-window", json!({"layer_types": null})),
        ("qwen3-moe", json!({"num_local_experts": null, "num_experts": 5})),
        ("qwen3.5", json!({"layer_types": null, "full_attention_interval": 2, "model_type": null})),
        ("qwen3.5", json!({"rope_parameters": null, "partial_rotary_factor": null})),
        ("gpt-oss", json!({"rope_parameters": null, "rope_scaling": exact_yarn, "layer_types": null})),
        ("mixtral", json!({"rope_parameters": null})),
        ("phi3", long("longrope")),
        ("phi3", long("su")),
        ("phi3", long("yarn")),
        (
            "gemma3-27b",
            json!({
                "rope_parameters": null, "rope_theta": 1e5, "rope_local_base_freq": 1e3, "layer_types": null,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2,
            }),
        ),
        ("gemma4-moe", json!({"per_layer_config": null, "global_head_dim": 128, "num_global_key_value_heads": 1})),
        ("gemma4-moe", json!({"rope_parameters": null, "layer_types": null, "use_bidirectional_attention": "vision"})),
    ] {
        assert_is(family, with_settings(family, &settings));
    }
}

#[test]
fn gguf_files_that_are_older_than_a_key_give_the_same_result() {
    let file = |family: &str| Gguf(fs::read(fixture(&format!("families/{family}/model.gguf"))).unwrap());
    let without = |family, key| Some(file(family)).filter(|file| file.after(key).is_some()).unwrap().hide(key);
    assert_is("gpt-oss", without("gpt-oss", "gpt-oss.rope.scaling.yarn_truncate").save());
    let periodic = without("qwen3.5", "qwen35.attention.recurrent_layers").set("qwen35.full_attention_interval", 2);
    assert_is("qwen3.5", periodic.save());
}

#[test]
fn a_setting_that_changes_the_result_and_is_not_implemented_is_named() {
    for (family, key, value) in [
        ("qwen3-moe", "mlp_only_layers", json!([0])),
        ("qwen3-moe", "decoder_sparse_step", json!(2)),
        ("qwen3", "layer_types", json!(["linear_attention", "full_attention"])),
        ("qwen3", "per_layer_config", json!({"1": {"head_dim": 32}})),
        ("qwen3.5", "attn_output_gate", json!(false)),
        ("qwen3.5", "output_gate_type", json!("sigmoid")),
        ("gemma3", "attn_logit_softcapping", json!(50.0)),
        ("gemma3", "hidden_activation", json!("gelu")),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma4-e", "use_bidirectional_attention", json!("all")),
        ("gemma4-e", "per_layer_config", json!({"1": {"head_dim": 128}})),
        ("gemma4-e", "vocab_size_per_layer_input", json!(300)),
    ] {
        assert_rejected(with_settings(family, &json!({key: value})), &format!("{key} = {value} is not supported"));
    }
    let olmo3 = Gguf(fs::read(fixture("families/olmo2/model.gguf")).unwrap()).set("olmo2.attention.sliding_window", 24);
    assert_rejected(olmo3.save(), "sliding_window = 24 is not supported");
}

#[test]
fn absurd_settings_are_errors() {
    for (family, settings, cause) in [
        ("qwen3", json!({"layer_types": ["full_attention"]}), "layer_types: has 1 entries for 2 layers"),
        ("qwen3", json!({"layer_types": ["sliding_attention", "full_attention"]}), "sliding_window is missing"),
        ("qwen3-moe", json!({"num_experts_per_tok": 6}), "cannot choose 6 of 5 experts"),
        ("qwen3-moe", json!({"num_local_experts": u32::MAX}), "a mixture of 4294967295 experts"),
        ("qwen3.5", json!({"linear_num_key_heads": u32::MAX, "linear_key_head_dim": u32::MAX}), "delta net"),
        ("qwen3.5-moe", json!({"num_experts": 3}), "make it a stack of 3 experts"),
        ("qwen3.5-moe", json!({"moe_intermediate_size": 16}), "make it 32 rows"),
        ("phi3", json!({"num_key_value_heads": 2}), "qkv_proj.weight is [128, 64]"),
        ("phi3", json!({"rope_scaling": {"type": "su", "short_factor": [1]}}), "short_factor: is not"),
        ("gemma4-e", json!({"num_kv_shared_layers": 3}), "layer 1 has no cache to share"),
        ("gemma4-e", json!({"num_kv_shared_layers": 4}), "4 layers share caches"),
        ("gemma4-moe", json!({"attention_k_eq_v": false}), "layers.1.self_attn.v_proj.weight is missing"),
        ("gemma4-moe", json!({"per_layer_config": {"1": {"num_key_value_heads": 0}}}), "per_layer_config"),
        ("mistral3", json!({"model_type": "mistral4"}), "the architecture \"mistral4\""),
    ] {
        assert_rejected(with_settings(family, &settings), cause);
    }
}

/// Builds the graph and reads its weights, or fails with an error.
fn read_all(model: impl AsRef<Path>) -> Result<(), Box<dyn std::error::Error>> {
    let graph = ModelFile::open(model)?.graph(&LoadOptions::default())?;
    for weight in graph.nodes().iter().flat_map(|node| node.op.weights()) {
        weight.bytes().read(0..weight.bytes().len())?;
    }
    Ok(())
}

/// One of each architecture's ways to cut, stack or reorder tensors.
const UNALIKE: [&str; 7] = ["gemma4-e", "gemma4-moe", "gpt-oss", "gpt-oss-bf16", "mixtral", "phi3", "qwen3.5-moe"];

#[test]
fn no_size_in_the_settings_causes_a_panic() {
    for family in UNALIKE {
        let config: Value = read_json(&fixture(&format!("families/{family}/hf/config.json")));
        let settings = config.get("text_config").unwrap_or(&config).as_object().unwrap();
        for key in settings.keys().filter(|&key| settings[key].is_u64()) {
            for size in [0, 1, 3, 1 << 31, u32::MAX.into(), u64::MAX] {
                println!("{family}: {key} = {size}");
                _ = read_all(with_settings(family, &json!({key: size})));
            }
        }
    }
}

#[test]
fn a_tensor_of_any_other_shape_causes_no_panic() {
    for family in UNALIKE {
        let folder = copy_folder(&format!("families/{family}"));
        let path = folder.path().join("model.safetensors");
        let bytes = fs::read(&path).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        for (index, (name, view)) in tensors.iter().enumerate() {
            let (own, len) = (view.shape(), view.shape().iter().product::<usize>());
            let turned = own.iter().rev().copied().collect();
            let empty = [&own[..own.len().min(1)], &[0]].concat();
            for shape in [vec![], vec![len], turned, empty, [&[1], own].concat(), [own, &[1]].concat()] {
                println!("{family}: {name} as {shape:?}");
                let data = &view.data()[..view.data().len() / len * shape.iter().product::<usize>()];
                let mut tensors = tensors.clone();
                tensors[index].1 = TensorView::new(view.dtype(), shape, data).unwrap();
                fs::write(&path, safetensors::serialize(tensors, None).unwrap()).unwrap();
                _ = read_all(&folder);
            }
        }
    }
}

#[test]
fn every_prefix_of_a_language_model_is_known() {
    let start = |name: &str| name.find("embed_tokens").or(name.find("layers.")).or(name.find("norm.weight"));
    for prefix in ["", "model.", "model.language_model.", "language_model.model."] {
        let rename = |name: &str| match start(name).filter(|_| name.contains("language_model")) {
            Some(start) => vec![format!("{prefix}{}", &name[start..])],
            None => vec![name.into()],
        };
        assert_is("gemma3-27b", with_names("gemma3-27b", rename));
    }
}

#[test]
fn layers_that_share_a_cache_may_store_matrices_for_one() {
    let rename = |name: &str| {
        let is_for_cache = ["1.self_attn.k_", "1.self_attn.v_"].iter().any(|part| name.contains(part));
        [name.into()].into_iter().chain(is_for_cache.then(|| name.replace("layers.1.", "layers.3."))).collect()
    };
    assert_is("gemma4-e", with_names("gemma4-e", rename));
}

#[test]
fn an_expert_that_is_missing_or_one_too_many_is_named() {
    let last = "layers.1.mlp.experts.4.up_proj.weight";
    let without = |name: &str| (!name.ends_with(last)).then(|| name.into()).into_iter().collect();
    assert_rejected(with_names("qwen3-moe", without), &format!("the tensor {last} is missing"));
    let more = |name: &str| {
        [name.into()].into_iter().chain(name.ends_with(last).then(|| name.replace(".4.", ".5."))).collect()
    };
    assert_rejected(with_names("qwen3-moe", more), "experts.5.up_proj.weight in a 2-layer qwen3moe model");
}

#[test]
fn each_expert_of_a_stack_counts_against_the_limit_of_tensors() {
    let folder = with_settings("mixtral", &json!({"num_local_experts": 1 << 14}));
    let stack = TensorView::new(Dtype::BF16, vec![1 << 14], &[0; 2 << 14]).unwrap();
    let stacks = (0..33).map(|layer| (format!("layers.{layer}.mlp.experts.down_proj"), stack.clone()));
    fs::write(folder.path().join("model.safetensors"), safetensors::serialize(stacks, None).unwrap()).unwrap();
    assert_rejected(folder, "past the limit of 524288 tensors");
}

#[test]
fn no_norm_before_a_matmul_and_no_rope_is_a_stage_of_its_own() {
    for model in models_in(&fixture("families")) {
        let graph = graph_of(&model);
        for stage in fuse(&graph, Accepts { merged: 4, ..Accepts::EVERYTHING }) {
            let alone = match &stage {
                Stage::Matmul(stage) => matches!(graph.node(stage.input).op, Op::RmsNorm(..)),
                Stage::Single(value) => matches!(graph.node(*value).op, Op::Rope(..)),
                _ => false,
            };
            assert!(!alone, "{}: {:?}", model.display(), stage.outputs());
        }
    }
}

#[test]
fn layers_of_one_kind_share_their_frequencies() {
    let graph = graph_of(fixture("families/gemma3/model.gguf"));
    let ropes =
        graph.nodes().iter().filter_map(|node| if let Op::Rope(_, rope) = &node.op { Some(rope) } else { None });
    let mut tables: Vec<_> = ropes.map(|rope| Arc::as_ptr(&rope.frequencies)).collect();
    tables.dedup();
    assert_eq!(tables.len(), 2);
}
