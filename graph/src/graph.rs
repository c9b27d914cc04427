//! Building a graph, with every shape checked as it is added.

use std::{collections::HashSet, sync::Arc};

use crate::{
    Activation, Attention, Collective, DeltaNet, DeltaShape, Error, Experts, Guest, Norm, Op, Result, Rope, Vector,
    Weight,
};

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
    /// The index of the [guest](Graph::guests) that runs it, unless the graph's own backend does.
    pub guest: Option<usize>,
}

/// Ops in the order they run. The last one gives the result.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    guests: Vec<Guest>,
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

    /// The other devices that [`place`](crate::placement::place) gave some of its nodes to.
    pub fn guests(&self) -> &[Guest] {
        &self.guests
    }

    pub(crate) fn add_guest(&mut self, guest: Guest) {
        for (output, _) in &guest.outputs {
            for value in self.between(&guest.inputs, *output) {
                self.nodes[value.0].guest = Some(self.guests.len());
            }
        }
        self.guests.push(guest);
    }

    /// Its matrices, a tied one given once.
    pub fn weights(&self) -> impl Iterator<Item = &Arc<Weight>> {
        distinct_weights(self.nodes.iter())
    }

    /// Their size.
    pub fn weight_bytes(&self) -> u64 {
        self.weights().map(|weight| weight.bytes().len() as u64).sum()
    }

    /// The same for the nodes that no guest runs.
    pub fn own_weight_bytes(&self) -> u64 {
        let own = self.nodes.iter().filter(|node| node.guest.is_none());
        distinct_weights(own).map(|weight| weight.bytes().len() as u64).sum()
    }

    /// The shape of each attention node that has a cache of its own, in order.
    pub fn attentions(&self) -> impl Iterator<Item = Attention> {
        self.nodes.iter().filter_map(|node| match node.op {
            Op::Attention { shape, .. } => Some(shape),
            _ => None,
        })
    }

    /// The shape of each delta net, in order.
    pub fn delta_nets(&self) -> impl Iterator<Item = DeltaShape> {
        self.nodes.iter().filter_map(|node| match &node.op {
            Op::DeltaNet { net, .. } => Some(net.shape),
            _ => None,
        })
    }

    /// The widest window among the attention nodes, if any has one.
    pub fn window(&self) -> Option<usize> {
        self.attentions().filter_map(|shape| shape.window).max()
    }

    /// The most positions of a sequence that is not [long](crate::Span::long), if that makes a difference.
    pub fn long_after(&self) -> Option<usize> {
        self.nodes.iter().find_map(|node| match &node.op {
            Op::Rope(_, rope) => rope.long.as_ref().map(|long| long.after),
            _ => None,
        })
    }

    /// The shape of an attention node, also of one that reads another's cache.
    pub fn attention_shape(&self, value: Value) -> Option<Attention> {
        match self.nodes.get(value.0)?.op {
            Op::Attention { shape, .. } => Some(shape),
            Op::SharedAttention { source, .. } => self.attention_shape(source),
            _ => None,
        }
    }

    /// Adds [`Op::Input`].
    pub fn input(&mut self, width: usize) -> Result<Value> {
        self.source(Op::Input, width)
    }

    /// Adds [`Op::Embed`]. A graph that starts with one may have more, for as many tokens.
    pub fn embed(&mut self, table: &Arc<Weight>) -> Result<Value> {
        let (op, width) = (Op::Embed(table.clone()), table.inputs());
        match self.nodes.first() {
            Some(Node { op: Op::Embed(first), .. }) if first.outputs() <= table.outputs() => {
                Ok(self.push(op, Rows::All, width))
            }
            _ => self.source(op, width),
        }
    }

    /// Adds [`Op::RmsNorm`].
    pub fn rms_norm(&mut self, x: Value, gains: Vector, epsilon: f32) -> Result<Value> {
        let (rows, width) = self.shape(x)?;
        if !width.is_multiple_of(gains.len()) {
            return Err(Error::Shape(format!("rms_norm: {} gains do not divide rows of {width}", gains.len())));
        }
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

    /// Adds [`Op::Scale`].
    pub fn scale(&mut self, x: Value, factor: f32) -> Result<Value> {
        let (rows, width) = self.shape(x)?;
        Ok(self.push(Op::Scale(x, factor), rows, width))
    }

    /// Adds [`Op::SoftCap`].
    pub fn soft_cap(&mut self, x: Value, cap: f32) -> Result<Value> {
        let (rows, width) = self.shape(x)?;
        if !is_positive(cap) {
            return Err(Error::Shape(format!("soft_cap: the cap is {cap}, but must be above zero")));
        }
        Ok(self.push(Op::SoftCap(x, cap), rows, width))
    }

    /// Adds [`Op::Columns`].
    pub fn columns(&mut self, x: Value, columns: Arc<[u32]>) -> Result<Value> {
        let ((rows, width), count) = (self.shape(x)?, columns.len());
        if columns.iter().max().is_none_or(|&last| last as usize >= width) {
            return Err(Error::Shape(format!("columns: needs at least one, and all within rows of {width}")));
        }
        Ok(self.push(Op::Columns(x, columns), rows, count))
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
        let alike = rope.frequencies_for(true).len() == pairs;
        if !width.is_multiple_of(head_dim)
            || !head_dim.is_multiple_of(2)
            || !(1..=head_dim / 2).contains(&pairs)
            || !alike
        {
            return Err(Error::Shape(format!(
                "rope: {pairs} frequencies do not suit heads of {head_dim} in rows of {width}"
            )));
        }
        Ok(self.push(Op::Rope(x, rope.clone()), Rows::All, width))
    }

    /// Adds [`Op::Attention`], with a cache of its own.
    pub fn attention(&mut self, query: Value, key: Value, value: Value, shape: Attention) -> Result<Value> {
        self.attention_with_sinks(query, key, value, shape, None)
    }

    /// Adds [`Op::Attention`], with a cache of its own and any sinks.
    pub fn attention_with_sinks(
        &mut self,
        query: Value,
        key: Value,
        value: Value,
        shape: Attention,
        sinks: Option<Vector>,
    ) -> Result<Value> {
        let Attention { heads, kv_heads, head_dim, .. } = shape;
        let sound = shape.window != Some(0)
            && shape.soft_cap.is_none_or(is_positive)
            && shape.sharpening.is_none_or(|by| by.period > 0 && (by.rate == 0.0 || is_positive(by.rate)))
            && sinks.as_ref().is_none_or(|sinks| sinks.len() == heads);
        if !sound {
            return Err(Error::Shape(format!(
                "attention: its window, cap, sharpening or sinks are unusable: {shape:?}"
            )));
        }
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::Shape(format!("attention: {heads} heads cannot share {kv_heads} key heads evenly")));
        }
        for (name, x, heads) in [("queries", query, heads), ("keys", key, kv_heads), ("values", value, kv_heads)] {
            self.width_of_all_rows("attention", x)?;
            self.expect(&format!("attention's {name}"), x, heads.saturating_mul(head_dim))?;
        }
        Ok(self.push(Op::Attention { query, key, value, shape, sinks }, Rows::All, heads * head_dim))
    }

    /// Adds [`Op::SharedAttention`].
    pub fn shared_attention(&mut self, query: Value, source: Value) -> Result<Value> {
        let Some(&Node { op: Op::Attention { .. }, width, .. }) = self.nodes.get(source.0) else {
            return Err(Error::Shape("shared_attention: its source has no cache".into()));
        };
        self.width_of_all_rows("shared_attention", query)?;
        self.expect("shared_attention", query, width)?;
        Ok(self.push(Op::SharedAttention { query, source }, Rows::All, width))
    }

    /// Adds [`Op::DeltaNet`], with a state of its own. The inputs are its `mixed`, `gate`, `decay` and `strength`.
    pub fn delta_net(&mut self, inputs: [Value; 4], net: DeltaNet) -> Result<Value> {
        net.check()?;
        let (shape, [mixed, gate, decay, strength]) = (net.shape, inputs);
        let widths = [shape.mixed_width(), shape.value_width(), shape.value_heads, shape.value_heads];
        for (x, width) in inputs.into_iter().zip(widths) {
            self.width_of_all_rows("delta_net", x)?;
            self.expect("delta_net", x, width)?;
        }
        Ok(self.push(Op::DeltaNet { mixed, gate, decay, strength, net: net.into() }, Rows::All, shape.value_width()))
    }

    /// Adds [`Op::Experts`].
    pub fn experts(&mut self, x: Value, experts: Experts) -> Result<Value> {
        experts.check()?;
        let width = experts.norm.gains.len();
        let rows = self.expect("experts", x, width)?;
        Ok(self.push(Op::Experts(x, experts.into()), rows, width))
    }

    /// Adds [`Op::SelectOutputs`].
    pub fn select_outputs(&mut self, x: Value) -> Result<Value> {
        let width = self.width_of_all_rows("select_outputs", x)?;
        Ok(self.push(Op::SelectOutputs(x), Rows::Outputs, width))
    }

    /// Adds [`Op::AllReduce`].
    pub fn all_reduce(&mut self, x: Value, ranks: &Arc<dyn Collective>) -> Result<Value> {
        let (rows, width) = self.shape(x)?;
        Ok(self.push(Op::AllReduce(x, ranks.clone()), rows, width))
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

    pub(crate) fn push(&mut self, op: Op, rows: Rows, width: usize) -> Value {
        self.nodes.push(Node { op, rows, width, guest: None });
        Value(self.nodes.len() - 1)
    }
}

fn distinct_weights<'a>(nodes: impl Iterator<Item = &'a Node>) -> impl Iterator<Item = &'a Arc<Weight>> {
    let mut seen = HashSet::new();
    nodes.flat_map(|node| node.op.weights()).filter(move |weight| seen.insert(Arc::as_ptr(weight)))
}

fn is_positive(x: f32) -> bool {
    x.is_finite() && x > 0.0
}
