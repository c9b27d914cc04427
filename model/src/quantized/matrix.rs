//! A quantized matrix as its library stored it, and how to read each part.

use std::{ops::Range, path::PathBuf};

use castiron_graph::{Bytes, WeightType};
use half::{bf16, f16};
use safetensors::Dtype;

use crate::folder::Stored;

/// `factor * scale * (code - zero)`, with a scale and a zero for each group. All sizes have been checked.
pub(super) struct Matrix {
    pub folder: PathBuf,
    pub name: String,
    pub sizes: Sizes,
    pub code: Code,
    pub codes: Bytes,
    pub packing: Packing,
    pub scales: Stored,
    /// The rows and columns under one scale. The last group of either may be short.
    pub group: [usize; 2],
    pub zeros: Zeros,
    pub factor: f32,
    /// The group of each column, as i32, where act-order may have scattered them.
    pub column_groups: Option<Bytes>,
}

pub(super) struct Sizes {
    /// The dimensions of a stack, whose matrices' rows are counted through.
    pub outer: Vec<usize>,
    pub outputs: usize,
    pub inputs: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Code {
    /// Unsigned, of 4 or 8 bits.
    Integer(usize),
    E4M3,
    E2M1,
}

/// How codes lie in the file. The first of a byte or word is in its lowest bits.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Packing {
    /// Row after row, with scales in the same order.
    Rows,
    /// The same, with an i8 for each code.
    SignedRows,
    /// `[inputs / codes in a word, outputs]` words, and `[groups, outputs]` scales.
    Gptq,
    /// `[inputs, outputs / 8]` words that hold even outputs and then odd ones, and `[groups, outputs]` scales.
    Awq,
}

pub(super) enum Zeros {
    /// The middle of the codes' range, or none for floats.
    Implied,
    /// `[groups, outputs / codes in a word]` words. One that is `lowered` had 1 taken from each field, with borrows.
    Across { words: Bytes, lowered: bool, symmetric: bool },
    /// `[outputs / codes in a word, groups]` words.
    Down(Bytes),
    /// An i8 for each scale.
    Signed(Bytes),
}

impl Sizes {
    pub fn matrices(&self) -> usize {
        self.outer.iter().product()
    }
}

impl Code {
    pub fn bits(self) -> usize {
        match self {
            Self::Integer(bits) => bits,
            Self::E4M3 => 8,
            Self::E2M1 => 4,
        }
    }
}

impl Matrix {
    pub fn shape(&self) -> Vec<usize> {
        [&self.sizes.outer[..], &[self.sizes.outputs, self.sizes.inputs]].concat()
    }

    /// The smallest type that holds it. F32 serves groups and rows that no block fits.
    pub fn weight_type(&self) -> WeightType {
        use WeightType::*;
        let symmetric = matches!(self.zeros, Zeros::Implied | Zeros::Across { symmetric: true, .. });
        let centred = symmetric && matches!(self.scales.dtype, Dtype::F16 | Dtype::BF16);
        let candidates: &[WeightType] = match (self.code, self.scales.dtype) {
            (Code::Integer(4), _) if centred => &[U4_G128, Q4_0],
            (Code::Integer(4), _) => &[U4_G128, U4_G32],
            // Not Q8_0, whose activations the CPU rounds about as coarsely as these weights.
            (Code::Integer(_), _) => &[U8_G128, U8_G32],
            (Code::E4M3, _) if self.scales.len() == 1 => &[F8_E4M3],
            (Code::E4M3, _) => &[F8_G128, F8_G32],
            (Code::E2M1, Dtype::U8 | Dtype::F8_E8M0) => &[MXFP4],
            (Code::E2M1, Dtype::F8_E4M3) => &[NVFP4],
            (Code::E2M1, _) => &[],
        };
        let fits = |each: &WeightType| {
            self.sizes.inputs.is_multiple_of(each.block_len()) && self.group[1].is_multiple_of(each.scaling_len())
        };
        candidates.iter().copied().find(fits).unwrap_or(F32)
    }

