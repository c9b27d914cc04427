//! Lays a library's codes and scales out as blocks.

use std::sync::Arc;

use castiron_graph::WeightType;
use castiron_quant::{Scaling, codebook::E2M1_DOUBLED};
use rayon::prelude::*;

use super::matrix::{Code, Matrix, scale_at};
use crate::{Error, Result, files, tensor::Blocks};

/// The rows of one task: enough to use whole cache lines of a transposed matrix.
const BAND: usize = 64;

impl Matrix {
    /// Runs on the current rayon pool. The file's pages are released, so a model is not held twice.
    pub fn convert(&self) -> Result<Blocks> {
        let (weight_type, columns) = (self.weight_type(), self.column_order()?);
        if weight_type == WeightType::F8_E4M3 {
            return Ok(Blocks { bytes: self.codes.clone(), scale: self.factor * scale_at(&self.scales, 0), columns });
        }
        let gain =
            if matches!(weight_type, WeightType::Q4_0 | WeightType::Q8_0) { self.gain_to_fit_f16() } else { 1.0 };
        let row_bytes = self.sizes.inputs / weight_type.block_len() * weight_type.block_bytes();
        let bytes = files::fill(self.sizes.matrices() * self.sizes.outputs * row_bytes, |blocks| {
            blocks.par_chunks_mut(BAND * row_bytes).enumerate().try_for_each(|(band, blocks)| {
                let (first, mut ordered, mut scalings) = (band * BAND, Vec::new(), Vec::new());
                self.for_each_row(first..first + blocks.len() / row_bytes, |row, codes| {
                    if let Some(columns) = &columns {
                        ordered.clear();
                        ordered.extend(columns.iter().map(|&column| codes[column as usize]));
                    }
                    let codes = if columns.is_some() { &ordered } else { codes };
                    let out = &mut blocks[(row - first) * row_bytes..][..row_bytes];
                    if weight_type == WeightType::F32 {
                        self.expand(row, codes, out);
                        return Ok(());
                    }
                    self.scalings(row, weight_type, gain, &mut scalings);
                    weight_type.assemble(codes, &scalings, out).map_err(|error| {
                        self.malformed(format!("row {row} does not suit quantization_config, for {error}"))
                    })
                })
            })
        })?;
        files::release(&self.codes);
        files::release(&self.scales.bytes);
        Ok(Blocks { bytes, scale: self.factor / gain, columns })
    }

    /// A row's scales and zeros, repeated wherever a group is several blocks.
    fn scalings(&self, row: usize, weight_type: WeightType, gain: f32, scalings: &mut Vec<Scaling>) {
        let repeats = self.group[1] / weight_type.scaling_len();
        scalings.clear();
        for (group, index) in self.scale_indices(row).enumerate() {
            let scaling = match self.code {
                Code::E2M1 => Scaling::Byte(self.scales.bytes[index]),
                _ => {
                    Scaling::Linear { scale: scale_at(&self.scales, index) * gain, zero: self.zero(row, group, index) }
                }
            };
            scalings.extend(std::iter::repeat_n(scaling, repeats));
        }
        scalings.truncate(self.sizes.inputs / weight_type.scaling_len());
    }

    /// Writes a row as F32.
    fn expand(&self, row: usize, codes: &[u8], out: &mut [u8]) {
        let mut values: Vec<f32> = codes.iter().map(|&code| code.into()).collect();
        match self.code {
            Code::Integer(_) => {}
            Code::E4M3 => WeightType::F8_E4M3.decode(codes, &mut values),
            Code::E2M1 => values.iter_mut().for_each(|code| *code = f32::from(E2M1_DOUBLED[*code as usize]) / 2.0),
        }
        for (group, (values, index)) in values.chunks_mut(self.group[1]).zip(self.scale_indices(row)).enumerate() {
            let (scale, zero) = (scale_at(&self.scales, index), f32::from(self.zero(row, group, index)));
            values.iter_mut().for_each(|value| *value = scale * (*value - zero));
        }
        out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, value)| *out = value.to_le_bytes());
    }

    /// The power of two that takes the largest scale to the top binade of f16. Every f16 scale stays exact, and so does
    /// a bf16 within 32 binades of the largest.
    fn gain_to_fit_f16(&self) -> f32 {
        let magnitudes = (0..self.scales.len()).into_par_iter().map(|index| scale_at(&self.scales, index).abs());
        let largest = magnitudes.map(f32::to_bits).max().unwrap_or(0);
        2f32.powi((15 + 127 - (largest >> 23) as i32).min(60))
    }

    /// The order in which each group's columns are neighbours, unless they are already.
    fn column_order(&self) -> Result<Option<Arc<[u32]>>> {
        let Some(groups) = &self.column_groups else { return Ok(None) };
        let groups: Vec<i32> = groups.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes)).collect();
        // compressed-tensors' mark for an order that was never chosen.
        if groups.iter().all(|&group| group == -1) {
            return Ok(None);
        }
        let mut columns: Vec<u32> = (0..groups.len() as u32).collect();
        columns.sort_by_key(|&column| groups[column as usize]);
        let size = self.group[1];
        if columns.iter().enumerate().any(|(place, &column)| groups[column as usize] != (place / size) as i32) {
            return Err(self.malformed(format!("its g_idx does not make groups of {size}")));
        }
        Ok((!groups.is_sorted()).then(|| columns.into()))
    }

    fn malformed(&self, problem: String) -> Error {
        Error::malformed(&self.folder, format!("{}: {problem}", self.name))
    }
}
