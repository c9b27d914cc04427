//! Gemma 4: Gemma 3's layers, with wider heads in the full ones and a norm on values.
//!
//! 26B-A4B has experts beside each feed-forward network. E2B and E4B give each layer a token embedding of its own, and
//! their last layers read the caches of earlier ones.

use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroU32,
};

use castiron_graph::{Activation, Experts, Gating, Value};
use serde::Deserialize;
use serde_json::json;

use super::{Architecture, Builder, ModelType, blocks::Heads, gemma3};
use crate::{
    Result,
    config::{Config, Keys, LayerKind, Mixture},
    settings::Settings,
};

pub(super) const GEMMA4: Architecture = Architecture {
    name: "gemma4",
    model_types: &[
        ModelType { name: "gemma4_text", defaults: || defaults(131_072, 512, 256), amend: read_folder },
        ModelType { name: "gemma4_unified_text", defaults: || defaults(262_144, 1024, 0), amend: read_folder },
    ],
    amend_gguf: read_gguf,
    window_period: gemma3::PERIOD,
    activation: Activation::GeluTanh,
    per_layer_config: true,
    names: &[
        ("post_attention_norm.*", "post_attention_layernorm.*"),
        ("ffn_norm.*", "pre_feedforward_layernorm.*"),
        ("post_ffw_norm.*", "post_feedforward_layernorm.*"),
        ("layer_output_scale.weight", "layer_scalar"),
        ("post_ffw_norm_1.*", "post_feedforward_layernorm_1.*"),
        ("pre_ffw_norm_2.*", "pre_feedforward_layernorm_2.*"),
        ("post_ffw_norm_2.*", "post_feedforward_layernorm_2.*"),
        ("ffn_gate_inp.scale", "router.scale"),
        ("ffn_gate_inp.*", "router.proj.*"),
        ("ffn_down_exps.scale", "router.per_expert_scale"),
        ("ffn_gate_up_exps.weight", "experts.gate_up_proj"),
        ("ffn_gate_up_exps.*", "experts.gate_up_proj.*"),
        ("ffn_down_exps.weight", "experts.down_proj"),
        ("ffn_down_exps.*", "experts.down_proj.*"),
        ("ffn_gate_exps.*", "experts.#.gate_proj.*"),
        ("ffn_up_exps.*", "experts.#.up_proj.*"),
        ("ffn_down_exps.*", "experts.#.down_proj.*"),
        ("ffn_gate_exps.*", "moe.experts.#.gate_proj.*"),
        ("ffn_up_exps.*", "moe.experts.#.up_proj.*"),
        ("ffn_down_exps.*", "moe.experts.#.down_proj.*"),
        ("per_layer_token_embd.*", "embed_tokens_per_layer.*"),
        ("per_layer_model_proj.*", "per_layer_model_projection.*"),
        ("per_layer_proj_norm.*", "per_layer_projection_norm.*"),
        ("inp_gate.*", "per_layer_input_gate.*"),
        ("proj.*", "per_layer_projection.*"),
        ("post_norm.*", "post_per_layer_input_norm.*"),
    ],
    build,
    ..Architecture::USUAL
};

fn defaults(context: usize, window: usize, layer_embedding_width: usize) -> serde_json::Value {
    json!({
        "vocab_size": 262_144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "global_head_dim": 512, "max_position_embeddings": context, "tie_word_embeddings": true,
        "sliding_window": window, "hidden_size_per_layer_input": layer_embedding_width,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    })
}

