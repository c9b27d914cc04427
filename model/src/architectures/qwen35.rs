//! Qwen3.5, 3.6 and 3.8: gated delta nets, with gated attention in every fourth layer.

use castiron_graph::{Activation, DeltaNet, DeltaShape, HeadOrder, Norm, Value};
use serde_json::json;

use super::{Architecture, Builder, Catalog, ModelType, catalog::Cut, export::Reordering};
use crate::{
    Result,
    config::{Config, Keys, LayerKind, Mixture, layer_types},
    settings::Settings,
};

pub(super) const QWEN35: Architecture = Architecture {
    name: "qwen35",
    model_types: &[ModelType { name: "qwen3_5_text", defaults, amend: read_folder }],
    amend_gguf: read_gguf,
    partial_rope: true,
    names: &[
        ("post_attention_norm.*", "post_attention_layernorm.*"),
        ("attn_qkv.*", "linear_attn.in_proj_qkv.*"),
        ("attn_gate.*", "linear_attn.in_proj_z.*"),
        ("ssm_alpha.*", "linear_attn.in_proj_a.*"),
        ("ssm_beta.*", "linear_attn.in_proj_b.*"),
        ("ssm_conv1d.*", "linear_attn.conv1d.*"),
        ("ssm_a", "linear_attn.A_log"),
        ("ssm_dt.bias", "linear_attn.dt_bias"),
        ("ssm_norm.*", "linear_attn.norm.*"),
        ("ssm_out.*", "linear_attn.out_proj.*"),
        ("ffn_gate_shexp.*", "mlp.shared_expert.gate_proj.*"),
        ("ffn_up_shexp.*", "mlp.shared_expert.up_proj.*"),
        ("ffn_down_shexp.*", "mlp.shared_expert.down_proj.*"),
        ("ffn_gate_inp_shexp.*", "mlp.shared_expert_gate.*"),
    ],
    reconcile,
    gguf_order,
    build,
    ..Architecture::USUAL
};

pub(super) const QWEN35_MOE: Architecture = Architecture {
    name: "qwen35moe",
    model_types: &[ModelType { name: "qwen3_5_moe_text", defaults, amend: read_folder_with_experts }],
    ..QWEN35
};

const PERIOD: usize = 4;

