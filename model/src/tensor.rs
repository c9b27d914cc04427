//! Tensors, in the layout of GGUF files whatever their source.

use std::{collections::BTreeMap, sync::Arc};

use castiron_graph::{Bytes, WeightType};

use crate::Result;

/// A model's tensors, under the names that its format gives them.
pub(crate) type Tensors = BTreeMap<String, Tensor>;

#[derive(Clone)]
pub(crate) struct Tensor {
    pub weight_type: WeightType,
    /// The outermost dimension first.
    pub shape: Vec<usize>,
    /// Whole rows of this shape and type: a view of a mapped file, or [deferred](Bytes::deferred).
    pub bytes: Bytes,
    /// The factor on every weight.
    pub scale: f32,
    /// If the columns are reordered, the input that each of them multiplies.
    pub columns: Option<Arc<[u32]>>,
}

impl Tensor {
    pub fn new(weight_type: WeightType, shape: Vec<usize>, bytes: Bytes) -> Self {
        Self { weight_type, shape, bytes, scale: 1.0, columns: None }
    }

    /// Its values, scaled and in their own order.
    pub fn decode(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.weight_type.decode(&self.bytes.read(0..self.bytes.len())?, &mut values);
        values.iter_mut().for_each(|value| *value *= self.scale);
        if let Some(columns) = &self.columns {
            for row in values.chunks_exact_mut(columns.len()) {
                let stored = row.to_vec();
                columns.iter().zip(stored).for_each(|(&column, value)| row[column as usize] = value);
            }
        }
        Ok(values)
    }
}

/// The part of a stored shape that the tensor's size vouches for. Beside a zero, any dimensions fit in a file.
pub(crate) fn proven(shape: Vec<usize>) -> Vec<usize> {
    if shape.contains(&0) { vec![0] } else { shape }
}
