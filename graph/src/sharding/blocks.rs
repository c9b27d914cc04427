//! Finds a graph's blocks, and divides each among the ranks.

use std::{ops::Range, sync::Arc};

use num_integer::{gcd, lcm};

use crate::{Graph, HeadOrder, Op, Value, Weight};

/// Kernels pad a row of weights to a multiple of this, so cuts fall on one if they can.
const RUN: usize = 32;

/// Some of a value's columns, in order.
pub(super) type Columns = Vec<Range<usize>>;

#[derive(Debug)]
pub(super) struct Block {
    /// The values that it reads whole.
    pub inputs: Vec<Value>,
    /// The matrices that close it: one, or an expert's and then a shared expert's.
    pub cuts: Vec<Cut>,
}

/// How a closing matrix's columns may be divided. They are `repeats` runs of `items`, and a rank has the same of each run.
#[derive(Debug)]
pub(super) struct Cut {
    weight: Arc<Weight>,
    /// What an item is called.
    noun: &'static str,
    items: usize,
    repeats: usize,
    /// Items that stay together if every rank still gets some.
    group: usize,
    /// Shifts the larger shares to other ranks.
    turn: usize,
}

impl Block {
    /// The block that ends with this node, if any. Blocks with different turns give their larger shares to different ranks.
    pub fn closed_by(graph: &Graph, value: Value, turn: usize) -> Option<Self> {
        // Blocks alternate with blocks of heads, which take no turns since layers may share a cache.
        let hidden =
            |weight: &Arc<Weight>| Cut { group: RUN, turn: turn / 2, ..Cut::new(weight, "columns", weight.inputs()) };
        let (inner, weight) = match &graph.node(value).op {
            Op::Matmul(inner, weight) => (*inner, weight),
            Op::Experts(x, experts) => {
                let kinds = experts.routed.iter().take(1).chain(experts.shared.as_ref().map(|shared| &shared.expert));
                return Some(Self { inputs: vec![*x], cuts: kinds.map(|kind| hidden(&kind.matrices[2])).collect() });
            }
            _ => return None,
        };
        let op = &graph.node(inner).op;
        let gated = if let Op::Mul(a, b) = *op { vec![a, b] } else { Vec::new() };
        let attention = gated.iter().chain([&inner]).find_map(|&node| Some((node, graph.attention_shape(node)?)));
        let (cut, core, run) = match (op, attention) {
            (_, Some((node, shape))) => {
                let cut = Cut { group: shape.heads / shape.kv_heads, ..Cut::new(weight, "heads", shape.heads) };
                (cut, node, shape.head_dim)
            }
            (Op::DeltaNet { net, .. }, _) => {
                let (shape, is_tiled) = (net.shape, net.shape.order == HeadOrder::Tiled);
                let repeats = if is_tiled { shape.value_heads / shape.key_heads } else { 1 };
                (Cut { repeats, ..Cut::new(weight, "key heads", shape.key_heads) }, inner, 1)
            }
            (Op::Mul(..), _) => (hidden(weight), inner, 1),
            _ => return None,
        };
        Some(Self { inputs: inputs_behind(graph, inner, core, run)?, cuts: vec![cut] })
    }

    pub fn most_ways(&self) -> usize {
        self.tightest().most_ways()
    }

    /// Why there can be no more ways.
    pub fn limit(&self) -> String {
        let cut @ Cut { weight, noun, items, .. } = self.tightest();
        let (name, most, weight_type) = (weight.name(), cut.most_ways(), weight.weight_type());
        let blocks = match cut.unit() {
            1 => String::new(),
            unit => format!(", which its {weight_type} blocks hold together in sets of {unit}"),
        };
        let advice = if most > 1 { format!("use 1 to {most} ranks") } else { "use one rank".into() };
        format!("{name} takes {items} {noun}{blocks}; {advice}, or split by layers")
    }

    fn tightest(&self) -> &Cut {
        self.cuts.iter().min_by_key(|cut| cut.most_ways()).expect("a block has a closing matrix")
    }
}

/// The whole values from which any run of `run` columns of `value` can be computed, if its ops allow that.
/// `core` is the one node that may mix rows.
fn inputs_behind(graph: &Graph, value: Value, core: Value, run: usize) -> Option<Vec<Value>> {
    let op = &graph.node(value).op;
    let mut inputs = Vec::new();
    match op {
        Op::Matmul(x, _) => return Some(vec![*x]),
        Op::Bias(..) | Op::Activate(..) | Op::Scale(..) | Op::SoftCap(..) | Op::Mul(..) => (),
        Op::RmsNorm(_, norm) if run.is_multiple_of(norm.gains.len()) => (),
        // Such as one over all heads. Every rank computes it whole.
        Op::RmsNorm(..) => return Some(vec![value]),
        Op::Rope(_, rope) if run.is_multiple_of(rope.head_dim) => (),
        Op::Attention { .. } | Op::DeltaNet { .. } if value == core => (),
        &Op::SharedAttention { source, .. } if value == core => inputs = inputs_behind(graph, source, source, run)?,
        _ => return None,
    }
    for input in op.inputs() {
        inputs.extend(inputs_behind(graph, input, core, run)?);
    }
    Some(inputs)
}

impl Cut {
    fn new(weight: &Arc<Weight>, noun: &'static str, items: usize) -> Self {
        Self { weight: weight.clone(), noun, items, repeats: 1, group: 1, turn: 0 }
    }

    /// A rank's columns. Shares differ by at most one set of items.
    pub fn share(&self, rank: usize, ways: usize) -> Columns {
        let grouped = lcm(self.unit(), self.group);
        let unit = if self.items / grouped >= ways { grouped } else { self.unit() };
        let (place, units) = ((rank + self.turn) % ways, self.items.div_ceil(unit));
        let [start, end] = [place, place + 1].map(|place| ((place * units).div_ceil(ways) * unit).min(self.items));
        let column = |run: usize, item: usize| (run * self.items + item) * self.item_width();
        (0..self.repeats).map(|run| column(run, start)..column(run, end)).collect()
    }

    fn item_width(&self) -> usize {
        self.weight.inputs() / self.repeats / self.items
    }

    /// The fewest items that fill whole blocks of the matrix's type, in every run.
    fn unit(&self) -> usize {
        let block_len = self.weight.weight_type().block_len();
        let unit = block_len / gcd(block_len, self.item_width());
        if self.items.is_multiple_of(unit) { unit } else { self.items }
    }

    fn most_ways(&self) -> usize {
        self.items / self.unit()
    }
}
