//! The constants of a gated delta net.

use crate::{Error, Norm, Result, Vector};

/// A gated delta net. For each row in turn:
///
/// 1. Each column of the mixed row becomes the SiLU of its causal convolution over the last `taps` rows.
/// 2. Each head of queries and of keys is divided by `sqrt(sum of squares + 1e-6)`, and queries also by `sqrt(key_dim)`.
/// 3. A value head's state `S`, of `key_dim` by `value_dim`, is multiplied by
///    `exp(decay_rate * softplus(decay + decay_bias))`, and then gains `k (sigmoid(strength) * (v - Sᵀk))ᵀ`.
/// 4. The head's result is `norm(Sᵀq) * silu(gate)`.
///
/// Before a sequence's first row, the states and the convolution's rows are zero.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// Its sizes.
    pub shape: DeltaShape,
    /// For each column of the mixed rows, `taps` weights, the last of which is for the row itself.
    pub convolution: Vector,
    /// For each value head, zero or less.
    pub decay_rates: Vector,
    /// For each value head.
    pub decay_biases: Vector,
    /// Over one value head.
    pub norm: Norm,
}

/// The sizes of a gated delta net.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaShape {
    /// Heads of queries, and of keys.
    pub key_heads: usize,
    /// Heads of values, a multiple of `key_heads`.
    pub value_heads: usize,
    /// The width of a query or a key.
    pub key_dim: usize,
    /// The width of a value.
    pub value_dim: usize,
    /// Rows in the convolution.
    pub taps: usize,
    /// Which value heads share a key head.
    pub order: HeadOrder,
}

/// Which value heads share a key head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HeadOrder {
    /// Neighbours, as in Hugging Face checkpoints.
    Grouped,
    /// Those that are `key_heads` apart, as in GGUF files.
    Tiled,
}

impl DeltaShape {
    /// Added to the sum of squares of a query or a key.
    pub const LENGTH_EPSILON: f32 = 1e-6;

    /// The width of the queries, and of the keys.
    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_dim
    }

    /// The width of the values.
    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// The width of the mixed rows.
    pub fn mixed_width(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// The numbers that a sequence carries: each head's state, and the convolution's earlier rows.
    pub fn state_len(&self) -> usize {
        self.value_width() * self.key_dim + (self.taps - 1) * self.mixed_width()
    }

    /// The head of queries and keys that a value head uses.
    pub fn key_head(&self, value_head: usize) -> usize {
        match self.order {
            HeadOrder::Grouped => value_head / (self.value_heads / self.key_heads),
            HeadOrder::Tiled => value_head % self.key_heads,
        }
    }
}

impl DeltaNet {
    pub(crate) fn check(&self) -> Result<()> {
        let shape @ DeltaShape { key_heads, value_heads, key_dim, value_dim, taps, .. } = self.shape;
        let sound = [key_heads, value_heads, key_dim, value_dim, taps].iter().all(|size| (1..1 << 14).contains(size))
            && value_heads.is_multiple_of(key_heads)
            && [&self.convolution, &self.decay_rates, &self.decay_biases, &self.norm.gains].map(|vector| vector.len())
                == [shape.mixed_width() * taps, value_heads, value_heads, value_dim];
        if !sound {
            return Err(Error::Shape(format!("delta net: its sizes and constants do not agree: {shape:?}")));
        }
        if self.decay_rates.iter().all(|rate| *rate <= 0.0) {
            return Ok(());
        }
        Err(Error::Shape("delta net: a rate of decay is not zero or less".into()))
    }
}
