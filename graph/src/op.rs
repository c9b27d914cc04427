//! The closed set of operations. Every value is a matrix of f32 with one row for each token.

mod delta_net;
mod experts;

use std::sync::Arc;

pub use delta_net::{DeltaNet, DeltaShape, HeadOrder};
pub use experts::{Expert, Experts, Gating, Router, SharedExpert};

use crate::{Collective, Value, Vector, Weight};

/// What a node computes.
#[derive(Clone, Debug)]
pub enum Op {
    /// The rows that the step supplies as [`Input::Values`](crate::Input::Values).
    Input,
    /// The matrix's row for each of the step's tokens.
    Embed(Arc<Weight>),
    /// Each run of as many columns as there are gains, over its root mean square and times the gains.
    RmsNorm(Value, Norm),
    /// Each row times the transposed matrix.
    Matmul(Value, Arc<Weight>),
    /// Each row plus the vector.
    Bias(Value, Vector),
    /// The sum, element by element.
    Add(Value, Value),
    /// The product, element by element.
    Mul(Value, Value),
    /// A function of each element.
    Activate(Value, Activation),
    /// Each element times the factor.
    Scale(Value, f32),
    /// `cap * tanh(x / cap)` of each element.
    SoftCap(Value, f32),
    /// These columns of each row, in this order.
    Columns(Value, Arc<[u32]>),
    /// The softmax of each row.
    Softmax(Value),
    /// Each head turned by its row's position.
    Rope(Value, Rope),
    /// Stores the step's keys and values in this node's cache, then attends causally over each row's sequence.
    Attention {
        /// Queries, `heads * head_dim` wide.
        query: Value,
        /// Keys, `kv_heads * head_dim` wide.
        key: Value,
        /// Values, as wide as the keys.
        value: Value,
        /// The shape of the heads.
        shape: Attention,
        /// For each head, a score that joins the softmax as it is, and has no value.
        sinks: Option<Vector>,
    },
    /// Attends over the cache of an earlier [`Op::Attention`], with that node's shape and no sinks.
    SharedAttention {
        /// Queries.
        query: Value,
        /// The node whose cache it reads.
        source: Value,
    },
    /// A gated delta net, which carries a state of fixed size along each sequence.
    DeltaNet {
        /// Queries, keys and values side by side, before the convolution.
        mixed: Value,
        /// The gate on the result, as wide as the values.
        gate: Value,
        /// For each value head, what sets the state's decay.
        decay: Value,
        /// For each value head, what sets how strongly the state is written.
        strength: Value,
        /// The shape and the constants.
        net: Arc<DeltaNet>,
    },
    /// A norm, then a mixture of gated feed-forward networks.
    Experts(Value, Arc<Experts>),
    /// Keeps only the rows whose results the step asks for.
    SelectOutputs(Value),
    /// The sum, element by element, over the ranks that run shards of one graph.
    AllReduce(Value, Arc<dyn Collective>),
}

/// The parameters of an RMS norm.
#[derive(Clone, Debug)]
pub struct Norm {
    /// One gain for each column of a row, or of a head.
    pub gains: Vector,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// A function of one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x / (1 + exp(-x))`.
    Silu,
    /// `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`.
    GeluTanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
}

impl Activation {
    /// Whether no result is larger in magnitude than its argument, which the range guard of a fused gate relies on.
    pub fn never_grows(self) -> bool {
        self != Self::Sigmoid
    }
}

/// Rotary position embedding.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The width of a head.
    pub head_dim: usize,
    /// Radians per position for each pair, any scaling included. The pairs fill the start of a head, and the rest of it
    /// stays as it is.
    pub frequencies: Arc<[f64]>,
    /// What replaces them in a [long](crate::Span::long) span.
    pub long: Option<LongRope>,
    /// The factor on every element of a pair.
    pub gain: f32,
    /// Which elements form a pair.
    pub pairing: Pairing,
}

