//! A model's hyperparameters, in one form for both formats.
//!
//! What all families share is read here. Each family then amends that with what is its own.

mod folder;
mod gguf;
mod metadata;
mod rope;

use std::path::Path;

use castiron_graph::{Attention, DeltaShape, Gating, Sharpening};
pub(crate) use folder::{language_model, layer_types, rope_settings};
pub(crate) use gguf::Keys;
pub(crate) use rope::{RopeConfig, Scaling};

use crate::{Error, Result, settings::Settings};

// Far above any real model's, so that a damaged file cannot ask for vast tables.
const MAX_LAYERS: usize = 1024;
const MAX_EXPERTS: usize = 1 << 14;
const MAX_HEAD_DIM: usize = 4096;
const MAX_DELTA_SIZE: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Config {
    pub layers: Vec<Layer>,
    /// The layers after those, which draft further tokens and are left out.
    pub draft_layers: usize,
    /// The width of the residual stream.
    pub width: usize,
    pub vocabulary_size: usize,
    pub trained_context: usize,
    pub norm_epsilon: f32,
    /// Whether the embedding serves as the output head when the model stores none.
    pub tied: bool,
    pub rope: RopeConfig,
    /// What replaces `rope` in sliding layers.
    pub window_rope: Option<RopeConfig>,
    /// The positions that a sliding layer sees.
    pub window: Option<usize>,
    /// What replaces the usual factor on attention scores.
    pub score_scale: Option<f32>,
    pub sharpening: Option<Sharpening>,
    pub logit_cap: Option<f32>,
    pub experts: Option<Mixture>,
    pub delta_net: Option<DeltaShape>,
    /// How many of the last layers read the cache of an earlier one.
    pub shared_layers: usize,
    /// Whether keys serve as values in a full layer that stores no matrix for them.
    pub keys_are_values: bool,
    /// The width of each layer's own token embedding, in a family that may have them.
    pub layer_embedding_width: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Layer {
    pub kind: LayerKind,
    pub heads: usize,
    pub kv_heads: usize,
    /// Zero in a layer that has only experts.
    pub feed_forward_width: usize,
}

/// How a layer sees earlier positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
pub(crate) enum LayerKind {
    #[serde(rename = "full_attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
    #[serde(rename = "linear_attention")]
    DeltaNet,
}

/// The experts of each layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mixture {
    pub count: usize,
    pub chosen: usize,
    pub width: usize,
    /// The width of the expert that every row uses.
    pub shared_width: Option<usize>,
    pub renormalize: bool,
    pub gating: Gating,
}

impl Config {
    pub fn rope_of(&self, kind: LayerKind) -> &RopeConfig {
        self.window_rope.as_ref().filter(|_| kind == LayerKind::Sliding).unwrap_or(&self.rope)
    }

    pub fn attention(&self, layer: usize) -> Attention {
        let Layer { kind, heads, kv_heads, .. } = self.layers[layer];
        let usual = Attention::new(heads, kv_heads, self.rope_of(kind).head_dim);
        Attention {
            scale: self.score_scale.unwrap_or(usual.scale),
            sharpening: self.sharpening,
            // Some models name a window that holds their whole context, to say that they have none.
            window: self.window.filter(|&window| kind == LayerKind::Sliding && window < self.trained_context),
            ..usual
        }
    }

    /// Gives each layer the kind for its index.
    pub fn set_kinds(&mut self, kind: impl Fn(usize) -> LayerKind) {
        self.layers.iter_mut().enumerate().for_each(|(index, layer)| layer.kind = kind(index));
    }

    /// Makes the last layer of each period full, and the others of this kind.
    pub fn alternate(&mut self, kind: LayerKind, period: usize) {
        self.set_kinds(|index| if (index + 1).is_multiple_of(period) { LayerKind::Full } else { kind });
    }

    fn check(self, path: &Path) -> Result<Self> {
        if let Some(layer) = self.layers.iter().find(|layer| !layer.heads.is_multiple_of(layer.kv_heads)) {
            return Err(Error::malformed(
                path,
                format!("{} heads cannot share {} key heads", layer.heads, layer.kv_heads),
            ));
        }
        if self.shared_layers >= self.layers.len() {
            return Err(Error::malformed(
                path,
                format!("{} layers share caches, and none has one", self.shared_layers),
            ));
        }
        if let Some(net @ DeltaShape { key_heads, value_heads, key_dim, value_dim, .. }) = self.delta_net
            && [key_heads, value_heads, key_dim, value_dim].iter().any(|size| !(1..=MAX_DELTA_SIZE).contains(size))
        {
            return Err(Error::unsupported(path, format!("a delta net of {net:?}")));
        }
        match self.experts {
            Some(Mixture { count, .. }) if count > MAX_EXPERTS => {
                Err(Error::unsupported(path, format!("a mixture of {count} experts")))
            }
            _ => Ok(self),
        }
    }
}

fn layer_count(model: &Settings, key: &str) -> Result<usize> {
    Some(model.size(key, None)?).filter(|&count| count <= MAX_LAYERS).ok_or_else(|| model.unsupported(key))
}

/// A number that both absence and zero turn off.
pub(crate) fn nonzero<T>(model: &Settings, key: &str) -> Result<Option<T>>
where
    T: serde::de::DeserializeOwned + Default + PartialEq,
{
    Ok(model.optional(key)?.filter(|value| *value != T::default()))
}
