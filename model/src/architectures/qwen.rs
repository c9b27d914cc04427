//! Qwen2 and 2.5, which are Llama with biases, and Qwen3, which norms its heads and may have experts.

use castiron_graph::Value;
use serde_json::json;

use super::{Architecture, Builder, ModelType};
use crate::{
    Result,
    config::{Config, LayerKind, Mixture, layer_types},
    settings::Settings,
};

pub(super) const QWEN2: Architecture = Architecture {
    name: "qwen2",
    model_types: &[ModelType {
        name: "qwen2",
        defaults: || json!({"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}),
        amend: read_window,
    }],
    ..Architecture::USUAL
};

pub(super) const QWEN3: Architecture = Architecture {
    name: "qwen3",
    model_types: &[ModelType {
        name: "qwen3",
        defaults: || json!({"head_dim": 128, "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}),
        amend: read_window,
    }],
    build,
    ..Architecture::USUAL
};

pub(super) const QWEN3_MOE: Architecture = Architecture {
    name: "qwen3moe",
    model_types: &[ModelType {
        name: "qwen3_moe",
        defaults: || {
            json!({
                "num_key_value_heads": 4, "max_position_embeddings": 32_768, "sliding_window": 4096,
                "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
            })
        },
        amend: read_experts,
    }],
    ..QWEN3
};

/// Most files name a window and leave it off. When it is on, the first layers are still full.
fn read_window(model: &Settings, config: &mut Config) -> Result<()> {
    slide_from(model, config, model.optional("max_window_layers")?.unwrap_or(0))?;
    layer_types(model, config, LayerKind::Sliding)
}

fn slide_from(model: &Settings, config: &mut Config, first: usize) -> Result<()> {
    if model.optional("use_sliding_window")? == Some(true) && model.has("sliding_window") {
        config.window = Some(model.size("sliding_window", None)?);
        config.set_kinds(|index| if index < first { LayerKind::Full } else { LayerKind::Sliding });
    }
    Ok(())
}

fn read_experts(model: &Settings, config: &mut Config) -> Result<()> {
    model.allow_only("decoder_sparse_step", &[1])?;
    model.allow_only::<Vec<usize>>("mlp_only_layers", &[Vec::new()])?;
    config.experts = Some(Mixture {
        renormalize: model.optional("norm_topk_prob")?.unwrap_or(false),
        ..Mixture::from_folder(model, "num_experts_per_tok", "moe_intermediate_size")?
    });
    slide_from(model, config, 0)
}

fn build(model: &mut Builder) -> Result<()> {
    let x = model.embed()?;
    let x = model.layers(x, attention, |model, x| model.add_feed_forward(x, "ffn_norm"))?;
    model.logits(x)
}

fn attention(model: &mut Builder, x: Value) -> Result<Value> {
    let normed = model.norm(x, "attn_norm")?;
    let heads = model.heads(normed)?;
    let heads = model.norm_heads(heads)?;
    let attended = model.attend(heads, None)?;
    model.add_linear(x, attended, "attn_output")
}
