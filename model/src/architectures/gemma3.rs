//! Gemma 3: five sliding layers to each full one, with a norm on both sides of every block.

use castiron_graph::{Activation, Value};
use serde_json::json;

use super::{Architecture, Builder, ModelType};
use crate::{
    Result,
    config::{Config, Keys, LayerKind, RopeConfig, layer_types, nonzero},
    settings::Settings,
};

pub(super) const GEMMA3: Architecture = Architecture {
    name: "gemma3",
    model_types: &[ModelType { name: "gemma3_text", defaults, amend: read_folder }],
    amend_gguf: read_gguf,
    window_period: PERIOD,
    activation: Activation::GeluTanh,
    names: &[
        ("post_attention_norm.*", "post_attention_layernorm.*"),
        ("ffn_norm.*", "pre_feedforward_layernorm.*"),
        ("post_ffw_norm.*", "post_feedforward_layernorm.*"),
    ],
    reconcile: |catalog, _| catalog.change_values(|name| name.ends_with("norm.weight"), |gain| 1.0 + gain),
    build,
    ..Architecture::USUAL
};

pub(super) const PERIOD: usize = 6;
/// GGUF does not record that the 27B model scales its scores in a way of its own. Its depth tells it apart.
const LAYERS_OF_27B: usize = 62;

/// The multimodal models leave out every key that has its default.
fn defaults() -> serde_json::Value {
    json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
        "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096, "rope_theta": 1e6,
    })
}

fn read_folder(model: &Settings, config: &mut Config) -> Result<()> {
    // transformers reads this and does not apply it, so it is not known what a model that sets it means.
    model.forbid("attn_logit_softcapping")?;
    config.score_scale = Some(model.positive("query_pre_attn_scalar", None)?.sqrt().recip() as f32);
    config.alternate(LayerKind::Sliding, model.size("sliding_window_pattern", Some(PERIOD))?);
    read_layers(model, config, config.rope.head_dim)
}

/// What Gemma 3 and 4 share: the window, a RoPE for each kind of layer, and the cap on logits.
pub(super) fn read_layers(model: &Settings, config: &mut Config, full_head_dim: usize) -> Result<()> {
    let by_kind = model.section("rope_parameters")?;
    by_kind.forbid("rope_type")?;
    let (sliding, full) = (by_kind.section("sliding_attention")?, by_kind.section("full_attention")?);
    config.window_rope = Some(RopeConfig::from_folder(model, &sliding, config.rope.head_dim, "rope_local_base_freq")?);
    if model.has("rope_scaling") {
        // The older spelling, which is only of the full layers.
        config.rope.base = full.positive("rope_theta", Some(config.rope.base))?;
    } else {
        config.rope = RopeConfig::from_folder(model, &full, full_head_dim, "rope_theta")?;
    }
    config.window = nonzero::<u32>(model, "sliding_window")?.map(|window| window as usize);
    config.logit_cap = nonzero(model, "final_logit_softcapping")?;
    layer_types(model, config, LayerKind::Sliding)
}

fn read_gguf(keys: &Keys, config: &mut Config) -> Result<()> {
    if config.layers.len() == LAYERS_OF_27B {
        config.score_scale.get_or_insert(((config.width / config.layers[0].heads) as f32).sqrt().recip());
    }
    read_window_rope(&keys.model, config)
}

/// Sliding layers have no scaling.
pub(super) fn read_window_rope(model: &Settings, config: &mut Config) -> Result<()> {
    let head_dim = model.size("attention.key_length_swa", Some(config.rope.head_dim))?;
    let rotated = model.size("rope.dimension_count_swa", Some(head_dim))?;
    let base = model.positive("rope.freq_base_swa", Some(10_000.0))?;
    config.window_rope = Some(RopeConfig::plain(model, head_dim, rotated, base)?);
    Ok(())
}

fn build(model: &mut Builder) -> Result<()> {
    let x = model.embed()?;
    let x = scale_embedding(model, x)?;
    let x = model.layers(x, attention, feed_forward)?;
    model.logits(x)
}

pub(super) fn scale_embedding(model: &mut Builder, x: Value) -> Result<Value> {
    Ok(model.graph.scale(x, (model.config.width as f32).sqrt())?)
}

fn attention(model: &mut Builder, x: Value) -> Result<Value> {
    let normed = model.norm(x, "attn_norm")?;
    let heads = model.heads(normed)?;
    let heads = model.norm_heads(heads)?;
    let attended = model.attend(heads, None)?;
    model.add_normed_attention(x, attended)
}

fn feed_forward(model: &mut Builder, x: Value) -> Result<Value> {
    let update = model.feed_forward(x, "ffn_norm")?;
    model.add_norm(x, update, "post_ffw_norm")
}
