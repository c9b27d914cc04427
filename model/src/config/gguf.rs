//! Hyperparameters from GGUF metadata, with llama.cpp's defaults.

use super::{Config, RopeConfig, rope::DEFAULT_BASE};
use crate::{
    Result,
    gguf::{Gguf, TOKENS},
    settings::Settings,
};

pub(super) fn read(file: &Gguf, architecture: &str) -> Result<Config> {
    file.metadata.forbid("prism.hadamard.version")?;
    let model = file.metadata.section(architecture)?;
    let width = model.size("embedding_length", None)?;
    let heads = model.size("attention.head_count", None)?;
    let config = Config {
        layers: model.size("block_count", None)?,
        width,
        feed_forward_width: model.size("feed_forward_length", None)?,
        heads,
        kv_heads: model.size("attention.head_count_kv", Some(heads))?,
        head_dim: model.size("attention.key_length", Some(width / heads))?,
        norm_epsilon: model.positive("attention.layer_norm_rms_epsilon", None)? as f32,
        // Llama 3's scaling comes as a tensor.
        rope: RopeConfig { base: model.positive("rope.freq_base", Some(DEFAULT_BASE))?, scaling: None },
        trained_context: model.size("context_length", None)?,
        vocabulary_size: model.size("vocab_size", file.array_length(TOKENS))?,
        tied: true,
    };
    reject_unimplemented(&model, &config)?;
    Ok(config)
}

fn reject_unimplemented(model: &Settings, config: &Config) -> Result<()> {
    model.allow_only("expert_count", &[0])?;
    model.allow_only("attention.causal", &[true])?;
    model.allow_only("attention.sliding_window", &[0, config.trained_context])?;
    model.allow_only("attention.value_length", &[config.head_dim])?;
    model.allow_only("rope.dimension_count", &[config.head_dim])?;
    model.allow_only("rope.scaling.type", &["none", "linear"].map(String::from))?;
    // Zero stands for no scaling.
    model.allow_only("rope.scaling.factor", &[0.0, 1.0])?;
    model.allow_only("rope.scale_linear", &[0.0, 1.0])?;
    model.allow_only("rope.scaling.attn_factor", &[1.0])
}
