//! Building a graph, with every shape checked as it is added.

use std::sync::Arc;

use crate::{Activation, Attention, Error, Norm, Op, Result, Rope, Vector, Weight};

/// The result of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) usize);

impl Value {
    /// The node's place in its graph.
    pub fn index(self) -> usize {
        self.0
    }
}

/// Which of a step's rows a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// One for each token.
    All,
    /// Only those whose results are wanted.
    Outputs,
}

/// An op and the shape of its result.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// The result's rows.
    pub rows: Rows,
    /// The result's columns.
    pub width: usize,
}

/// Ops in the order they run. The last one gives the result.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Every node, in order.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The node behind a value of this graph.
    pub fn node(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }

    /// The last value.
    pub fn result(&self) -> Result<Value> {
        self.nodes.len().checked_sub(1).map(Value).ok_or_else(|| Error::Shape("the graph is empty".into()))
    }

    /// Every node with its value, in order.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = (Value, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (Value(index), node))
    }

    /// The shape of each attention node, in order.
    pub fn attentions(&self) -> impl Iterator<Item = Attention> {
        self.nodes.iter().filter_map(|node| match node.op {
            Op::Attention { shape, .. } => Some(shape),
            _ => None,
        })
    }

    /// Adds [`Op::Input`].
    pub fn input(&mut self, width: usize) -> Result<Value> {
        self.source(Op::Input, width)
    }

    /// Adds [`Op::Embed`].
    pub fn embed(&mut self, table: &Arc<Weight>) -> Result<Value> {
        self.source(Op::Embed(table.clone()), table.inputs())
    }

    /// Adds [`Op::RmsNorm`].
    pub fn rms_norm(&mut self, x: Value, gains: Vector, epsilon: f32) -> Result<Value> {
        let width = gains.len();
        let rows = self.expect("rms_norm", x, width)?;
        Ok(self.push(Op::RmsNorm(x, Norm { gains, epsilon }), rows, width))
    }

    /// Adds [`Op::Matmul`].
    pub fn matmul(&mut self, x: Value, weight: &Arc<Weight>) -> Result<Value> {
        let rows = self.expect(weight.name(), x, weight.inputs())?;
        Ok(self.push(Op::Matmul(x, weight.clone()), rows, weight.outputs()))
    }

    /// Adds [`Op::Bias`].
    pub fn bias(&mut self, x: Value, bias: Vector) -> Result<Value> {
        let width = bias.len();
        let rows = self.expect("bias", x, width)?;
        Ok(self.push(Op::Bias(x, bias), rows, width))
    }

    /// Adds [`Op::Add`].
    pub fn add(&mut self, a: Value, b: Value) -> Result<Value> {
        self.binary("add", Op::Add(a, b), a, b)
    }

    /// Adds [`Op::Mul`].
    pub fn mul(&mut self, a: Value, b: Value) -> Result<Value> {
        self.binary("mul", Op::Mul(a, b), a, b)
    }

    /// Adds [`Op::Activate`].
    pub fn activate(&mut self, x: Value, activation: Activation) -> Result<Value> {
        let (rows, width) = self.shape(x)?;
        Ok(self.push(Op::Activate(x, activation), rows, width))
    }

    /// Adds [`Op::Softmax`].
    pub fn softmax(&mut self, x: Value) -> Result<Value> {
        let (rows, width) = self.shape(x)?;
        Ok(self.push(Op::Softmax(x), rows, width))
    }

    /// Adds [`Op::Rope`].
    pub fn rope(&mut self, x: Value, rope: &Rope) -> Result<Value> {
        let width = self.width_of_all_rows("rope", x)?;
        let (head_dim, pairs) = (rope.head_dim, rope.frequencies.len());
        if !width.is_multiple_of(head_dim) || pairs * 2 != head_dim {
            return Err(Error::Shape(format!(
                "rope: {pairs} frequencies do not suit heads of {head_dim} in rows of {width}"
            )));
        }
        Ok(self.push(Op::Rope(x, rope.clone()), Rows::All, width))
    }

    /// Adds [`Op::Attention`], with a cache of its own.
    pub fn attention(&mut self, query: Value, key: Value, value: Value, shape: Attention) -> Result<Value> {
        let Attention { heads, kv_heads, head_dim, .. } = shape;
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::Shape(format!("attention: {heads} heads cannot share {kv_heads} key heads evenly")));
        }
        for (name, x, heads) in [("queries", query, heads), ("keys", key, kv_heads), ("values", value, kv_heads)] {
            self.width_of_all_rows("attention", x)?;
            self.expect(&format!("attention's {name}"), x, heads.saturating_mul(head_dim))?;
        }
        Ok(self.push(Op::Attention { query, key, value, shape }, Rows::All, heads * head_dim))
    }

    /// Adds [`Op::SelectOutputs`].
    pub fn select_outputs(&mut self, x: Value) -> Result<Value> {
        let width = self.width_of_all_rows("select_outputs", x)?;
        Ok(self.push(Op::SelectOutputs(x), Rows::Outputs, width))
    }

    fn source(&mut self, op: Op, width: usize) -> Result<Value> {
        if !self.nodes.is_empty() || width == 0 {
            return Err(Error::Shape("a graph has one input or embedding, first and at least one column wide".into()));
        }
        Ok(self.push(op, Rows::All, width))
    }

    fn binary(&mut self, name: &str, op: Op, a: Value, b: Value) -> Result<Value> {
        let (rows, width) = self.shape(a)?;
        if self.expect(name, b, width)? != rows {
            return Err(Error::Shape(format!("{name}: one side has every row, the other only the outputs")));
        }
        Ok(self.push(op, rows, width))
    }

    fn shape(&self, x: Value) -> Result<(Rows, usize)> {
        let node = self.nodes.get(x.0).ok_or_else(|| Error::Shape("a value of another graph was used".into()))?;
        Ok((node.rows, node.width))
    }

    fn expect(&self, name: &str, x: Value, wanted: usize) -> Result<Rows> {
        match self.shape(x)? {
            (rows, width) if width == wanted => Ok(rows),
            (_, width) => Err(Error::Shape(format!("{name}: takes rows of {wanted}, but was given rows of {width}"))),
        }
    }

    fn width_of_all_rows(&self, name: &str, x: Value) -> Result<usize> {
        match self.shape(x)? {
            (Rows::All, width) => Ok(width),
            (Rows::Outputs, _) => Err(Error::Shape(format!("{name}: needs every row, but follows select_outputs"))),
        }
    }

    fn push(&mut self, op: Op, rows: Rows, width: usize) -> Value {
        self.nodes.push(Node { op, rows, width });
        Value(self.nodes.len() - 1)
    }
}
