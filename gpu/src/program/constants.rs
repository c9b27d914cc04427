//! The small vectors of a graph, gathered for one upload.

use std::{collections::HashMap, f64::consts::TAU, sync::Arc};

use castiron_graph::{Pairing, Rope};

use super::{ALIGNMENT, NormRef, RopeRef};
use crate::SPAN_COLUMNS;

/// Vectors one after another, each padded with zeros to whole spans.
#[derive(Default)]
pub(crate) struct Constants {
    pub(crate) bytes: Vec<u8>,
    /// By the address of the graph's own vector, so that one which layers share is stored once.
    offsets: HashMap<usize, usize>,
}

impl Constants {
    pub(crate) fn vector(&mut self, vector: &Arc<[f32]>) -> usize {
        self.place(vector.as_ptr().addr(), vector)
    }

    pub(crate) fn norm(&mut self, norm: &castiron_graph::Norm) -> NormRef {
        NormRef { gains: self.vector(&norm.gains), epsilon: norm.epsilon }
    }

    pub(crate) fn rope(&mut self, rope: &Rope) -> RopeRef {
        let fixed_point = |radians: &f64| ((radians / TAU).rem_euclid(1.0) * 2f64.powi(64)) as u64;
        let turns: Vec<u64> = rope.frequencies.iter().map(fixed_point).collect();
        let turns = self.place(rope.frequencies.as_ptr().addr(), &turns);
        RopeRef { turns, halves: rope.pairing == Pairing::Halves, head_dim: rope.head_dim }
    }

    fn place<T: bytemuck::Pod>(&mut self, key: usize, values: &[T]) -> usize {
        *self.offsets.entry(key).or_insert_with(|| {
            let offset = self.bytes.len();
            self.bytes.extend_from_slice(bytemuck::cast_slice(values));
            let padded = values.len().next_multiple_of(SPAN_COLUMNS) * size_of::<T>();
            self.bytes.resize(offset + padded.next_multiple_of(ALIGNMENT), 0);
            offset
        })
    }
}
