//! Blocks from codes and scales that were chosen elsewhere.

use std::fmt;

use crate::{
    Error, Result, WeightType,
    formats::{F16_MAX, after, after_f16, write_fields},
};

/// What turns a group's codes into weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    /// `scale * (code - zero)` for integer codes, and `scale * code` for E4M3 codes, whose zero is 0.
    Linear {
        /// Q4_0 rounds it to an f16.
        scale: f32,
        /// In Q4_0 it is 8.
        zero: u8,
    },
    /// The bits of an 8-bit scale on E2M1 codes: an exponent for 32 in MXFP4, or an E4M3 float for 16 in NVFP4.
    Byte(u8),
}

impl fmt::Display for Scaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Linear { scale, zero } => write!(f, "the scale {scale} with a zero point of {zero}"),
            Self::Byte(bits) => write!(f, "the scale {bits:#04x}"),
        }
    }
}

impl WeightType {
    /// The weights that share a [`Scaling`] in [`assemble`](Self::assemble).
    pub const fn scaling_len(self) -> usize {
        if matches!(self, Self::NVFP4) { 16 } else { self.block_len() }
    }

    /// Lays out unsigned codes, each in a byte of its own, as whole blocks in `out`.
    ///
    /// The type is Q4_0, MXFP4, NVFP4 or one that GGUF lacks. A scaling that it cannot hold is an error.
    pub fn assemble(self, codes: &[u8], scalings: &[Scaling], out: &mut [u8]) -> Result<()> {
        use WeightType::*;
        if self.row_bytes(codes.len()) != Some(out.len()) || scalings.len() * self.scaling_len() != codes.len() {
            return Err(Error::Size { weight_type: self, weights: codes.len(), bytes: out.len() });
        }
        let per_block = self.block_len() / self.scaling_len();
        let groups = codes.chunks_exact(self.scaling_len()).zip(scalings);
        for (index, (codes, &scaling)) in groups.enumerate() {
            let (block, place) = (&mut out[index / per_block * self.block_bytes()..], index % per_block);
            match (self, scaling) {
                (Q4_0, Scaling::Linear { scale, zero: 8 }) if scale.abs() <= F16_MAX => {
                    write_fields::<4, 16>(codes, after_f16(block, scale));
                }
                (U4_G32 | U4_G128, Scaling::Linear { scale, zero }) => {
                    write_fields::<4, 16>(codes, after(after(block, scale.to_le_bytes()), [zero]));
                }
                (U8_G32 | U8_G128, Scaling::Linear { scale, zero }) => {
                    write_fields::<8, 16>(codes, after(after(block, scale.to_le_bytes()), [zero]));
                }
                (F8_G32 | F8_G128, Scaling::Linear { scale, zero: 0 }) => {
                    write_fields::<8, 16>(codes, after(block, scale.to_le_bytes()));
                }
                (MXFP4, Scaling::Byte(exponent)) => write_fields::<4, 16>(codes, after(block, [exponent])),
                (NVFP4, Scaling::Byte(scale @ ..0x7f)) => {
                    block[place] = scale;
                    write_fields::<4, 8>(codes, &mut block[4 + 8 * place..]);
                }
                _ => return Err(Error::Scaling { weight_type: self, scaling }),
            }
        }
        Ok(())
    }
}
