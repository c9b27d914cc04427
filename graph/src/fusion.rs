//! The pass that groups ops into the stages that a backend runs.

mod gather;
mod pass;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use pass::fuse;

use crate::{Activation, Attention, Graph, Norm, Rope, Value, Vector, Weight};

/// The fusions that a backend accepts.
#[derive(Clone, Copy, Debug)]
pub struct Accepts {
    /// A norm before a matmul.
    pub norm: bool,
    /// A bias, then a gate or a residual, after a matmul.
    pub epilogue: bool,
    /// The most matmuls of one input in one stage.
    pub merged: usize,
    /// RoPE of the queries and keys within attention.
    pub rope: bool,
    /// The same RoPE of the queries that share such a stage's cache.
    pub shared_rope: bool,
    /// Norms over the heads of queries, keys and values within attention.
    pub head_norms: bool,
    /// A sigmoid gate on attention's result.
    pub attention_gate: bool,
    /// The widest row of a [`NormSumStage`].
    pub norm_sums: usize,
}

impl Accepts {
    /// Every op is a stage of its own.
    pub const NOTHING: Self = Self {
        norm: false,
        epilogue: false,
        merged: 1,
        rope: false,
        shared_rope: false,
        head_norms: false,
        attention_gate: false,
        norm_sums: 0,
    };
    /// Every fusion that the pass knows.
    pub const EVERYTHING: Self = Self {
        norm: true,
        epilogue: true,
        merged: usize::MAX,
        rope: true,
        shared_rope: true,
        head_norms: true,
        attention_gate: true,
        norm_sums: usize::MAX,
    };
}

/// Ops that run as one.
#[derive(Clone, Debug)]
pub enum Stage {
    /// One input times one or more matrices.
    Matmul(MatmulStage),
    /// Attention over a cache.
    Attention(AttentionStage),
    /// A residual plus a norm.
    NormSum(NormSumStage),
    /// The graph's node for this value, which is never a matmul or attention.
    Single(Value),
    /// All that one of the graph's guests runs.
    Guest(GuestStage),
}

/// The nodes of a [`Guest`](crate::Guest).
#[derive(Clone, Debug)]
pub struct GuestStage {
    /// Its index among the graph's.
    pub guest: usize,
    /// What it reads.
    pub inputs: Vec<Value>,
    /// What it writes.
    pub outputs: Vec<Value>,
    /// The same nodes, for a backend that runs them itself in a long step.
    pub stages: Vec<Stage>,
}

impl Stage {
    /// The values that the stage reads, all of them outputs of earlier stages.
    pub fn inputs(&self, graph: &Graph) -> Vec<Value> {
        match self {
            Self::Matmul(MatmulStage { input, products: Products::Separate(products), .. }) => {
                [*input].into_iter().chain(products.iter().filter_map(|product| product.residual)).collect()
            }
            Self::Matmul(stage) => vec![stage.input],
            &Self::Attention(AttentionStage { query, keys: Keys::New { key, value }, gate, .. }) => {
                [query, key, value].into_iter().chain(gate).collect()
            }
            Self::Attention(stage) => [stage.query].into_iter().chain(stage.gate).collect(),
            Self::NormSum(NormSumStage { residual, branch: Branch::One(value), .. }) => vec![*residual, *value],
            Self::NormSum(NormSumStage { residual, branch: Branch::Two([a, b]), .. }) => vec![*residual, a.0, b.0],
            Self::Guest(stage) => stage.inputs.clone(),
            Self::Single(value) => graph.node(*value).op.inputs(),
        }
    }

    /// The values that the stage writes.
    pub fn outputs(&self) -> Vec<Value> {
        match self {
            Self::Matmul(MatmulStage { products: Products::Separate(products), .. }) => {
                products.iter().map(|product| product.output).collect()
            }
            Self::Matmul(MatmulStage { products: Products::Gated { output, .. }, .. })
            | Self::Attention(AttentionStage { output, .. })
            | Self::NormSum(NormSumStage { output, .. })
            | Self::Single(output) => vec![*output],
            Self::Guest(stage) => stage.outputs.clone(),
        }
    }
}

/// One input times one or more matrices, whose types may differ.
#[derive(Clone, Debug)]
pub struct MatmulStage {
    /// The rows to multiply.
    pub input: Value,
    /// Applied to them first.
    pub norm: Option<Norm>,
    /// The matrices and what becomes of their products.
    pub products: Products,
}

/// What becomes of a stage's products.
#[derive(Clone, Debug)]
pub enum Products {
    /// Each is a value of its own.
    Separate(Vec<Product>),
    /// `activation(gate) * up`, neither with a bias.
    Gated {
        /// The matrix whose product is activated.
        gate: Arc<Weight>,
        /// The matrix whose product is not.
        up: Arc<Weight>,
        /// The function on the gate.
        activation: Activation,
        /// The result.
        output: Value,
    },
}

/// `input * weight + bias + residual`.
#[derive(Clone, Debug)]
pub struct Product {
    /// The matrix.
    pub weight: Arc<Weight>,
    /// Added to each row.
    pub bias: Option<Vector>,
    /// Added element by element.
    pub residual: Option<Value>,
    /// The result.
    pub output: Value,
}

/// Attention, with what is done to its heads before it and to its result after it.
#[derive(Clone, Debug)]
pub struct AttentionStage {
    /// The attention node, by which later stages name its cache.
    pub node: Value,
    /// Queries, before their norm and `rope`.
    pub query: Value,
    /// What it attends over.
    pub keys: Keys,
    /// Applied first, to each head of the queries, of the keys and of the values.
    pub norms: [Option<Norm>; 3],
    /// Applied next, to the queries and any new keys.
    pub rope: Option<Rope>,
    /// The shape of the heads.
    pub shape: Attention,
    /// For each head, a score that has no value.
    pub sinks: Option<Vector>,
    /// Its sigmoid multiplies the result, element by element.
    pub gate: Option<Value>,
    /// The result.
    pub output: Value,
}

/// The keys and values of an attention stage.
#[derive(Clone, Copy, Debug)]
pub enum Keys {
    /// Stored in the stage's own cache first.
    New {
        /// Keys, before their norm and `rope`.
        key: Value,
        /// Values, before their norm.
        value: Value,
    },
    /// Those in the cache of the earlier stage with this node.
    Shared(Value),
}

/// `(residual + norm(branch)) * factor`, with norms over whole rows.
#[derive(Clone, Debug)]
pub struct NormSumStage {
    /// Added as it is.
    pub residual: Value,
    /// Added under the norm.
    pub branch: Branch,
    /// Applied to the branch.
    pub norm: Norm,
    /// Multiplies the sum.
    pub factor: f32,
    /// The result.
    pub output: Value,
}

/// What a [`NormSumStage`] normalizes.
#[derive(Clone, Debug)]
pub enum Branch {
    /// A value.
    One(Value),
    /// The sum of two, each under a norm of its own.
    Two([(Value, Norm); 2]),
}
