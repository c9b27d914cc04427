//! The small vectors of a graph, gathered for one upload.

use std::{collections::HashMap, sync::Arc};

use super::{ALIGNMENT, NormRef};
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

    /// The offset of the values, which are stored unless their `key`, the address that they came from, is known.
    pub(crate) fn place<T: bytemuck::Pod>(&mut self, key: usize, values: &[T]) -> usize {
        let offset = self.offsets.get(&key).copied().unwrap_or_else(|| self.append(values));
        self.offsets.insert(key, offset);
        offset
    }

    /// Stores values that were made for the device.
    pub(crate) fn append<T: bytemuck::Pod>(&mut self, values: &[T]) -> usize {
        let offset = self.bytes.len();
        self.bytes.extend_from_slice(bytemuck::cast_slice(values));
        let padded = values.len().next_multiple_of(SPAN_COLUMNS) * size_of::<T>();
        self.bytes.resize(offset + padded.next_multiple_of(ALIGNMENT), 0);
        offset
    }
}
