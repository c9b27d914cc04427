//! Phi-3 and Phi-4: Llama's layers from fused matrices, with partial RoPE and LongRoPE.

use castiron_graph::Value;
use serde_json::json;

use super::{Architecture, Builder, ModelType, catalog::Cut, llama, mistral};
use crate::Result;

pub(super) const PHI3: Architecture = Architecture {
    name: "phi3",
    model_types: &[ModelType {
        name: "phi3",
        defaults: || json!({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}),
        amend: mistral::read_window,
    }],
    partial_rope: true,
    names: &[("attn_qkv.*", "self_attn.qkv_proj.*"), ("ffn_up.*", "mlp.gate_up_proj.*")],
    build,
    ..Architecture::USUAL
};

fn build(model: &mut Builder) -> Result<()> {
    let x = model.embed()?;
    let x = model.layers(x, llama::attention, feed_forward)?;
    model.logits(x)
}

fn feed_forward(model: &mut Builder, x: Value) -> Result<Value> {
    let width = model.config.layers[model.layer()].feed_forward_width;
    model.cut("ffn_up", &[("ffn_gate", width), ("ffn_up", width)], Cut::Ranges)?;
    model.add_feed_forward(x, "ffn_norm")
}
