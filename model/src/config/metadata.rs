//! Hyperparameters as GGUF metadata: the reverse of [`Config::from_gguf`].

use super::{Config, Layer, LayerKind, RopeConfig, Scaling, rope::yarn_gain};
use crate::gguf::Field;

type Entries = Vec<(&'static str, Field)>;

/// Every size was read as 32 bits.
fn size(size: usize) -> Field {
    Field::from(size as u32)
}

fn float(number: f64) -> Field {
    Field::from(number as f32)
}

impl Config {
    /// The keys, without the architecture's name before them.
    pub fn metadata(&self) -> Entries {
        let mut entries = vec![
            ("block_count", size(self.layers.len())),
            ("context_length", size(self.trained_context)),
            ("embedding_length", size(self.width)),
            ("vocab_size", size(self.vocabulary_size)),
            ("feed_forward_length", self.sizes(|layer| layer.feed_forward_width)),
            ("attention.head_count", self.sizes(|layer| layer.heads)),
            ("attention.head_count_kv", self.sizes(|layer| layer.kv_heads)),
            ("attention.layer_norm_rms_epsilon", Field::from(self.norm_epsilon)),
        ];
        entries.extend(self.rope.metadata());
        entries.extend(self.score_scale.map(|scale| ("attention.scale", Field::from(scale))));
        entries.extend(self.sharpening.map(|by| ("attention.temperature_scale", Field::from(by.rate))));
        entries.extend(self.logit_cap.map(|cap| ("final_logit_softcapping", Field::from(cap))));
        if let Some(window) = self.window {
            let marks = self.marks(LayerKind::Sliding);
            entries.extend([("attention.sliding_window", size(window)), ("attention.sliding_window_pattern", marks)]);
        }
        if let Some(rope) = &self.window_rope {
            entries.extend([
                ("attention.key_length_swa", size(rope.head_dim)),
                ("attention.value_length_swa", size(rope.head_dim)),
                ("rope.dimension_count_swa", size(rope.rotated)),
                ("rope.freq_base_swa", float(rope.base)),
            ]);
        }
        if let Some(width) = self.layer_embedding_width {
            entries.push(("embedding_length_per_layer_input", size(width)));
            entries.push(("attention.shared_kv_layers", size(self.shared_layers)));
        }
        if let Some(experts) = self.experts {
            entries.extend([
                ("expert_count", size(experts.count)),
                ("expert_used_count", size(experts.chosen)),
                ("expert_feed_forward_length", size(experts.width)),
                ("expert_weights_norm", Field::from(experts.renormalize)),
            ]);
            entries.extend(experts.shared_width.map(|width| ("expert_shared_feed_forward_length", size(width))));
        }
        if let Some(net) = self.delta_net {
            // The pairs take turns among an image's three axes, which in text all have the same position.
            let pairs = self.rope.rotated as i32 / 2;
            entries.extend([
                ("rope.dimension_sections", Field::from(vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0])),
                ("attention.recurrent_layers", self.marks(LayerKind::DeltaNet)),
                ("ssm.conv_kernel", size(net.taps)),
                ("ssm.state_size", size(net.key_dim)),
                ("ssm.group_count", size(net.key_heads)),
                ("ssm.time_step_rank", size(net.value_heads)),
                ("ssm.inner_size", size(net.value_width())),
            ]);
            // Earlier versions of llama.cpp know only the period.
            let first_full = self.layers.iter().position(|layer| layer.kind == LayerKind::Full);
            entries.extend(first_full.map(|index| ("full_attention_interval", size(index + 1))));
        }
        entries
    }

    /// One number if the layers agree.
    fn sizes(&self, of: impl Fn(&Layer) -> usize) -> Field {
        match of(&self.layers[0]) {
            first if self.layers.iter().all(|layer| of(layer) == first) => size(first),
            _ => Field::from(self.layers.iter().map(|layer| of(layer) as i32).collect::<Vec<_>>()),
        }
    }

    fn marks(&self, kind: LayerKind) -> Field {
        Field::from(self.layers.iter().map(|layer| layer.kind == kind).collect::<Vec<_>>())
    }
}

impl RopeConfig {
    fn metadata(&self) -> Entries {
        let mut entries = vec![
            ("attention.key_length", size(self.head_dim)),
            ("attention.value_length", size(self.head_dim)),
            ("rope.dimension_count", size(self.rotated)),
            ("rope.freq_base", float(self.base)),
            ("rope.scaling.original_context_length", size(self.original_context)),
        ];
        let (kind, mut gain) = (|name: &str| ("rope.scaling.type", Field::from(name)), self.gain);
        match self.scaling {
            Scaling::None => (),
            Scaling::Long => entries.push(kind("longrope")),
            Scaling::Linear(factor) => entries.extend([kind("linear"), ("rope.scaling.factor", float(factor))]),
            Scaling::Yarn { factor, fast_turns, slow_turns, truncate } => {
                gain /= yarn_gain(factor, 1.0);
                entries.extend([
                    kind("yarn"),
                    ("rope.scaling.factor", float(factor)),
                    ("rope.scaling.yarn_beta_fast", float(fast_turns)),
                    ("rope.scaling.yarn_beta_slow", float(slow_turns)),
                    ("rope.scaling.yarn_truncate", Field::from(truncate)),
                ]);
            }
        }
        entries.extend((gain != 1.0).then(|| ("rope.scaling.attn_factor", float(gain))));
        entries
    }
}
