//! The frequencies of rotary position embedding, and their scalings in either format.

use std::{f64::consts::TAU, sync::Arc};

use castiron_graph::{LongRope, Pairing, Rope};

use super::{MAX_HEAD_DIM, nonzero};
use crate::{Error, Result, settings::Settings};

/// The base that both formats assume when a model names none.
const DEFAULT_BASE: f64 = 10_000.0;
/// The divisor with which GGUF files stop a pair.
const STILL: f64 = 1e30;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RopeConfig {
    pub head_dim: usize,
    /// The elements at the start of a head that turn.
    pub rotated: usize,
    pub base: f64,
    pub scaling: Scaling,
    /// What slows each pair further. Llama 3's scaling, LongRoPE and the proportional kind all come to this.
    pub divisors: Option<Vec<f64>>,
    /// What replaces the divisors beyond the original context.
    pub long_divisors: Option<Vec<f64>>,
    /// The length that the model was first trained at.
    pub original_context: usize,
    pub gain: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Scaling {
    #[default]
    None,
    /// LongRoPE, which is all in the divisors and the gain.
    Long,
    /// Slows every pair by this factor.
    Linear(f64),
    /// Slows the pairs that made at most `slow_turns` in the original context by the whole factor, and those that made
    /// at least `fast_turns` not at all. `truncate` widens the ramp between them to whole pairs.
    Yarn { factor: f64, fast_turns: f64, slow_turns: f64, truncate: bool },
}

/// YaRN's gain for a context that is stretched by `factor`.
pub(super) fn yarn_gain(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

impl RopeConfig {
    pub fn rope(&self, pairing: Pairing) -> Rope {
        let long = |divisors| LongRope { after: self.original_context, frequencies: self.frequencies(Some(divisors)) };
        Rope {
            long: self.long_divisors.as_deref().map(long),
            gain: self.gain as f32,
            ..Rope::new(self.head_dim, self.frequencies(self.divisors.as_deref()), pairing)
        }
    }

    /// The context that the scaling was made for. Users who turn YaRN on seldom raise the model's own figure.
    pub(super) fn stretched_context(&self) -> usize {
        match self.scaling {
            Scaling::Yarn { factor, .. } => (factor * self.original_context as f64).min(u32::MAX.into()) as usize,
            _ => 0,
        }
    }

    fn frequencies(&self, divisors: Option<&[f64]>) -> Arc<[f64]> {
        let divisor = |pair| divisors.map_or(1.0, |divisors| divisors[pair]);
        (0..self.rotated / 2).map(|pair| self.unscaled(pair) * self.slowing(pair) / divisor(pair)).collect()
    }

    fn unscaled(&self, pair: usize) -> f64 {
        self.base.powf(-2.0 * pair as f64 / self.rotated as f64)
    }

    fn slowing(&self, pair: usize) -> f64 {
        match self.scaling {
            Scaling::None | Scaling::Long => 1.0,
            Scaling::Linear(factor) => factor.recip(),
            Scaling::Yarn { factor, fast_turns, slow_turns, truncate } => {
                let rotated = self.rotated as f64;
                let pair_with =
                    |turns: f64| rotated / 2.0 * (self.original_context as f64 / turns / TAU).log(self.base);
                let (first, last) = (pair_with(fast_turns), pair_with(slow_turns));
                let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(rotated - 1.0));
                let slowed = ((pair as f64 - first) / if first == last { 1e-3 } else { last - first }).clamp(0.0, 1.0);
                1.0 - slowed + slowed / factor
            }
        }
    }

    /// With no scaling. `settings` is for errors.
    pub fn plain(settings: &Settings, head_dim: usize, rotated: usize, base: f64) -> Result<Self> {
        if !(2..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(2) {
            return Err(Error::unsupported(settings.path(), format!("a head size of {head_dim}")));
        }
        if !(2..=head_dim).contains(&rotated) || !rotated.is_multiple_of(2) {
            return Err(Error::unsupported(settings.path(), format!("RoPE on {rotated} of a head's {head_dim}")));
        }
        Ok(Self { head_dim, rotated, base, gain: 1.0, ..Self::default() })
    }

    /// From `config.json`. transformers 4 wrote some keys in `model`, beside `rope`; version 5 writes them within.
    pub fn from_folder(model: &Settings, rope: &Settings, head_dim: usize, base_key: &str) -> Result<Self> {
        let kind_key = if rope.has("rope_type") { "rope_type" } else { "type" };
        let kind = rope.optional::<String>(kind_key)?.unwrap_or("default".into());
        let base = rope.positive("rope_theta", Some(model.positive(base_key, Some(DEFAULT_BASE))?))?;
        let share = "partial_rotary_factor";
        let share = (head_dim as f64 * rope.positive(share, Some(model.positive(share, Some(1.0))?))?) as usize;
        let mut this = Self::plain(model, head_dim, if kind == "proportional" { head_dim } else { share }, base)?;

        let (context, original) = (model.size("max_position_embeddings", None)?, "original_max_position_embeddings");
        this.original_context = model.size(original, Some(rope.size(original, Some(context))?))?;
        let factor = || rope.positive("factor", Some(context as f64 / this.original_context as f64));
        match kind.as_str() {
            "default" => Ok(this),
            "linear" => Ok(Self { scaling: Scaling::Linear(rope.positive("factor", None)?), ..this }),
            "llama3" => Ok(Self { divisors: Some(this.llama3_divisors(rope)?), ..this }),
            "proportional" => {
                let factor = rope.positive("factor", Some(1.0))?;
                let divisors = (0..head_dim / 2).map(|pair| if pair < share / 2 { factor } else { STILL });
                Ok(Self { divisors: Some(divisors.collect()), ..this })
            }
            // The first Phi-3 models gave LongRoPE the other two names.
            "longrope" | "su" | "yarn" if kind != "yarn" || rope.has("long_factor") => {
                let usual_gain = (1.0 + factor()?.max(1.0).log(this.original_context.max(2) as f64)).sqrt();
                Ok(Self {
                    scaling: Scaling::Long,
                    divisors: Some(this.listed_divisors(rope, "short_factor")?),
                    long_divisors: Some(this.listed_divisors(rope, "long_factor")?),
                    gain: rope.positive("attention_factor", Some(usual_gain))?,
                    ..this
                })
            }
            "yarn" => {
                let factor = factor()?;
                let usual_gain = match (nonzero(rope, "mscale")?, nonzero(rope, "mscale_all_dim")?) {
                    (Some(above), Some(below)) => yarn_gain(factor, above) / yarn_gain(factor, below),
                    _ => yarn_gain(factor, 1.0),
                };
                let gain = rope.positive("attention_factor", Some(usual_gain))?;
                Ok(Self { scaling: Scaling::yarn(rope, "", factor)?, gain, ..this })
            }
            _ => Err(rope.unsupported(kind_key)),
        }
    }

    /// From the keys under `ARCHITECTURE.rope`. The divisors are tensors, which the caller adds.
    pub(super) fn from_gguf(rope: &Settings, head_dim: usize, context: usize) -> Result<Self> {
        let (rotated, scaling) = (rope.size("dimension_count", Some(head_dim))?, rope.section("scaling")?);
        let mut this = Self::plain(rope, head_dim, rotated, rope.positive("freq_base", Some(DEFAULT_BASE))?)?;
        this.original_context = nonzero::<u32>(&scaling, "original_context_length")?.map_or(context, |n| n as usize);
        this.gain = scaling.positive("attn_factor", Some(1.0))?;
        scaling.allow_only("alpha", &[0.0])?;
        let factor = match (nonzero::<f64>(&scaling, "factor")?, nonzero::<f64>(rope, "scale_linear")?) {
            (Some(_), _) => scaling.positive("factor", None)?,
            (None, Some(_)) => rope.positive("scale_linear", None)?,
            (None, None) => 1.0,
        };
        match scaling.optional::<String>("type")?.as_deref() {
            None | Some("linear") if factor != 1.0 => this.scaling = Scaling::Linear(factor),
            None | Some("linear" | "none") => (),
            Some("longrope") => this.scaling = Scaling::Long,
            Some("yarn") => {
                scaling.allow_only("yarn_ext_factor", &[-1.0, 1.0])?;
                this.scaling = Scaling::yarn(&scaling, "yarn_", factor)?;
                let below = yarn_gain(factor, scaling.optional("yarn_log_multiplier")?.unwrap_or(0.0));
                // The converter puts both `attention_factor` and `attn_factor` under this key. transformers reads only
                // the first, and the second is a correction below one.
                let given = scaling.optional("yarn_attn_factor")?.filter(|&gain: &f64| gain >= 1.0);
                this.gain *= given.unwrap_or(yarn_gain(factor, 1.0) / below);
            }
            Some(_) => return Err(scaling.unsupported("type")),
        }
        Ok(this)
    }

    /// Slows the pairs that turned only a few times within the original context, and leaves the fast ones alone.
    fn llama3_divisors(&self, rope: &Settings) -> Result<Vec<f64>> {
        let factor = rope.positive("factor", None)?;
        let (low, high) = (rope.positive("low_freq_factor", None)?, rope.positive("high_freq_factor", None)?);
        if high < low {
            return Err(rope.invalid("high_freq_factor", "is below low_freq_factor"));
        }
        let divisor = |pair| {
            let turns = self.original_context as f64 * self.unscaled(pair) / TAU;
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            (kept + (1.0 - kept) / factor).recip()
        };
        Ok((0..self.rotated / 2).map(divisor).collect())
    }

    fn listed_divisors(&self, rope: &Settings, key: &str) -> Result<Vec<f64>> {
        let (divisors, pairs): (Vec<f64>, _) = (rope.required(key)?, self.rotated / 2);
        if divisors.len() == pairs && divisors.iter().all(|&divisor| divisor > 0.0) {
            return Ok(divisors);
        }
        Err(rope.invalid(key, format!("is not {pairs} numbers above zero")))
    }
}

impl Scaling {
    fn yarn(settings: &Settings, prefix: &str, factor: f64) -> Result<Self> {
        Ok(Self::Yarn {
            factor,
            fast_turns: settings.positive(&format!("{prefix}beta_fast"), Some(32.0))?,
            slow_turns: settings.positive(&format!("{prefix}beta_slow"), Some(1.0))?,
            truncate: settings.optional(&format!("{prefix}truncate"))?.unwrap_or(true),
        })
    }
}