fn read_folder(model: &Settings, config: &mut Config) -> Result<()> {
    let is_on = |key| model.optional(key).map(|flag| flag == Some(true));
    let count = |key| model.optional::<u32>(key).map(|count| count.unwrap_or(0) as usize);
    model.forbid("rope_scaling")?;
    config.score_scale = Some(1.0);
    config.keys_are_values = is_on("attention_k_eq_v")?;
    config.shared_layers = count("num_kv_shared_layers")?;
    config.layer_embedding_width = Some(count("hidden_size_per_layer_input")?);
    if config.layer_embedding_width != Some(0) {
        model.allow_only("vocab_size_per_layer_input", &[config.vocabulary_size])?;
    }
    if is_on("enable_moe_block")? {
        let width =
            if model.has("moe_intermediate_size") { "moe_intermediate_size" } else { "expert_intermediate_size" };
        let gating = Gating::Plain(Activation::GeluTanh);
        config.experts = Some(Mixture { gating, ..Mixture::from_folder(model, "top_k_experts", width)? });
    }
    if is_on("use_double_wide_mlp")? {
        config.layers.iter_mut().rev().take(config.shared_layers).for_each(|layer| layer.feed_forward_width *= 2);
    }
    read_heads(model, config)
}

/// The heads of the full layers.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct FullHeads {
    head_dim: Option<NonZeroU32>,
    num_key_value_heads: Option<NonZeroU32>,
}

/// The published models give the full layers' heads once. Later versions of transformers list them for each layer.
fn read_heads(model: &Settings, config: &mut Config) -> Result<()> {
    let listed: Option<BTreeMap<String, FullHeads>> = model.optional("per_layer_config")?;
    let full = match &listed {
        Some(listed) => listed.values().next().copied().unwrap_or_default(),
        None => FullHeads {
            head_dim: model.optional("global_head_dim")?,
            num_key_value_heads: model.optional("num_global_key_value_heads")?.filter(|_| config.keys_are_values),
        },
    };
    config.alternate(LayerKind::Sliding, gemma3::PERIOD);
    gemma3::read_layers(model, config, full.head_dim.map_or(config.rope.head_dim, |size| size.get() as usize))?;

    let last = config.layers.len() - 1;
    config.layers[last].kind = LayerKind::Full;
    let mut expected = BTreeMap::new();
    for (index, layer) in config.layers.iter_mut().enumerate().filter(|(_, layer)| layer.kind == LayerKind::Full) {
        layer.kv_heads = full.num_key_value_heads.map_or(layer.kv_heads, |heads| heads.get() as usize);
        expected.insert(Some(index), full);
    }
    let listed: BTreeMap<_, _> = listed.into_iter().flatten().map(|(key, heads)| (key.parse().ok(), heads)).collect();
    if listed.is_empty() || listed == expected { Ok(()) } else { Err(model.unsupported("per_layer_config")) }
}

fn read_gguf(keys: &Keys, config: &mut Config) -> Result<()> {
    config.score_scale = Some(1.0);
    config.keys_are_values = true;
    config.shared_layers = keys.count("attention.shared_kv_layers")?.unwrap_or(0);
    config.layer_embedding_width = Some(keys.count("embedding_length_per_layer_input")?.unwrap_or(0));
    gemma3::read_window_rope(&keys.model, config)
}

fn build(model: &mut Builder) -> Result<()> {
    let embedded = model.embed()?;
    let width = model.config.layer_embedding_width.filter(|&width| width > 0);
    let inputs = width.map(|width| layer_inputs(model, embedded, width)).transpose()?;
    let x = gemma3::scale_embedding(model, embedded)?;
    let mut caches = HashMap::new();
    let x = model.layers(x, |model, x| attention(model, x, &mut caches), |model, x| feed_forward(model, x, inputs))?;
    model.logits(x)
}

/// Every layer's own input, side by side: the sum of an embedding and a projection of the main one, over the root of 2.
fn layer_inputs(model: &mut Builder, embedded: Value, width: usize) -> Result<Value> {
    let (total, share) = (width * model.config.layers.len(), std::f32::consts::FRAC_1_SQRT_2);
    // The factor on the projection undoes the one that the embedding has yet to get.
    let projected = model.linear(embedded, "per_layer_model_proj", total)?;
    let gains = model.vector("per_layer_proj_norm.weight", &[width])?.iter().map(|gain| gain * share).collect();
    let projected = model.graph.rms_norm(projected, gains, model.config.norm_epsilon)?;
    let table = model.table("per_layer_token_embd", "per_layer_token_embd", [model.config.vocabulary_size, total])?;
    let scale = table.scale() * (width as f32).sqrt() * share;
    let own = model.graph.embed(&table.scaled(scale).into())?;
    Ok(model.graph.add(projected, own)?)
}

