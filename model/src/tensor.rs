//! Tensors as files store them.

use std::collections::BTreeMap;

use castiron_graph::{Bytes, WeightType};

/// A model's tensors, under the names that its format gives them.
pub(crate) type Tensors = BTreeMap<String, Tensor>;

/// A view into a mapped file. Its reader has checked that the bytes are whole rows of this shape and type.
pub(crate) struct Tensor {
    pub weight_type: WeightType,
    /// The outermost dimension first.
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

impl Tensor {
    pub fn decode(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.weight_type.decode(&self.bytes, &mut values);
        values
    }
}
