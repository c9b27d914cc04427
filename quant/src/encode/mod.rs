//! Encoders. Floats and Q8_0 are rounded to the nearest; for the other types, the scales are searched for.

mod blocks;
mod columns;
mod lanes;
mod search;

use half::{bf16, f16};

pub use self::columns::Columns;
use self::{
    blocks::*,
    lanes::{LANES, widest},
    search::Batch,
};
use crate::{Error, Result, WeightType};

/// Encodes whole blocks, or gives the place of a weight that the type cannot hold.
type Encoder = fn(&[f32], &[f32], &mut [u8]) -> Result<(), usize>;

impl WeightType {
    /// Whether [`encode`](Self::encode) writes this type.
    pub fn can_encode(self) -> bool {
        self.encoder().is_some()
    }

    /// Encodes `values`, which must be whole blocks, into `out`, which must be exactly their size.
    ///
    /// A block's bytes depend on its own weights alone, and are the same on every processor. A value that is NaN,
    /// infinite or beyond the type's range is an error, and leaves `out` partly written.
    pub fn encode(self, values: &[f32], out: &mut [u8]) -> Result<()> {
        self.encode_by_importance(values, &[], out)
    }

    /// As [`encode`](Self::encode), with a positive factor on each value's squared error, such as
    /// [`Columns`] gives. `importance` is for whole blocks, and those beyond its end have factors of one.
    /// Floats and Q8_0 ignore it.
    pub fn encode_by_importance(self, values: &[f32], importance: &[f32], out: &mut [u8]) -> Result<()> {
        let encoder = self.encoder().ok_or(Error::NoEncoder(self))?;
        if self.row_bytes(values.len()) != Some(out.len()) {
            return Err(Error::Size { weight_type: self, weights: values.len(), bytes: out.len() });
        }
        encoder(values, importance, out).map_err(|index| Error::Range {
            weight_type: self,
            index,
            value: values[index],
        })
    }

    fn encoder(self) -> Option<Encoder> {
        Some(match self {
            Self::F32 => |values, _, out| floats(values, out, |x| x.is_finite().then(|| x.to_le_bytes())),
            Self::F16 => |values, _, out| floats(values, out, finite_f16),
            Self::BF16 => |values, _, out| floats(values, out, finite_bf16),
            Self::Q4_0 => searched::<Q4_0, 32>,
            Self::Q5_0 => searched::<Q5_0, 32>,
            Self::Q5_1 => searched::<Q5_1, 32>,
            Self::Q8_0 => |values, _, out| {
                widest(
                    #[inline(always)]
                    || eight_bits(values, out),
                )
            },
            Self::Q4_K => searched::<Q4_K, 32>,
            Self::Q5_K => searched::<Q5_K, 32>,
            Self::Q6_K => searched::<Q6_K, 16>,
            Self::IQ4_NL => searched::<IQ4_NL, 32>,
            Self::IQ4_XS => searched::<IQ4_XS, 32>,
            _ => return None,
        })
    }
}

fn floats<const BYTES: usize>(
    values: &[f32],
    out: &mut [u8],
    encode: impl Fn(f32) -> Option<[u8; BYTES]>,
) -> Result<(), usize> {
    for (index, (&value, bytes)) in values.iter().zip(out.as_chunks_mut().0).enumerate() {
        *bytes = encode(value).ok_or(index)?;
    }
    Ok(())
}

/// Q8_0, with each block's largest weight at 127. A search lowers the error, but not the perplexity.
#[inline(always)]
fn eight_bits(values: &[f32], out: &mut [u8]) -> Result<(), usize> {
    for (index, (weights, block)) in values.as_chunks::<32>().0.iter().zip(out.as_chunks_mut::<34>().0).enumerate() {
        let scale = f32::from_bits(weights.iter().fold(0, |most, weight| weight.abs().to_bits().max(most))) / 127.0;
        block[..2].copy_from_slice(&finite_f16(scale).ok_or_else(|| index * 32 + peak(weights))?);
        // A scale this small loses many bits in f16, so the codes follow what is stored.
        let scale = if scale < f16::MIN_POSITIVE.to_f32() { f16::from_f32(scale).to_f32() } else { scale };
        let gain = if scale > 0.0 { scale.recip() } else { 0.0 };
        // Adding 1.5 * 2^23 leaves a small whole number in the low bits, which vectorises where a cast does not.
        let code = |weight: f32| ((weight * gain).clamp(-127.0, 127.0).round() + 12_582_912.0).to_bits() as u8;
        block[2..].iter_mut().zip(weights).for_each(|(byte, &weight)| *byte = code(weight));
    }
    Ok(())
}

/// For a type that has a scale for each group of `LEN` weights.
fn searched<T: Encoding, const LEN: usize>(values: &[f32], importance: &[f32], out: &mut [u8]) -> Result<(), usize> {
    widest(
        #[inline(always)]
        || encode_batches::<T, LEN>(values, importance, out),
    )
}

#[inline(always)]
fn encode_batches<T: Encoding, const LEN: usize>(
    values: &[f32],
    importance: &[f32],
    out: &mut [u8],
) -> Result<(), usize> {
    let (block_len, block_bytes) = (T::TYPE.block_len(), T::TYPE.block_bytes());
    let batches = values.chunks(LANES * LEN).zip(out.chunks_mut(LANES * LEN / block_len * block_bytes));
    let mut codes = [[0; LEN]; LANES];
    for (index, (values, out)) in batches.enumerate() {
        let fit = Batch::<T, LEN>::new(values, importance.get(index * LANES * LEN..).unwrap_or_default())
            .fit()
            .ok_or_else(|| index * LANES * LEN + peak(values))?;
        fit.codes::<T, LEN>(values, &mut codes);
        for (place, block) in out.chunks_exact_mut(block_bytes).enumerate() {
            let codes = &codes.as_flattened()[place * block_len..][..block_len];
            T::write(codes, fit.of_block(place * block_len / LEN), block);
        }
    }
    Ok(())
}

/// The place of the first weight of the largest magnitude. Magnitudes are compared as bits, so a NaN outranks all.
fn peak(values: &[f32]) -> usize {
    let magnitudes = || values.iter().map(|value| value.abs().to_bits());
    let largest = magnitudes().max();
    magnitudes().position(|magnitude| Some(magnitude) == largest).unwrap_or(0)
}

fn finite_f16(x: f32) -> Option<[u8; 2]> {
    Some(f16::from_f32(x)).filter(|x| x.is_finite()).map(f16::to_le_bytes)
}

fn finite_bf16(x: f32) -> Option<[u8; 2]> {
    Some(bf16::from_f32(x)).filter(|x| x.is_finite()).map(bf16::to_le_bytes)
}
