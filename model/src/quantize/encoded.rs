//! Tensors that are encoded as they are read.

use castiron_graph::{Bytes, WeightType};

use super::importance::Importance;
use crate::tensor::Tensor;

/// As many as stay in the first-level cache, and a multiple of what encoders take at once.
const WEIGHTS: usize = 2048;

/// A float tensor in another type, whose blocks its rows must fill. With no `importance`, all columns count alike.
pub(super) fn encoded(name: &str, tensor: Tensor, target: WeightType, importance: Option<Importance>) -> Tensor {
    let (name, stored, source) = (name.to_owned(), tensor.weight_type, tensor.bytes.clone());
    let (block, width) = (target.block_len() * stored.block_bytes(), tensor.shape.last().copied().unwrap_or(1));
    // Q8_0 is rounded plainly, so it is spared the pass over the matrix.
    let importance = importance.filter(|_| target != WeightType::Q8_0);
    let size = source.len() / block * target.block_bytes();
    let bytes = Bytes::deferred(size, target.block_bytes(), vec![source.clone()], move |first, out| {
        let floats = source.read(first * block..(first + out.len() / target.block_bytes()) * block)?;
        let parts = out.chunks_mut(WEIGHTS / target.block_len() * target.block_bytes());
        let places = (first * target.block_len()..).step_by(WEIGHTS);
        let (mut values, mut factors) = ([0.0; WEIGHTS], [1.0; WEIGHTS]);
        for ((floats, out), place) in floats.chunks(WEIGHTS * stored.block_bytes()).zip(parts).zip(places) {
            let len = floats.len() / stored.block_bytes();
            let (values, factors) = (&mut values[..len], &mut factors[..len]);
            stored.decode(floats, values);
            if let Some(importance) = &importance {
                importance.fill(place, factors);
            }
            target.encode_by_importance(values, factors, out).map_err(|mut error| {
                let mut row = 0;
                if let castiron_quant::Error::Range { index, .. } = &mut error {
                    (row, *index) = ((place + *index) / width, (place + *index) % width);
                }
                castiron_graph::Error::Weights(format!("cannot quantize {name}, row {row}: {error}"))
            })?;
        }
        Ok(())
    });
    Tensor { weight_type: target, bytes, ..tensor }
}
