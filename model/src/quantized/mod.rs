//! Quantized safetensors: GPTQ, AWQ, compressed-tensors, FP8, MXFP4 and NVFP4.
//!
//! Each library keeps a matrix as several tensors: codes, scales, zero points and more. Here they become one
//! tensor, whose blocks have the same codes and scales and are laid out as they are read.

mod convert;
mod libraries;
mod matrix;
mod scheme;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use self::{libraries::Parts, scheme::Scheme};
use crate::{
    Result,
    folder::{Folder, Stored},
    tensor::Tensors,
};

/// Endings of the tensors by which other engines quantize activations and the cache. Ours keep more bits.
const ACTIVATION_SETTINGS: [&str; 13] = [
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "input_scale_ub",
    "activation_scale",
    "output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
    ".k_zero_point",
    ".v_zero_point",
];

/// Takes the parts of each quantized matrix out of `stored`, and gives the matrices.
pub(crate) fn gather(folder: &Folder, stored: &mut BTreeMap<String, Stored>) -> Result<Tensors> {
    let Some(scheme) = Scheme::read(folder)? else { return Ok(Tensors::new()) };
    stored.retain(|name, _| !ACTIVATION_SETTINGS.iter().any(|ending| name.ends_with(ending)));
    let names: Vec<String> = stored.keys().cloned().collect();
    let (mut parts, mut tensors) = (Parts { folder: &folder.path, scheme: &scheme, stored }, Tensors::new());
    for name in names {
        if let Some(matrix) = parts.matrix_with_codes(&name)? {
            tensors.insert(matrix.name.clone(), matrix.into_tensor()?);
        }
    }
    Ok(tensors)
}
