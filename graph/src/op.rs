//! The closed set of operations. Every value is a matrix of f32 with one row for each token.

use std::sync::Arc;

use crate::{Value, Vector, Weight};

/// What a node computes.
#[derive(Clone, Debug)]
pub enum Op {
    /// The rows that the step supplies as [`Input::Values`](crate::Input::Values).
    Input,
    /// The matrix's row for each of the step's tokens.
    Embed(Arc<Weight>),
    /// Each row over its root mean square, times the gains.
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
    },
    /// Keeps only the rows whose results the step asks for.
    SelectOutputs(Value),
}

/// The parameters of an RMS norm.
#[derive(Clone, Debug)]
pub struct Norm {
    /// One gain for each column.
    pub gains: Vector,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// A function of one element. None grows its argument's magnitude, which range guards rely on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x / (1 + exp(-x))`.
    Silu,
}

/// Rotary position embedding.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The width of a head.
    pub head_dim: usize,
    /// Radians per position for each pair, any scaling included. There are `head_dim / 2`.
    pub frequencies: Arc<[f64]>,
    /// Which elements form a pair.
    pub pairing: Pairing,
}

/// Which two elements of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// `2i` and `2i + 1`, as in Llama GGUF files.
    Adjacent,
    /// `i` and `i + head_dim / 2`, as in Hugging Face checkpoints.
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
}

impl Op {
    /// The values that this op reads.
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Op::Input | Op::Embed(_) => vec![],
            Op::RmsNorm(x, _)
            | Op::Matmul(x, _)
            | Op::Bias(x, _)
            | Op::Activate(x, _)
            | Op::Softmax(x)
            | Op::Rope(x, _)
            | Op::SelectOutputs(x) => vec![x],
            Op::Add(a, b) | Op::Mul(a, b) => vec![a, b],
            Op::Attention { query, key, value, .. } => vec![query, key, value],
        }
    }
}
