//! The frequencies of rotary position embedding.

use std::f64::consts::TAU;

/// The base that both formats assume when a model names none.
pub(super) const DEFAULT_BASE: f64 = 10_000.0;

pub(crate) struct RopeConfig {
    pub(super) base: f64,
    pub(super) scaling: Option<Llama3Scaling>,
}

/// Slows the pairs that turned only a few times within the original context, and leaves the fast ones alone.
pub(super) struct Llama3Scaling {
    pub factor: f64,
    pub original_context: f64,
    /// Pairs with fewer turns than this are slowed by the whole factor.
    pub low_turns: f64,
    /// Pairs with more turns than this are not slowed.
    pub high_turns: f64,
}

impl RopeConfig {
    /// Radians per position, for each pair of a head.
    pub fn frequencies(&self, head_dim: usize) -> Vec<f64> {
        let plain = (0..head_dim / 2).map(|pair| self.base.powf(-2.0 * pair as f64 / head_dim as f64));
        plain.map(|frequency| self.scaling.as_ref().map_or(frequency, |scaling| scaling.apply(frequency))).collect()
    }
}

impl Llama3Scaling {
    fn apply(&self, frequency: f64) -> f64 {
        let turns = self.original_context * frequency / TAU;
        let kept = ((turns - self.low_turns) / (self.high_turns - self.low_turns)).clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / self.factor)
    }
}