/// `caches` has the latest attention of each kind that has a cache of its own.
fn attention(model: &mut Builder, x: Value, caches: &mut HashMap<LayerKind, Value>) -> Result<Value> {
    let (config, layer, kind) = (model.config, model.layer(), model.kind());
    let ((query_width, key_width), head_dim) = (model.head_widths(), model.attention_shape().head_dim);
    model.cut_heads(query_width)?;
    let normed = model.norm(x, "attn_norm")?;
    let query = model.linear(normed, "attn_q", query_width)?;
    let attended = if layer + config.shared_layers < config.layers.len() {
        let key = model.linear(normed, "attn_k", key_width)?;
        let from_keys = config.keys_are_values && kind == LayerKind::Full && !model.has("attn_v");
        let value = if from_keys { key } else { model.linear(normed, "attn_v", key_width)? };
        let value = model.graph.rms_norm(value, vec![1.0; head_dim].into(), config.norm_epsilon)?;
        let heads = model.norm_heads(Heads { query, key, value })?;
        let attended = model.attend(heads, None)?;
        caches.insert(kind, attended);
        attended
    } else {
        ["attn_k", "attn_v", "attn_k_norm"].into_iter().for_each(|unused| model.discard(unused));
        let source =
            caches.get(&kind).ok_or_else(|| model.malformed(format!("layer {layer} has no cache to share")))?;
        let query = model.norm_runs(query, "attn_q_norm", head_dim)?;
        let query = model.rotate(query)?;
        model.graph.shared_attention(query, *source)?
    };
    model.add_normed_attention(x, attended)
}

fn feed_forward(model: &mut Builder, x: Value, inputs: Option<Value>) -> Result<Value> {
    let mut update = model.feed_forward(x, "ffn_norm")?;
    if let Some(mixture) = model.config.experts {
        let dense = model.norm(update, "post_ffw_norm_1")?;
        let sparse = experts(model, x, mixture)?;
        update = model.add_norm(dense, sparse, "post_ffw_norm_2")?;
    }
    let mut x = model.add_norm(x, update, "post_ffw_norm")?;
    if let Some(inputs) = inputs {
        x = add_layer_input(model, x, inputs)?;
    }
    match model.optional_vector("layer_output_scale.weight", 1)? {
        Some(scale) if scale[0] != 1.0 => Ok(model.graph.scale(x, scale[0])?),
        _ => Ok(x),
    }
}

fn experts(model: &mut Builder, x: Value, mixture: Mixture) -> Result<Value> {
    let width = model.config.width;
    let gains = model.vector("ffn_gate_inp.scale", &[width])?.iter().map(|gain| gain / (width as f32).sqrt()).collect();
    let scales = model.optional_vectors("ffn_down_exps.scale", mixture.count, 1)?;
    let mut experts = Experts { residual: false, ..model.experts(mixture, "pre_ffw_norm_2")? };
    experts.router.gains = Some(gains);
    experts.router.scales = scales.map(|scales| scales.concat().into());
    Ok(model.graph.experts(x, experts)?)
}

fn add_layer_input(model: &mut Builder, x: Value, inputs: Value) -> Result<Value> {
    let width = model.graph.node(inputs).width / model.config.layers.len();
    let first = model.layer() * width;
    let input = model.graph.columns(inputs, (first..first + width).map(|column| column as u32).collect())?;
    let input = model.narrow_if_last(input)?;
    let gate = model.linear(x, "inp_gate", width)?;
    let gate = model.graph.activate(gate, Activation::GeluTanh)?;
    let hidden = model.graph.mul(gate, input)?;
    let update = model.linear(hidden, "proj", model.config.width)?;
    model.add_norm(x, update, "post_norm")
}
