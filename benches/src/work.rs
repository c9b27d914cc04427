//! The least that a device must do for a step.

use std::{iter::Sum, ops::Add};

use castiron::{
    CacheType, Device,
    graph::{Graph, Op, PAGE_POSITIONS, Rows},
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Work {
    pub bytes: f64,
    pub operations: f64,
}

/// A step that adds `rows` rows to each of `sequences`, which hold `depth` already, and has one output for each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StepShape {
    pub sequences: usize,
    pub depth: usize,
    pub rows: usize,
}

impl Work {
    /// Every matrix is read once.
    pub fn of_matmuls(graph: &Graph, step: StepShape) -> Self {
        let matmuls = graph.nodes().iter().filter_map(|node| {
            let Op::Matmul(_, weight) = &node.op else { return None };
            let rows = step.sequences * if node.rows == Rows::All { step.rows } else { 1 };
            let operations = 2.0 * (weight.outputs() * weight.inputs()) as f64 * rows as f64;
            Some(Self { bytes: weight.bytes().len() as f64, operations })
        });
        matmuls.sum()
    }

    /// Every key and value is read once, and multiplied only by the rows that may see it.
    pub fn of_attention(device: &Device, graph: &Graph, cache_type: CacheType, step: StepShape) -> Self {
        let position_bytes = device.backend().footprint(graph, cache_type).page as f64 / PAGE_POSITIONS as f64;
        let width: usize = graph.attentions().map(|shape| shape.heads * shape.head_dim).sum();
        let (depth, rows) = (step.depth as f64, step.rows as f64);
        let pairs = rows * (depth + (rows + 1.0) / 2.0);
        Self { bytes: position_bytes * (depth + rows), operations: 4.0 * width as f64 * pairs }
            .times(step.sequences as f64)
    }

    pub fn times(self, factor: f64) -> Self {
        Self { bytes: self.bytes * factor, operations: self.operations * factor }
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, operations: self.operations + other.operations }
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}
