//! Hyperparameters from GGUF metadata, with llama.cpp's defaults.

use std::num::NonZeroU32;

use castiron_graph::{Gating, Sharpening};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Config, Layer, LayerKind, Mixture, RopeConfig, layer_count, nonzero};
use crate::{
    Result,
    architectures::Architecture,
    gguf::{Gguf, TOKENS},
    settings::Settings,
};

/// The keys that start with an architecture's name.
pub(crate) struct Keys<'a> {
    pub model: Settings,
    file: &'a Gguf,
    architecture: &'a str,
    /// Drafting layers included.
    layers: usize,
}

impl Keys<'_> {
    /// Applies the array that marks the layers of this kind, or the period that stands for it.
    pub fn mark_layers(&self, config: &mut Config, kind: LayerKind, key: &str, period: usize) -> Result<()> {
        match self.array::<Value>(key)? {
            Some(marks) => {
                config
                    .set_kinds(|index| if marks[index] == false || marks[index] == 0 { LayerKind::Full } else { kind });
            }
            None => config.alternate(kind, self.model.size(key, Some(period))?),
        }
        Ok(())
    }

    /// An array with an element for each layer, or `None` if the key holds no array.
    fn array<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Vec<T>>> {
        let whole_key = format!("{}.{key}", self.architecture);
        match self.file.array_length(&whole_key) {
            None => Ok(None),
            Some(length) if length == self.layers => self.file.numbers(&whole_key).map(Some),
            Some(length) => Err(self.model.invalid(key, format!("has {length} entries for {} layers", self.layers))),
        }
    }

    /// A size for each layer, from an array or from one number.
    fn sizes(&self, key: &str, default: Option<usize>) -> Result<Vec<usize>> {
        match self.array::<NonZeroU32>(key)? {
            Some(sizes) => Ok(sizes.into_iter().map(|size| size.get() as usize).collect()),
            None => Ok(vec![self.model.size(key, default)?; self.layers]),
        }
    }

    /// A size that all layers must agree on.
    fn common_size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        let sizes = self.sizes(key, default)?;
        if sizes.iter().all(|&size| size == sizes[0]) {
            return Ok(sizes[0]);
        }
        Err(self.model.invalid(key, "differs among layers, which is not supported"))
    }

    fn read_layers(&self, has_experts: bool) -> Result<Vec<Layer>> {
        let heads = self.sizes("attention.head_count", None)?;
        let kv_heads = self.sizes("attention.head_count_kv", Some(heads[0]))?;
        let key = "feed_forward_length";
        let only_experts = has_experts && self.model.optional::<Value>(key)?.is_none_or(|width| width == 0);
        let widths = if only_experts { vec![0; self.layers] } else { self.sizes(key, None)? };
        let layer = |index: usize| Layer {
            kind: LayerKind::Full,
            heads: heads[index],
            kv_heads: kv_heads[index],
            feed_forward_width: widths[index],
        };
        Ok((0..self.layers).map(layer).collect())
    }

    fn read_experts(&self, count: usize, usual_width: usize, gating: Gating) -> Result<Mixture> {
        Ok(Mixture {
            count,
            chosen: self.common_size("expert_used_count", None)?,
            width: self.common_size("expert_feed_forward_length", Some(usual_width))?,
            shared_width: self.count("expert_shared_feed_forward_length")?,
            renormalize: self.model.optional("expert_weights_norm")?.unwrap_or(true),
            gating,
        })
    }

    /// A size that both absence and zero turn off.
    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        Ok(nonzero::<u32>(&self.model, key)?.map(|count| count as usize))
    }
}

impl Config {
    /// Fails on any setting that would change the result and is not implemented.
    pub fn from_gguf(file: &Gguf, architecture: &Architecture) -> Result<Self> {
        file.metadata.forbid("prism.hadamard.version")?;
        let model = file.metadata.section(architecture.name)?;
        let keys = Keys { layers: layer_count(&model, "block_count")?, model, file, architecture: architecture.name };
        let (model, experts) = (&keys.model, keys.count("expert_count")?);

        let mut layers = keys.read_layers(experts.is_some())?;
        let draft_layers = keys.count("nextn_predict_layers")?.unwrap_or(0);
        if draft_layers >= layers.len() {
            return Err(model.invalid("nextn_predict_layers", "leaves no layers but those that draft"));
        }
        layers.truncate(layers.len() - draft_layers);
        let (width, context) = (model.size("embedding_length", None)?, model.size("context_length", None)?);
        let head_dim = model.size("attention.key_length", Some(width / layers[0].heads))?;
        let rope = RopeConfig::from_gguf(&model.section("rope")?, head_dim, context)?;
        let (expert_width, gating) = (layers[0].feed_forward_width, Gating::Plain(architecture.activation));
        let mut config = Self {
            layers,
            draft_layers,
            width,
            vocabulary_size: model.size("vocab_size", file.array_length(TOKENS))?,
            trained_context: context.max(rope.stretched_context()),
            norm_epsilon: model.positive("attention.layer_norm_rms_epsilon", None)? as f32,
            tied: true,
            window: keys.count("attention.sliding_window")?,
            score_scale: nonzero(model, "attention.scale")?,
            sharpening: nonzero(model, "attention.temperature_scale")?
                .map(|rate| Sharpening { rate, period: rope.original_context }),
            logit_cap: nonzero(model, "final_logit_softcapping")?,
            experts: experts.map(|count| keys.read_experts(count, expert_width, gating)).transpose()?,
            rope,
            ..Self::default()
        };
        if config.window.is_some() {
            let key = "attention.sliding_window_pattern";
            keys.mark_layers(&mut config, LayerKind::Sliding, key, architecture.window_period)?;
        }
        (architecture.amend_gguf)(&keys, &mut config)?;
        reject_unimplemented(model, &config, architecture)?;
        config.check(model.path())
    }
}

fn reject_unimplemented(model: &Settings, config: &Config, architecture: &Architecture) -> Result<()> {
    let (rope, window_rope) = (&config.rope, config.rope_of(LayerKind::Sliding));
    model.allow_only("attention.causal", &[true])?;
    model.allow_only("attention.value_length", &[rope.head_dim])?;
    model.allow_only("attention.value_length_swa", &[window_rope.head_dim])?;
    model.allow_only("attention.shared_kv_layers", &[config.shared_layers])?;
    model.allow_only("rope.freq_base_swa", &[window_rope.base])?;
    if !architecture.partial_rope {
        model.allow_only("rope.dimension_count", &[rope.head_dim])?;
    }
    for key in ["pooling_type", "attn_logit_softcapping", "attention.max_alibi_bias", "attention.clamp_kqv"] {
        model.allow_only(key, &[0.0])?;
    }
    // Zero stands for the usual value, which is one. For the gating function, that is softmax.
    let factors = ["expert_weights_scale", "logit_scale", "residual_scale", "embedding_scale"];
    let mut keys = factors.into_iter().chain(["expert_gating_func", "expert_group_count"]);
    keys.try_for_each(|key| model.allow_only(key, &[0.0, 1.0]))
}
