//! Llama 1 to 3, and the models that share its layers, such as SmolLM2 and TinyLlama.

use castiron_graph::{Pairing, Value};
use serde_json::json;

use super::{Architecture, Builder, ModelType, export::Reordering, mistral};
use crate::{Result, config::Config};

pub(super) const LLAMA: Architecture = Architecture {
    name: "llama",
    model_types: &[
        ModelType { name: "llama", defaults: || json!({"max_position_embeddings": 2048}), amend: |_, _| Ok(()) },
        mistral::MISTRAL,
        mistral::MINISTRAL,
        mistral::MIXTRAL,
    ],
    names: mistral::MIXTRAL_NAMES,
    gguf_order,
    gguf_pairing: Pairing::Adjacent,
    ..Architecture::USUAL
};

/// The two elements of each pair of a head become neighbours.
fn gguf_order(name: &str, config: &Config) -> Option<Reordering> {
    let pairs = config.rope.head_dim / 2;
    let order = || (0..pairs).flat_map(|pair| [pair, pair + pairs]).collect();
    matches!(name, "attn_q" | "attn_k").then(|| Reordering::Rows(order()))
}

pub(super) fn build(model: &mut Builder) -> Result<()> {
    let x = model.embed()?;
    let x = model.layers(x, attention, |model, x| model.add_feed_forward(x, "ffn_norm"))?;
    model.logits(x)
}

pub(super) fn attention(model: &mut Builder, x: Value) -> Result<Value> {
    let normed = model.norm(x, "attn_norm")?;
    let heads = model.heads(normed)?;
    let attended = model.attend(heads, None)?;
    model.add_linear(x, attended, "attn_output")
}
