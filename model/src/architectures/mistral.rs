//! Mistral's models: Llama's layers, with a window, with experts, or with scores that sharpen along the context.
//!
//! GGUF calls all but the last `llama`.

use castiron_graph::Sharpening;
use serde_json::{Value, json};

use super::{Architecture, ModelType, llama::LLAMA, names::Names};
use crate::{
    Result,
    config::{Config, LayerKind, Mixture, layer_types, nonzero, rope_settings},
    settings::Settings,
};

pub(super) const MISTRAL: ModelType = ModelType { name: "mistral", defaults, amend: read_window };
pub(super) const MINISTRAL: ModelType = ModelType { name: "ministral", ..MISTRAL };

pub(super) const MIXTRAL: ModelType = ModelType {
    name: "mixtral",
    defaults: || {
        json!({
            "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "num_experts": 8, "num_experts_per_tok": 2,
        })
    },
    amend: |model, config| {
        config.experts = Some(Mixture::from_folder(model, "num_experts_per_tok", "intermediate_size")?);
        read_window(model, config)
    },
};

pub(super) const MIXTRAL_NAMES: Names = &[
    ("ffn_gate_inp.*", "block_sparse_moe.gate.*"),
    ("ffn_gate_exps.*", "block_sparse_moe.experts.#.w1.*"),
    ("ffn_down_exps.*", "block_sparse_moe.experts.#.w2.*"),
    ("ffn_up_exps.*", "block_sparse_moe.experts.#.w3.*"),
];

pub(super) const MISTRAL3: Architecture = Architecture {
    name: "mistral3",
    model_types: &[ModelType { name: "ministral3", defaults: ministral3_defaults, amend: read_sharpening }],
    ..LLAMA
};

fn defaults() -> Value {
    json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096})
}

fn ministral3_defaults() -> Value {
    json!({
        "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384,
            "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
        },
    })
}

/// A window, if there is one, on every layer or on those that are listed.
pub(super) fn read_window(model: &Settings, config: &mut Config) -> Result<()> {
    config.window = nonzero::<u32>(model, "sliding_window")?.map(|window| window as usize);
    if config.window.is_some() {
        config.set_kinds(|_| LayerKind::Sliding);
    }
    layer_types(model, config, LayerKind::Sliding)
}

fn read_sharpening(model: &Settings, config: &mut Config) -> Result<()> {
    let rate = nonzero(&rope_settings(model)?, "llama_4_scaling_beta")?;
    config.sharpening = rate.map(|rate| Sharpening { rate, period: config.rope.original_context });
    read_window(model, config)
}
