//! gpt-oss: sliding and full layers in turn, attention sinks, and experts with biases and a clamped gate.

use castiron_graph::{Gating, Value};
use serde_json::json;

use super::{Architecture, Builder, Catalog, ModelType, catalog::Cut};
use crate::{
    Result,
    config::{Config, Keys, LayerKind, Mixture, Scaling, layer_types},
    settings::Settings,
};

pub(super) const GPT_OSS: Architecture = Architecture {
    name: "gpt-oss",
    model_types: &[ModelType { name: "gpt_oss", defaults, amend: read_folder }],
    amend_gguf: read_gguf,
    window_period: PERIOD,
    names: &[
        ("attn_sinks.weight", "self_attn.sinks"),
        ("post_attention_norm.*", "post_attention_layernorm.*"),
        ("ffn_gate_inp.*", "mlp.router.*"),
        ("ffn_gate_up_exps.bias", "mlp.experts.gate_up_proj_bias"),
        ("ffn_down_exps.bias", "mlp.experts.down_proj_bias"),
    ],
    reconcile,
    build,
    ..Architecture::USUAL
};

const PERIOD: usize = 2;
const SLOPE: f32 = 1.702;
const LIMIT: f32 = 7.0;
/// GGUF has no keys for it.
pub(super) const GGUF_GATING: Gating = Gating::Clamped { slope: SLOPE, limit: LIMIT };

fn defaults() -> serde_json::Value {
    json!({
        "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "sliding_window": 128, "num_experts": 128, "num_experts_per_tok": 4, "rope_theta": 150_000,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false,
        },
    })
}

fn read_folder(model: &Settings, config: &mut Config) -> Result<()> {
    let slope = model.positive("swiglu_alpha", Some(SLOPE.into()))? as f32;
    let gating = Gating::Clamped { slope, limit: model.positive("swiglu_limit", Some(LIMIT.into()))? as f32 };
    config.experts =
        Some(Mixture { gating, ..Mixture::from_folder(model, "num_experts_per_tok", "intermediate_size")? });
    config.window = Some(model.size("sliding_window", None)?);
    config.alternate(LayerKind::Sliding, PERIOD);
    layer_types(model, config, LayerKind::Sliding)
}

fn read_gguf(keys: &Keys, config: &mut Config) -> Result<()> {
    config.experts.as_mut().ok_or_else(|| keys.model.missing("expert_count"))?.gating = GGUF_GATING;
    // The published models do not truncate, and their files are older than the key.
    if let Scaling::Yarn { truncate, .. } = &mut config.rope.scaling {
        *truncate &= keys.model.has("rope.scaling.yarn_truncate");
    }
    Ok(())
}

/// A folder holds float experts transposed, and all experts with the rows of gate and up in turn.
fn reconcile(catalog: &mut Catalog, config: &Config) -> Result<()> {
    catalog.change(
        |name| matches!(name, "ffn_gate_up_exps.weight" | "ffn_down_exps.weight"),
        |tensor| {
            let is_matrix = tensor.shape.len() == 2 && tensor.row_count() > 0;
            Ok(is_matrix
                .then(|| if tensor.weight_type.block_len() == 1 { tensor.transposed() } else { tensor.clone() }))
        },
    )?;
    catalog.cut_experts(config, Cut::Alternating(1))
}

fn build(model: &mut Builder) -> Result<()> {
    let x = model.embed()?;
    let x = model.layers(x, attention, |model, x| model.add_feed_forward(x, "post_attention_norm"))?;
    model.logits(x)
}

fn attention(model: &mut Builder, x: Value) -> Result<Value> {
    let normed = model.norm(x, "attn_norm")?;
    let heads = model.heads(normed)?;
    let sinks = model.vector("attn_sinks.weight", &[model.attention_shape().heads])?;
    let attended = model.attend(heads, Some(sinks))?;
    model.add_linear(x, attended, "attn_output")
}
