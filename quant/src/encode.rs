//! Round-to-nearest encoders, which give the same bytes as ggml's reference ones.

use half::{bf16, f16};

use crate::{Error, Result, WeightType};

/// Encodes whole blocks, or gives the place of a weight that the type cannot hold.
type Encoder = fn(&[f32], &mut [u8]) -> Result<(), usize>;

impl WeightType {
    /// Whether [`encode`](Self::encode) writes this type.
    pub fn can_encode(self) -> bool {
        self.encoder().is_some()
    }

    /// Encodes `values`, which must be whole blocks, into `out`, which must be exactly their size.
    ///
    /// A value that is NaN, infinite or beyond the type's range is an error, and leaves `out` partly written.
    pub fn encode(self, values: &[f32], out: &mut [u8]) -> Result<()> {
        let encoder = self.encoder().ok_or(Error::NoEncoder(self))?;
        if self.row_bytes(values.len()) != Some(out.len()) {
            return Err(Error::Size { weight_type: self, weights: values.len(), bytes: out.len() });
        }
        encoder(values, out).map_err(|index| Error::Range { weight_type: self, index, value: values[index] })
    }

    fn encoder(self) -> Option<Encoder> {
        Some(match self {
            Self::F32 => |values, out| blocks(values, out, |&[x]| x.is_finite().then(|| x.to_le_bytes())),
            Self::F16 => |values, out| blocks(values, out, |&[x]| finite_f16(x)),
            Self::BF16 => |values, out| blocks(values, out, |&[x]| finite_bf16(x)),
            Self::Q4_0 => |values, out| blocks(values, out, q4_0),
            Self::Q8_0 => |values, out| blocks(values, out, q8_0),
            _ => return None,
        })
    }
}

fn blocks<const LEN: usize, const BYTES: usize>(
    values: &[f32],
    out: &mut [u8],
    encode: impl Fn(&[f32; LEN]) -> Option<[u8; BYTES]>,
) -> Result<(), usize> {
    for (index, (values, block)) in values.as_chunks().0.iter().zip(out.as_chunks_mut().0).enumerate() {
        *block = encode(values).ok_or_else(|| index * LEN + peak(values))?;
    }
    Ok(())
}

/// The largest weight becomes -8, the end of the range that reaches further.
fn q4_0(values: &[f32; 32]) -> Option<[u8; 18]> {
    // Adding zero turns -0.0 into 0.0, so that all blocks of zeros have the same bytes.
    let scale = (values[peak(values)] + 0.0) / -8.0;
    let mut block = [0; 18];
    block[..2].copy_from_slice(&finite_f16(scale)?);
    let inverse = inverse(scale);
    let code = |value: f32| ((value * inverse + 8.5) as u8).min(15);
    for (i, byte) in block[2..].iter_mut().enumerate() {
        *byte = code(values[i]) | code(values[i + 16]) << 4;
    }
    Some(block)
}

/// The largest magnitude becomes 127.
fn q8_0(values: &[f32; 32]) -> Option<[u8; 34]> {
    let scale = values[peak(values)].abs() / 127.0;
    let mut block = [0; 34];
    block[..2].copy_from_slice(&finite_f16(scale)?);
    let inverse = inverse(scale);
    for (byte, value) in block[2..].iter_mut().zip(values) {
        *byte = round(value * inverse).cast_unsigned();
    }
    Some(block)
}

/// The place of the first weight of the largest magnitude. Magnitudes are compared as bits, so a NaN outranks all.
fn peak(values: &[f32]) -> usize {
    let magnitudes = || values.iter().map(|value| value.abs().to_bits());
    let largest = magnitudes().max();
    magnitudes().position(|magnitude| Some(magnitude) == largest).unwrap_or(0)
}

/// Zero where `1 / scale` overflows. Such a scale is zero as an f16, so the codes do not matter.
fn inverse(scale: f32) -> f32 {
    Some(scale.recip()).filter(|inverse| inverse.is_finite()).unwrap_or(0.0)
}

/// `f32::round`, which on baseline x86-64 is a library call for every weight.
fn round(x: f32) -> i8 {
    (x + 0.5f32.next_down().copysign(x)) as i8
}

fn finite_f16(x: f32) -> Option<[u8; 2]> {
    Some(f16::from_f32(x)).filter(|x| x.is_finite()).map(f16::to_le_bytes)
}

fn finite_bf16(x: f32) -> Option<[u8; 2]> {
    Some(bf16::from_f32(x)).filter(|x| x.is_finite()).map(bf16::to_le_bytes)
}

#[cfg(test)]
mod tests {
    #[test]
    fn round_agrees_with_the_library_around_every_tie() {
        for tie in (-127..127).map(|whole| whole as f32 + 0.5) {
            for x in [tie.next_down(), tie, tie.next_up()] {
                assert_eq!(super::round(x), x.round() as i8, "{x}");
            }
        }
    }
}