impl Rope {
    /// With no gain, and the same frequencies at every length.
    pub fn new(head_dim: usize, frequencies: Arc<[f64]>, pairing: Pairing) -> Self {
        Self { head_dim, frequencies, long: None, gain: 1.0, pairing }
    }

    /// The frequencies of a span that is [long](crate::Span::long), or is not.
    pub fn frequencies_for(&self, long: bool) -> &Arc<[f64]> {
        self.long.as_ref().filter(|_| long).map_or(&self.frequencies, |long| &long.frequencies)
    }
}

/// The frequencies of a sequence that has outgrown the length that a model was first trained at.
#[derive(Clone, Debug, PartialEq)]
pub struct LongRope {
    /// The most positions of a sequence that is not long.
    pub after: usize,
    /// As many as the usual ones.
    pub frequencies: Arc<[f64]>,
}

/// Which two elements of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// `2i` and `2i + 1`, as in Llama GGUF files.
    Adjacent,
    /// `i` and `i + pairs`, as in Hugging Face checkpoints.
    Halves,
}

/// The shape of grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Query heads, a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The width of a head.
    pub head_dim: usize,
    /// The factor on each score.
    pub scale: f32,
    /// A further factor, which grows with the query's position.
    pub sharpening: Option<Sharpening>,
    /// Scaled scores become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// The most positions that a row sees, its own included. Its cache is then in a span's
    /// [window pages](crate::Span::window_pages).
    pub window: Option<usize>,
}

impl Attention {
    /// Over the whole sequence, with scores divided by the root of `head_dim`.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        let scale = (head_dim as f32).sqrt().recip();
        Self { heads, kv_heads, head_dim, scale, sharpening: None, soft_cap: None, window: None }
    }

    /// The first position that the row at `position` sees.
    pub fn first_seen(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// The factor on the scores of the row at `position`.
    pub fn scale_at(&self, position: usize) -> f64 {
        let growth = |Sharpening { rate, period }| f64::from(rate) * ((position / period) as f64).ln_1p();
        f64::from(self.scale) * (1.0 + self.sharpening.map_or(0.0, growth))
    }
}

/// The factor `1 + rate * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sharpening {
    /// Zero or more.
    pub rate: f32,
    /// In positions.
    pub period: usize,
}

impl Op {
    /// The values that this op reads.
    pub fn inputs(&self) -> Vec<Value> {
        self.clone().inputs_mut().into_iter().map(|input| *input).collect()
    }

    /// The same op on other values. The node whose cache it shares is replaced too.
    pub fn map_inputs(&self, mut replace: impl FnMut(Value) -> Value) -> Self {
        let mut op = self.clone();
        op.inputs_mut().into_iter().for_each(|input| *input = replace(*input));
        if let Op::SharedAttention { source, .. } = &mut op {
            *source = replace(*source);
        }
        op
    }

    fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Op::Input | Op::Embed(_) => vec![],
            Op::RmsNorm(x, _)
            | Op::Matmul(x, _)
            | Op::Bias(x, _)
            | Op::Activate(x, _)
            | Op::Scale(x, _)
            | Op::SoftCap(x, _)
            | Op::Columns(x, _)
            | Op::SharedAttention { query: x, .. }
            | Op::Experts(x, _)
            | Op::Softmax(x)
            | Op::Rope(x, _)
            | Op::SelectOutputs(x)
            | Op::AllReduce(x, _) => vec![x],
            Op::Add(a, b) | Op::Mul(a, b) => vec![a, b],
            Op::Attention { query, key, value, .. } => vec![query, key, value],
            Op::DeltaNet { mixed, gate, decay, strength, .. } => vec![mixed, gate, decay, strength],
        }
    }

    /// The matrices that this op reads.
    pub fn weights(&self) -> Vec<&Arc<Weight>> {
        match self {
            Op::Embed(weight) | Op::Matmul(_, weight) => vec![weight],
            Op::Experts(_, experts) => experts.weights().collect(),
            _ => vec![],
        }
    }
}
