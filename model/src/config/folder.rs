//! Hyperparameters from `config.json`, with transformers' defaults.

use castiron_graph::{Activation, Gating};
use serde_json::{Map, Value};

use super::{Config, Layer, LayerKind, Mixture, RopeConfig, layer_count};
use crate::{
    Result,
    architectures::{Architecture, ModelType},
    settings::Settings,
};

/// Where a multimodal model keeps its language model's settings.
const TEXT: &str = "text_config";
const TIED: &str = "tie_word_embeddings";

/// The language model's settings, over the defaults of a JSON object. A null overrides any default but an object.
pub(crate) fn language_model(file: &Settings, defaults: Value) -> Result<Settings> {
    let mut fields = file.to_map();
    let own = if let Some(Value::Object(text)) = fields.get_mut(TEXT) { text } else { &mut fields };
    for (key, default) in defaults.as_object().into_iter().flatten() {
        if own.get(key).is_none_or(|value| value.is_null() && default.is_object()) {
            own.insert(key.clone(), default.clone());
        }
    }
    let settings = Settings::new(file.path(), fields);
    if file.has(TEXT) { settings.section(TEXT) } else { Ok(settings) }
}

/// transformers 4 calls them `rope_scaling`, and version 5 `rope_parameters`.
pub(crate) fn rope_settings(model: &Settings) -> Result<Settings> {
    let is_old = model.optional::<Map<String, Value>>("rope_scaling")?.is_some_and(|fields| !fields.is_empty());
    model.section(if is_old { "rope_scaling" } else { "rope_parameters" })
}

/// Applies the list `layer_types`, if there is one, in a family whose layers are full or of the `other` kind.
pub(crate) fn layer_types(model: &Settings, config: &mut Config, other: LayerKind) -> Result<()> {
    let key = "layer_types";
    let Some(kinds) = model.optional::<Vec<LayerKind>>(key)? else { return Ok(()) };
    if kinds.len() != config.layers.len() {
        return Err(model.invalid(key, format!("has {} entries for {} layers", kinds.len(), config.layers.len())));
    }
    if kinds.iter().any(|kind| ![LayerKind::Full, other].contains(kind)) {
        return Err(model.unsupported(key));
    }
    config.set_kinds(|index| kinds[index]);
    Ok(())
}

impl Config {
    /// Fails on any setting that would change the result and is not implemented.
    pub fn from_folder(file: &Settings, architecture: &Architecture, model_type: &ModelType) -> Result<Self> {
        let model = &language_model(file, (model_type.defaults)())?;
        reject_unimplemented(model, architecture)?;
        let (width, heads) = (model.size("hidden_size", None)?, model.size("num_attention_heads", None)?);
        let layer = Layer {
            kind: LayerKind::Full,
            heads,
            kv_heads: model.size("num_key_value_heads", Some(heads))?,
            feed_forward_width: model.size("intermediate_size", Some(0))?,
        };
        let head_dim = model.size("head_dim", Some(width / heads))?;
        let mut config = Self {
            layers: vec![layer; layer_count(model, "num_hidden_layers")?],
            width,
            vocabulary_size: model.size("vocab_size", None)?,
            trained_context: model.size("max_position_embeddings", None)?,
            norm_epsilon: model.positive("rms_norm_eps", Some(1e-6))? as f32,
            tied: file.optional(TIED)?.unwrap_or(file.has(TEXT)) || model.optional(TIED)?.unwrap_or(false),
            rope: RopeConfig::from_folder(model, &rope_settings(model)?, head_dim, "rope_theta")?,
            ..Self::default()
        };
        (model_type.amend)(model, &mut config)?;

        config.trained_context = config.trained_context.max(config.rope.stretched_context());
        if config.experts.is_none() && layer.feed_forward_width == 0 {
            return Err(model.missing("intermediate_size"));
        }
        if config.window.is_none() && config.layers.iter().any(|layer| layer.kind == LayerKind::Sliding) {
            return Err(model.missing("sliding_window"));
        }
        if config.window_rope.is_none() {
            rope_settings(model)?.forbid("full_attention")?;
        }
        if config.rope.rotated != config.rope.head_dim && !architecture.partial_rope {
            let key = "partial_rotary_factor";
            return Err(if model.has(key) { model.unsupported(key) } else { rope_settings(model)?.unsupported(key) });
        }
        config.check(file.path())
    }
}

impl Mixture {
    /// With SiLU, and weights that sum to one.
    pub fn from_folder(model: &Settings, chosen_key: &str, width_key: &str) -> Result<Self> {
        Ok(Self {
            count: model
                .size(if model.has("num_local_experts") { "num_local_experts" } else { "num_experts" }, None)?,
            chosen: model.size(chosen_key, None)?,
            width: model.size(width_key, None)?,
            shared_width: None,
            renormalize: true,
            gating: Gating::Plain(Activation::Silu),
        })
    }
}

fn reject_unimplemented(model: &Settings, architecture: &Architecture) -> Result<()> {
    match architecture.activation {
        Activation::GeluTanh => model.allow_only("hidden_activation", &[String::from("gelu_pytorch_tanh")])?,
        _ => model.allow_only("hidden_act", &["silu", "swish"].map(String::from))?,
    }
    if !architecture.per_layer_config {
        model.allow_only("per_layer_config", &[Map::new()])?;
    }
    model.allow_only("is_causal", &[true])?;
    // Images alone may be seen in both directions.
    model.allow_only("use_bidirectional_attention", &[Value::from(false), "vision".into()])
}
