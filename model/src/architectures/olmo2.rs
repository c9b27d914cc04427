//! OLMo 2: Llama's blocks with their norms after them, and a norm over all queries and over all keys.

use castiron_graph::Value;
use serde_json::json;

use super::{Architecture, Builder, ModelType, blocks::Heads};
use crate::Result;

pub(super) const OLMO2: Architecture = Architecture {
    name: "olmo2",
    model_types: &[ModelType {
        name: "olmo2",
        defaults: || json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}),
        amend: |_, _| Ok(()),
    }],
    // OLMo 3 has the same name in GGUF, and sliding layers with a RoPE of their own.
    amend_gguf: |keys, _| keys.model.forbid("attention.sliding_window"),
    names: &[
        ("post_attention_norm.*", "post_attention_layernorm.*"),
        ("post_ffw_norm.*", "post_feedforward_layernorm.*"),
    ],
    build,
    ..Architecture::USUAL
};

fn build(model: &mut Builder) -> Result<()> {
    let x = model.embed()?;
    let x = model.layers(x, attention, feed_forward)?;
    model.logits(x)
}

fn attention(model: &mut Builder, x: Value) -> Result<Value> {
    let Heads { query, key, value } = model.heads(x)?;
    let heads = Heads { query: model.norm(query, "attn_q_norm")?, key: model.norm(key, "attn_k_norm")?, value };
    let attended = model.attend(heads, None)?;
    model.add_normed_attention(x, attended)
}

fn feed_forward(model: &mut Builder, x: Value) -> Result<Value> {
    let update = model.gated(x)?;
    model.add_norm(x, update, "post_ffw_norm")
}
