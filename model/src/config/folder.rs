//! Hyperparameters from `config.json`, with transformers' defaults.

use super::{
    Config, RopeConfig,
    rope::{DEFAULT_BASE, Llama3Scaling},
};
use crate::{Result, settings::Settings};

pub(super) fn read(model: &Settings) -> Result<Config> {
    reject_unimplemented(model)?;
    let width = model.size("hidden_size", None)?;
    let heads = model.size("num_attention_heads", None)?;
    Ok(Config {
        layers: model.size("num_hidden_layers", None)?,
        width,
        feed_forward_width: model.size("intermediate_size", None)?,
        heads,
        kv_heads: model.size("num_key_value_heads", Some(heads))?,
        head_dim: model.size("head_dim", Some(width / heads))?,
        norm_epsilon: model.positive("rms_norm_eps", Some(1e-6))? as f32,
        rope: read_rope(model)?,
        trained_context: model.size("max_position_embeddings", Some(2048))?,
        vocabulary_size: model.size("vocab_size", None)?,
        tied: model.optional("tie_word_embeddings")?.unwrap_or(false),
    })
}

fn reject_unimplemented(model: &Settings) -> Result<()> {
    model.allow_only("hidden_act", &["silu", "swish"].map(String::from))?;
    model.allow_only("is_causal", &[true])?;
    model.allow_only("partial_rotary_factor", &[1.0])
}

/// transformers 4 writes `rope_theta` beside `rope_scaling`; version 5 writes it inside `rope_parameters`.
fn read_rope(model: &Settings) -> Result<RopeConfig> {
    let rope = model.section(if model.has("rope_scaling") { "rope_scaling" } else { "rope_parameters" })?;
    rope.allow_only("partial_rotary_factor", &[1.0])?;
    let base = rope.positive("rope_theta", Some(model.positive("rope_theta", Some(DEFAULT_BASE))?))?;
    let kind_key = if rope.has("rope_type") { "rope_type" } else { "type" };
    let scaling = match rope.optional::<String>(kind_key)?.as_deref() {
        None | Some("default") => None,
        Some("llama3") => Some(read_llama3_scaling(&rope)?),
        Some(_) => return Err(rope.unsupported(kind_key)),
    };
    Ok(RopeConfig { base, scaling })
}

fn read_llama3_scaling(rope: &Settings) -> Result<Llama3Scaling> {
    let scaling = Llama3Scaling {
        factor: rope.positive("factor", None)?,
        original_context: rope.positive("original_max_position_embeddings", None)?,
        low_turns: rope.positive("low_freq_factor", None)?,
        high_turns: rope.positive("high_freq_factor", None)?,
    };
    if scaling.high_turns < scaling.low_turns {
        return Err(rope.invalid("high_freq_factor", "is below low_freq_factor"));
    }
    Ok(scaling)
}
