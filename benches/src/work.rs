//! The least that a device must do for a step.

use std::{iter::Sum, ops::Add};

use castiron::{
    CacheType, Device, MemoryNeeded,
    graph::{Attention, Expert, Experts, Graph, Op, PAGE_POSITIONS, Rows, Weight},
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
    /// Every matrix that some row uses is read once.
    pub fn of_matmuls(device: &Device, graph: &Graph, step: StepShape) -> Self {
        let matmuls = graph.nodes().iter().map(|node| {
            let rows = (step.sequences * if node.rows == Rows::All { step.rows } else { 1 }) as f64;
            match &node.op {
                Op::Matmul(_, weight) => Self::of_product(device, weight, rows),
                Op::Experts(_, experts) => Self::of_experts(device, experts, rows),
                _ => Self::default(),
            }
        });
        matmuls.sum()
    }

    fn of_product(device: &Device, weight: &Weight, rows: f64) -> Self {
        let operations = 2.0 * (weight.outputs() * weight.inputs()) as f64 * rows;
        Self { bytes: MemoryNeeded::of_weight(weight, device) as f64, operations }
    }

    /// Rows are taken to choose their experts evenly and independently.
    fn of_experts(device: &Device, experts: &Experts, rows: f64) -> Self {
        let of = |expert: &Expert| expert.matrices.iter().map(|matrix| Self::of_product(device, matrix, rows)).sum();
        let (each, count): (Self, _) = (of(&experts.routed[0]), experts.routed.len() as f64);
        let chosen = experts.router.chosen as f64;
        let read = count * (1.0 - (1.0 - chosen / count).powf(rows));
        Self { bytes: each.bytes * read, operations: each.operations * chosen }
            + experts.shared.iter().map(|shared| of(&shared.expert)).sum()
            + Self::of_product(device, &experts.router.weight, rows)
    }

    /// Every key and value that a row may see is read once, and multiplied only by such rows. A recurrent state is read
    /// and written.
    pub fn of_attention(device: &Device, graph: &Graph, cache_type: CacheType, step: StepShape) -> Self {
        let StepShape { sequences, depth, rows } = step;
        let footprint = device.backend().footprint(graph, cache_type);
        // The backend gives the size of each pool's page, of which each node has its part.
        let width_of_pool = |windowed: bool| -> usize {
            let shapes = graph.attentions().filter(|shape| shape.window.is_some() == windowed);
            shapes.map(|shape| shape.kv_heads * shape.head_dim).sum()
        };
        let element_bytes = [(footprint.page, false), (footprint.window_page, true)]
            .map(|(page, windowed)| page as f64 / (PAGE_POSITIONS * width_of_pool(windowed)) as f64);
        let attend = |shape: Attention| {
            let seen = (depth + rows - shape.first_seen(depth)) * shape.kv_heads * shape.head_dim;
            let pairs: usize = (depth..depth + rows).map(|row| row + 1 - shape.first_seen(row)).sum();
            Self {
                bytes: seen as f64 * element_bytes[usize::from(shape.window.is_some())],
                operations: 4.0 * (shape.heads * shape.head_dim) as f64 * pairs as f64,
            }
        };
        let attention: Self = graph.values().filter_map(|(value, _)| graph.attention_shape(value)).map(attend).sum();
        // Each element of a state meets a key twice and a query once.
        let elements: usize = graph.delta_nets().map(|shape| shape.value_width() * shape.key_dim).sum();
        let state = Self { bytes: 2.0 * footprint.state as f64, operations: 6.0 * (elements * rows) as f64 };
        (attention + state).times(sequences as f64)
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
