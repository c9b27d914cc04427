//! Quantizing float matrices as they load.

use castiron_graph::{Bytes, Weight, WeightType};
use rayon::prelude::*;

use crate::{Error, Result};

/// The types that float matrices are given. `None` leaves them as they are.
#[derive(Clone, Copy)]
pub(crate) struct Recipe {
    pub usual: Option<WeightType>,
    /// The head's errors reach the logits undiluted, so it keeps eight bits.
    pub head: Option<WeightType>,
}

impl Recipe {
    pub fn new(target: Option<WeightType>) -> Result<Self> {
        match target {
            None | Some(WeightType::Q8_0 | WeightType::Q4_0) => {
                Ok(Self { usual: target, head: target.map(|_| WeightType::Q8_0) })
            }
            Some(other) => Err(Error::Options(format!("cannot quantize to {other}; use Q8_0 or Q4_0"))),
        }
    }
}

/// Encodes a float matrix in `target`, if its rows fill whole blocks. Nothing is quantized twice.
pub(crate) fn quantize(weight: Weight, target: WeightType) -> Result<Weight> {
    let (name, stored, outputs, inputs) = (weight.name(), weight.weight_type(), weight.outputs(), weight.inputs());
    let (WeightType::F32 | WeightType::F16 | WeightType::BF16, Some(row_bytes)) = (stored, target.row_bytes(inputs))
    else {
        return Ok(weight);
    };
    let mut blocks = vec![0; outputs * row_bytes];
    blocks.par_chunks_mut(row_bytes).enumerate().try_for_each_init(
        || vec![0.0; inputs],
        |values, (row, encoded)| {
            stored.decode(weight.rows(row..row + 1), values);
            let failure = |error| Error::Options(format!("cannot quantize {name}, row {row}: {error}"));
            target.encode(values, encoded).map_err(failure)
        },
    )?;
    Ok(Weight::new(name, target, outputs, inputs, Bytes::new(blocks))?)
}
