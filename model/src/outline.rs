//! Stand-ins for a model's matrices, from which its graph is built without reading or converting any.

use castiron_graph::Bytes;

use crate::tensor::{Tensor, Tensors};

/// The tensors with zeros for each matrix. All share one allocation, whose pages cost nothing until they are written.
pub(crate) fn hollow(tensors: &Tensors) -> Tensors {
    let zeros = Bytes::new(vec![0; tensors.values().map(Tensor::size).max().unwrap_or(0)]);
    let stand_in = |tensor: &Tensor| match zeros.slice(0..tensor.size()) {
        Some(bytes) if tensor.shape.len() > 1 => Tensor::new(tensor.weight_type, tensor.shape.clone(), bytes),
        _ => tensor.clone(),
    };
    tensors.iter().map(|(name, tensor)| (name.clone(), stand_in(tensor))).collect()
}