    /// Calls `visit` with each of these rows' codes, a byte for each.
    pub fn for_each_row<E>(
        &self,
        rows: Range<usize>,
        mut visit: impl FnMut(usize, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (Sizes { outputs, inputs, .. }, bits) = (&self.sizes, self.code.bits());
        let transposed = match self.packing {
            Packing::Rows | Packing::SignedRows => Vec::new(),
            Packing::Gptq => transpose(&self.codes, *outputs, rows.clone()),
            Packing::Awq => transpose(&self.codes, outputs / 8, rows.start / 8..rows.end.div_ceil(8)),
        };
        let row_bytes = self.codes.len() / (self.sizes.matrices() * outputs);
        let mut codes = vec![0; *inputs];
        for row in rows.clone() {
            match self.packing {
                Packing::Rows => unpack(&self.codes[row * row_bytes..], bits, &mut codes),
                Packing::SignedRows => {
                    let (signed, middle) = (&self.codes[row * row_bytes..], self.middle());
                    codes.iter_mut().zip(signed).for_each(|(code, signed)| *code = signed.wrapping_add(middle));
                }
                Packing::Gptq => unpack(&transposed.as_flattened()[(row - rows.start) * row_bytes..], bits, &mut codes),
                Packing::Awq => {
                    let (words, shift) = (&transposed[(row / 8 - rows.start / 8) * inputs..], 4 * awq_place(row));
                    for (code, &word) in codes.iter_mut().zip(words) {
                        *code = (u32::from_le_bytes(word) >> shift & 15) as u8;
                    }
                }
            }
            visit(row, &codes)?;
        }
        Ok(())
    }

    /// The groups in a row.
    pub fn groups(&self) -> usize {
        self.sizes.inputs.div_ceil(self.group[1])
    }

    /// The places among the scales of a row's groups.
    pub fn scale_indices(&self, row: usize) -> impl Iterator<Item = usize> + use<> {
        let (outputs, height) = (self.sizes.outputs, self.group[0]);
        let (first, step) = match self.packing {
            Packing::Gptq | Packing::Awq => (row, outputs),
            _ if self.scales.len() == 1 => (0, 0),
            _ => ((row / outputs * outputs.div_ceil(height) + row % outputs / height) * self.groups(), 1),
        };
        (0..self.groups()).map(move |group| first + group * step)
    }

    pub fn zero(&self, row: usize, group: usize, scale_index: usize) -> u8 {
        let (outputs, bits, per_word) = (self.sizes.outputs, self.code.bits(), 32 / self.code.bits());
        let (word, place) = match &self.zeros {
            Zeros::Implied => return self.middle(),
            Zeros::Signed(zeros) => return zeros[scale_index].wrapping_add(self.middle()),
            Zeros::Across { words, lowered, .. } => {
                let word = u32::from_le_bytes(element(words, group * outputs.div_ceil(per_word) + row / per_word));
                let ones = if *lowered { u32::MAX / ((1 << bits) - 1) } else { 0 };
                (word.wrapping_add(ones), if self.packing == Packing::Awq { awq_place(row) } else { row % per_word })
            }
            Zeros::Down(words) => {
                let line = row / outputs * outputs.div_ceil(per_word) + row % outputs / per_word;
                (u32::from_le_bytes(element(words, line * self.groups() + group)), row % outputs % per_word)
            }
        };
        (word >> (place * bits) & ((1 << bits) - 1)) as u8
    }

    fn middle(&self) -> u8 {
        if let Code::Integer(bits) = self.code { 1 << (bits - 1) } else { 0 }
    }
}

/// The types that [`scale_at`] reads.
pub(super) const SCALE_TYPES: &[Dtype] =
    &[Dtype::F32, Dtype::F16, Dtype::BF16, Dtype::F8_E4M3, Dtype::F8_E8M0, Dtype::U8];

pub(super) fn scale_at(scales: &Stored, index: usize) -> f32 {
    match scales.dtype {
        Dtype::F32 => f32::from_le_bytes(element(&scales.bytes, index)),
        Dtype::F16 => f16::from_le_bytes(element(&scales.bytes, index)).to_f32(),
        Dtype::BF16 => bf16::from_le_bytes(element(&scales.bytes, index)).to_f32(),
        Dtype::F8_E4M3 => {
            let mut scale = [0.0];
            WeightType::F8_E4M3.decode(&scales.bytes[index..=index], &mut scale);
            scale[0]
        }
        // An exponent alone. The lowest is subnormal in an f32.
        _ => f32::from_bits((u32::from(scales.bytes[index]) << 23).max(1 << 22)),
    }
}

pub(super) fn element<const SIZE: usize>(bytes: &[u8], index: usize) -> [u8; SIZE] {
    bytes.as_chunks().0[index]
}

fn awq_place(output: usize) -> usize {
    output % 2 * 4 + output % 8 / 2
}

/// Some columns of a matrix of words that is `width` wide, each as a row.
fn transpose(bytes: &[u8], width: usize, columns: Range<usize>) -> Vec<[u8; 4]> {
    /// A cache line of words. Their rows are often a power of two apart, and would evict each other if taken singly.
    const LINES: usize = 16;
    let words = bytes.as_chunks::<4>().0;
    let height = words.len() / width;
    let (mut transposed, mut band) = (vec![[0; 4]; columns.len() * height], Vec::new());
    for (index, lines) in words.chunks(LINES * width).enumerate() {
        band.clear();
        lines.chunks_exact(width).for_each(|line| band.extend_from_slice(&line[columns.clone()]));
        for (column, row) in transposed.chunks_exact_mut(height).enumerate() {
            let column = band.chunks_exact(columns.len()).map(|line| line[column]);
            row[index * LINES..].iter_mut().zip(column).for_each(|(to, word)| *to = word);
        }
    }
    transposed
}

fn unpack(bytes: &[u8], bits: usize, codes: &mut [u8]) {
    if bits == 8 {
        return codes.copy_from_slice(&bytes[..codes.len()]);
    }
    let (pairs, odd) = codes.as_chunks_mut();
    for (pair, &byte) in pairs.iter_mut().zip(bytes) {
        *pair = ((u16::from(byte) | u16::from(byte) << 4) & 0x0f0f).to_le_bytes();
    }
    odd.iter_mut().for_each(|code| *code = bytes[pairs.len()] & 15);
}
