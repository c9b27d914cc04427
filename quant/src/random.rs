//! Random weights for tests and benchmarks, made without an encoder.

use half::{bf16, f16};

use crate::{WeightType, formats::Scales};

/// The size of a trained model's weights.
const RMS: f32 = 0.02;

/// Enough weights to measure a type's spread within a few percent.
const SAMPLE: usize = 16_384;

impl WeightType {
    /// The blocks of `weights` random weights, rounded up to a whole block. They are finite and centred, with an rms
    /// near 0.02, and depend on the arguments alone.
    ///
    /// Codes and integer scales are uniform over all their values, and f16 scales take both signs. NVFP4 and F8_E4M3
    /// reach this rms with only their smallest floats; [`random_blocks_and_scale`](Self::random_blocks_and_scale)
    /// uses them all.
    pub fn random_blocks(self, weights: usize, seed: u64) -> Vec<u8> {
        match self.format().scales {
            Scales::None => self.random_floats(weights, seed),
            Scales::E8M0 => self.noise(weights, seed, |block, bits| block[0] = 117 + (bits % 5) as u8),
            Scales::E4M3 => self.noise(weights, seed, |block, _| block[..4].iter_mut().for_each(|scale| *scale %= 7)),
            Scales::F32 | Scales::F32AndZero { .. } => {
                let typical = RMS / self.rms(&self.noise(SAMPLE, 0, |block, bits| self.mend_group(block, 1.0, bits)));
                self.noise(weights, seed, |block, bits| self.mend_group(block, typical, bits))
            }
            scales @ (Scales::F16(_) | Scales::F16Pair(_) | Scales::F16Scattered(_)) => {
                let (scale, offset_scale) = self.typical_scales(scales);
                self.noise(weights, seed, |block, bits| {
                    let sign = if bits >> 63 == 1 { -1.0 } else { 1.0 };
                    let vary = |bits: u64| sign * (0.75 + unit(bits) / 2.0);
                    write_scales(block, scales, scale * vary(bits), offset_scale * vary(bits >> 24));
                })
            }
        }
    }

    /// Random blocks, and the factor on the whole tensor that brings their rms near 0.02.
    ///
    /// NVFP4 and F8_E4M3 have such a factor in real files, and here take every finite value of their 8-bit floats.
    /// Other types give their [`random_blocks`](Self::random_blocks) and 1.
    pub fn random_blocks_and_scale(self, weights: usize, seed: u64) -> (Vec<u8>, f32) {
        let finite: fn(&mut [u8], u64) = match self {
            Self::NVFP4 => |block, _| block[..4].iter_mut().for_each(|scale| *scale %= 0x7f),
            Self::F8_E4M3 => |block, bits| block[0] = (block[0] & 0x80) | (bits % 0x7f) as u8,
            _ => return (self.random_blocks(weights, seed), 1.0),
        };
        (self.noise(weights, seed, finite), RMS / self.rms(&self.noise(SAMPLE, 0, finite)))
    }

    /// Gives a block an f32 scale of either sign near `scale`, and a zero near the middle or floats that are finite.
    fn mend_group(self, block: &mut [u8], scale: f32, bits: u64) {
        let scale = if bits >> 63 == 1 { -scale } else { scale } * (0.75 + unit(bits) / 2.0);
        block[..4].copy_from_slice(&scale.to_le_bytes());
        match self.format().scales {
            Scales::F32AndZero { bits: width } => block[4] = (6 << (width - 4)) + (block[4] >> (10 - width)),
            _ => block[4..].iter_mut().filter(|code| **code & 0x7f == 0x7f).for_each(|code| *code -= 1),
        }
    }

    fn random_floats(self, weights: usize, seed: u64) -> Vec<u8> {
        // The difference of two uniform numbers has a variance of 1/6.
        let weight = |bits: u64| (unit(bits) - unit(bits >> 24)) * (RMS * 6f32.sqrt());
        match self {
            Self::F32 => numbers(weights, seed, |bits| weight(bits).to_le_bytes()),
            Self::F16 => numbers(weights, seed, |bits| f16::from_f32(weight(bits)).to_le_bytes()),
            Self::BF16 => numbers(weights, seed, |bits| bf16::from_f32(weight(bits)).to_le_bytes()),
            // The smallest E4M3 floats are nearly their own bits over 512.
            _ => numbers(weights, seed, |bits| [(weight(bits).abs() * 512.0) as u8 | (bits >> 56) as u8 & 0x80]),
        }
    }

    /// The f16 scales under which uniform codes are centred and have the right rms.
    fn typical_scales(self, scales: Scales) -> (f32, f32) {
        let sample = |offset_scale| self.noise(SAMPLE, 0, |block, _| write_scales(block, scales, 1.0, offset_scale));
        let sum = |offset_scale| self.decode_sample(&sample(offset_scale)).iter().sum::<f32>();
        let products = sum(0.0);
        let offsets = sum(1.0) - products;
        let centring = if offsets == 0.0 { 0.0 } else { -products / offsets };
        let scale = RMS / self.rms(&sample(centring));
        (scale, scale * centring)
    }

    fn rms(self, sample: &[u8]) -> f32 {
        (self.decode_sample(sample).iter().map(|weight| weight * weight).sum::<f32>() / SAMPLE as f32).sqrt()
    }

    fn decode_sample(self, sample: &[u8]) -> Vec<f32> {
        let mut weights = vec![0.0; SAMPLE];
        self.decode(sample, &mut weights);
        weights
    }

    /// Blocks of uniform bytes, each then handed to `mend` with 64 more random bits.
    fn noise(self, weights: usize, seed: u64, mend: impl Fn(&mut [u8], u64)) -> Vec<u8> {
        let bytes = weights.div_ceil(self.block_len()) * self.block_bytes();
        let mut blocks = numbers(bytes.div_ceil(8), seed, u64::to_le_bytes);
        blocks.truncate(bytes);
        blocks.chunks_exact_mut(self.block_bytes()).zip(random_bits(!seed)).for_each(|(block, bits)| mend(block, bits));
        blocks
    }
}

fn write_scales(block: &mut [u8], scales: Scales, scale: f32, offset_scale: f32) {
    let mut write = |at: usize, value| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    match scales {
        Scales::F16(at) => write(at, scale),
        Scales::F16Pair(at) => {
            write(at, scale);
            write(at + 2, offset_scale);
        }
        Scales::F16Scattered(at) => {
            let bits = f16::from_f32(scale).to_bits();
            for (i, byte) in block[at + 1..].iter_mut().step_by(2).enumerate() {
                *byte = *byte & 15 | ((bits >> (4 * i)) as u8) << 4;
            }
        }
        Scales::None | Scales::E8M0 | Scales::E4M3 | Scales::F32 | Scales::F32AndZero { .. } => {}
    }
}

/// The bytes of `count` numbers, each made from 64 random bits.
fn numbers<const BYTES: usize>(count: usize, seed: u64, number: impl Fn(u64) -> [u8; BYTES]) -> Vec<u8> {
    let mut numbers = vec![[0; BYTES]; count];
    numbers.iter_mut().zip(random_bits(seed)).for_each(|(out, bits)| *out = number(bits));
    numbers.into_flattened()
}

/// A number in [0, 1), from the low 24 bits.
fn unit(bits: u64) -> f32 {
    (bits as i32 & 0xff_ffff) as f32 / (1 << 24) as f32
}

/// SplitMix64.
fn random_bits(mut state: u64) -> impl Iterator<Item = u64> {
    std::iter::repeat_with(move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    })
}
