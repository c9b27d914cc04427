//! Which type each float matrix is given, at load and in a new file alike.
//!
//! The mixes are those that GGUF files of the same names have, so that a name keeps its size.

use castiron_graph::{WeightType, WeightType::*};

use super::{encoded::encoded, importance::Importance};
use crate::{
    Error, Result,
    config::{Config, LayerKind},
    tensor::Tensor,
};

/// Each mix's usual type, its name, and its `general.file_type`.
const MIXES: [(WeightType, &str, u32); 6] = [
    (Q8_0, "Q8_0", 7),
    (Q6_K, "Q6_K", 18),
    (Q5_K, "Q5_K_M", 17),
    (Q4_K, "Q4_K_M", 15),
    (Q4_0, "Q4_0", 2),
    (IQ4_XS, "IQ4_XS", 30),
];

/// Small matrices whose errors would choose other experts, or build up in a recurrent state.
const DELICATE: [&str; 7] = [
    "ffn_gate_inp",
    "ffn_gate_inp_shexp",
    "ssm_conv1d",
    "ssm_alpha",
    "ssm_beta",
    "ssm_beta_alpha",
    "per_layer_model_proj",
];

/// The usual type of the mix that has this name, in either case: the value for [`LoadOptions`](crate::LoadOptions).
pub fn mix_named(name: &str) -> Result<WeightType> {
    let found =
        MIXES.iter().find(|(usual, mix, _)| [mix, usual.name()].iter().any(|each| each.eq_ignore_ascii_case(name)));
    found.map(|mix| mix.0).ok_or_else(|| no_such_mix(name))
}

fn no_such_mix(name: &str) -> Error {
    Error::Options(format!("cannot quantize to {name}; use one of {}", MIXES.map(|mix| mix.1).join(", ")))
}

#[derive(Clone, Copy)]
pub(crate) struct Recipe {
    /// `None` leaves every matrix as it is.
    usual: Option<WeightType>,
    layers: usize,
    /// Whether four or more heads share their values, whose matrices are then small and count for much.
    shares_values: bool,
}

impl Recipe {
    pub fn new(usual: Option<WeightType>, config: &Config) -> Result<Self> {
        usual.map(|usual| mix_named(usual.name())).transpose()?;
        let attention = config.layers.iter().find(|layer| layer.kind != LayerKind::DeltaNet);
        let shares_values = attention.is_some_and(|layer| layer.heads >= 4 * layer.kv_heads);
        Ok(Self { usual, layers: config.layers.len(), shares_values })
    }

    /// GGUF's number for the mix, or for F32 if there is none.
    pub fn file_type(&self) -> u32 {
        MIXES.iter().find(|mix| Some(mix.0) == self.usual).map_or(0, |mix| mix.2)
    }

    /// The matrix in its type, which is encoded as it is read. Nothing is quantized twice.
    ///
    /// Its rows are some or all of `whole`, whose GGUF name without `.weight` is `role`. A tied embedding's role is
    /// `output`. `name` is for errors.
    pub fn apply(&self, role: &str, whole: &Tensor, name: &str, tensor: Tensor) -> Tensor {
        let inputs = tensor.shape.last().copied().unwrap_or(1);
        match self.choose(role, inputs) {
            Some(target) if matches!(tensor.weight_type, F32 | F16 | BF16) => {
                // A table's rows are looked up, so no activation weighs on its columns.
                let importance = Importance::of(whole).filter(|_| !role.ends_with("token_embd"));
                encoded(name, tensor, target, importance)
            }
            _ => tensor,
        }
    }

    fn choose(&self, role: &str, inputs: usize) -> Option<WeightType> {
        let (layer, part) = role.strip_prefix("blk.").and_then(|rest| rest.split_once('.')).unwrap_or(("", role));
        let (usual, layer) = (self.usual.filter(|_| !DELICATE.contains(&part))?, layer.parse().unwrap_or(0));
        let (is_value, is_down) = (matches!(part, "attn_v" | "attn_qkv"), part.starts_with("ffn_down"));
        let eighth = self.layers / 8;
        let is_favoured = layer < eighth || layer >= self.layers * 7 / 8 || (layer - eighth) % 3 == 2;
        let wanted = match usual {
            Q8_0 => Q8_0,
            // The head's errors reach the logits undiluted.
            _ if part == "output" => Q6_K,
            Q4_K | Q5_K if (is_value || is_down) && is_favoured => Q6_K,
            IQ4_XS if is_value && self.shares_values || is_down && layer < eighth => Q5_K,
            _ => usual,
        };
        let in_blocks_of_32 = match wanted {
            Q6_K => Q8_0,
            Q5_K => Q5_1,
            Q4_K => Q5_0,
            IQ4_XS => IQ4_NL,
            _ => wanted,
        };
        [wanted, in_blocks_of_32].into_iter().find(|each| inputs.is_multiple_of(each.block_len()))
    }
}
