//! From a model with float matrices to a quantized GGUF file.

use std::path::Path;

use castiron_graph::WeightType::{BF16, F16, F32, MXFP4};

use super::{Recipe, encoded::encoded};
use crate::{
    Error, Result,
    architectures::Export,
    gguf::{Field, Outgoing},
    tensor::Tensor,
};

/// Matrices that llama.cpp runs only in F32.
const IN_F32: [&str; 3] = ["ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d"];

/// The version of the block layouts.
const QUANTIZATION_VERSION: u32 = 2;

/// A file's contents, of which no matrix has been read yet.
pub(crate) struct QuantizedFile {
    pub metadata: Vec<(String, Field)>,
    pub tensors: Vec<Outgoing>,
}

impl QuantizedFile {
    /// `source` is for errors.
    pub fn new(source: &Path, Export { mut metadata, tensors }: Export, recipe: Recipe) -> Result<Self> {
        let own = [("general.quantization_version", QUANTIZATION_VERSION), ("general.file_type", recipe.file_type())];
        // Keys that describe the source's own files.
        metadata.retain(|(key, _)| {
            !key.starts_with("split.") && key != "general.alignment" && own.iter().all(|(own, _)| own != key)
        });
        metadata.extend(own.map(|(key, value)| (key.into(), value.into())));

        let tied = tensors.iter().all(|(name, _)| name != "output.weight");
        let outgoing = |(name, parts): (String, Vec<Tensor>)| {
            let role = if tied && name == "token_embd.weight" { "output.weight" } else { &name };
            let parts: Option<_> = parts.into_iter().map(|part| converted(&name, role, part, recipe)).collect();
            let parts = parts.ok_or_else(|| {
                Error::malformed(source, format!("{name} is quantized already; start from a model in F32, F16 or BF16"))
            })?;
            stacked(name.clone(), parts)
                .ok_or_else(|| Error::unsupported(source, format!("a mix of types within {name}")))
        };
        Ok(Self { metadata, tensors: tensors.into_iter().map(outgoing).collect::<Result<_>>()? })
    }
}

/// `None` if it is quantized already. MXFP4 is kept, since gpt-oss is published in no other type.
fn converted(name: &str, role: &str, tensor: Tensor, recipe: Recipe) -> Option<Tensor> {
    let is_matrix = |stem: &&str| tensor.shape.len() > 1 && !IN_F32.iter().any(|part| stem.ends_with(part));
    match (tensor.weight_type, role.strip_suffix(".weight").filter(is_matrix)) {
        (F32 | F16 | BF16, Some(role)) => Some(recipe.apply(role, &tensor, name, tensor.clone())),
        (F16 | BF16, None) => Some(encoded(name, tensor, F32, None)),
        (F32 | MXFP4, _) if tensor.scale == 1.0 && tensor.columns.is_none() => Some(tensor),
        _ => None,
    }
}

/// One tensor from its parts, or `None` if they differ in type. Experts' parts gain a dimension.
fn stacked(name: String, parts: Vec<Tensor>) -> Option<Outgoing> {
    let Tensor { weight_type, shape, .. } = parts.first()?.clone();
    let shape = if parts.len() > 1 { [vec![parts.len()], shape].concat() } else { shape };
    let parts = parts.into_iter().map(|part| (part.weight_type == weight_type).then_some(part.bytes));
    Some(Outgoing { name, weight_type, shape, parts: parts.collect::<Option<_>>()? })
}