fn defaults() -> serde_json::Value {
    json!({
        "vocab_size": 248_320, "head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    })
}

fn read_folder(model: &Settings, config: &mut Config) -> Result<()> {
    model.allow_only("attn_output_gate", &[true])?;
    model.allow_only("output_gate_type", &["silu", "swish"].map(String::from))?;
    config.delta_net = Some(DeltaShape {
        key_heads: model.size("linear_num_key_heads", None)?,
        value_heads: model.size("linear_num_value_heads", None)?,
        key_dim: model.size("linear_key_head_dim", None)?,
        value_dim: model.size("linear_value_head_dim", None)?,
        taps: model.size("linear_conv_kernel_dim", None)?,
        order: HeadOrder::Grouped,
    });
    config.alternate(LayerKind::DeltaNet, model.size("full_attention_interval", Some(PERIOD))?);
    layer_types(model, config, LayerKind::DeltaNet)
}

fn read_folder_with_experts(model: &Settings, config: &mut Config) -> Result<()> {
    config.experts = Some(Mixture {
        shared_width: Some(model.size("shared_expert_intermediate_size", None)?),
        ..Mixture::from_folder(model, "num_experts_per_tok", "moe_intermediate_size")?
    });
    read_folder(model, config)
}

fn read_gguf(keys: &Keys, config: &mut Config) -> Result<()> {
    let (net, period) = (keys.model.section("ssm")?, keys.model.size("full_attention_interval", Some(PERIOD))?);
    let value_heads = net.size("time_step_rank", None)?;
    config.delta_net = Some(DeltaShape {
        key_heads: net.size("group_count", None)?,
        value_heads,
        key_dim: net.size("state_size", None)?,
        value_dim: net.size("inner_size", None)? / value_heads,
        taps: net.size("conv_kernel", None)?,
        order: HeadOrder::Tiled,
    });
    keys.mark_layers(config, LayerKind::DeltaNet, "attention.recurrent_layers", period)
}

fn reconcile(catalog: &mut Catalog, _: &Config) -> Result<()> {
    catalog.change_values(|name| name.ends_with("norm.weight") && name != "ssm_norm.weight", |gain| 1.0 + gain)?;
    catalog.change_values(|name| name == "ssm_a", |logarithm| -logarithm.exp())?;
    catalog.change(
        |name| name == "ssm_conv1d.weight",
        |tensor| {
            let mut squeezed = tensor.clone();
            Ok((tensor.shape.get(1) == Some(&1)).then(|| squeezed.shape.remove(1)).map(|_| squeezed))
        },
    )
}

/// The value heads go from [`HeadOrder::Grouped`] to [`HeadOrder::Tiled`].
fn gguf_order(name: &str, config: &Config) -> Option<Reordering> {
    let net = config.delta_net?;
    let heads =
        (0..net.value_heads).map(|at| at % net.key_heads * (net.value_heads / net.key_heads) + at / net.key_heads);
    let values_after = |start: usize| {
        let values = heads.clone().flat_map(|head| head * net.value_dim..(head + 1) * net.value_dim);
        Reordering::Rows((0..start).chain(values.map(|row| start + row)).collect())
    };
    match name {
        "attn_qkv" | "ssm_conv1d" => Some(values_after(2 * net.key_width())),
        "attn_gate" => Some(values_after(0)),
        "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt" => Some(Reordering::Rows(heads.collect())),
        "ssm_out" => Some(Reordering::Columns(heads.collect())),
        _ => None,
    }
}

fn build(model: &mut Builder) -> Result<()> {
    let mix = |model: &mut Builder, x| match (model.kind(), model.config.delta_net) {
        (LayerKind::DeltaNet, Some(shape)) => delta_net(model, x, shape),
        _ => gated_attention(model, x),
    };
    let x = model.embed()?;
    let x = model.layers(x, mix, |model, x| model.add_feed_forward(x, "post_attention_norm"))?;
    model.logits(x)
}

fn gated_attention(model: &mut Builder, x: Value) -> Result<Value> {
    // Each head of queries is stored with its gate after it.
    let ((width, _), head_dim) = (model.head_widths(), model.attention_shape().head_dim);
    model.cut_heads(2 * width)?;
    model.cut("attn_q", &[("attn_q", width), ("attn_gate", width)], Cut::Alternating(head_dim))?;

    let normed = model.norm(x, "attn_norm")?;
    let (heads, gate) = (model.heads(normed)?, model.linear(normed, "attn_gate", width)?);
    let heads = model.norm_heads(heads)?;
    let attended = model.attend(heads, None)?;
    let gate = model.graph.activate(gate, Activation::Sigmoid)?;
    let gated = model.graph.mul(attended, gate)?;
    model.add_linear(x, gated, "attn_output")
}

fn delta_net(model: &mut Builder, x: Value, shape: DeltaShape) -> Result<Value> {
    let heads = shape.value_heads;
    let [mixed, gate, decay, strength] = [
        ("attn_qkv", shape.mixed_width()),
        ("attn_gate", shape.value_width()),
        ("ssm_alpha", heads),
        ("ssm_beta", heads),
    ];
    model.cut("attn_qkv_gate", &[mixed, gate], Cut::Ranges)?;
    model.cut("ssm_beta_alpha", &[strength, decay], Cut::Ranges)?;

    let normed = model.norm(x, "attn_norm")?;
    let [mixed, gate, decay, strength] =
        [mixed, gate, decay, strength].map(|(name, rows)| model.linear(normed, name, rows));
    let inputs = [mixed?, gate?, decay?, strength?];
    let net = DeltaNet {
        shape,
        convolution: model.vector("ssm_conv1d.weight", &[shape.mixed_width(), shape.taps])?,
        decay_rates: model.vector("ssm_a", &[heads])?,
        decay_biases: model.vector("ssm_dt.bias", &[heads])?,
        norm: Norm { gains: model.vector("ssm_norm.weight", &[shape.value_dim])?, epsilon: model.config.norm_epsilon },
    };
    let recalled = model.graph.delta_net(inputs, net)?;
    model.add_linear(x, recalled, "ssm_out")
}
