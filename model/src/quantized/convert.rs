//! Lays a library's codes and scales out as blocks.

use std::sync::Arc;

use castiron_graph::{Bytes, WeightType};
use castiron_quant::{Scaling, codebook::E2M1_DOUBLED};
use safetensors::Dtype;

use super::matrix::{Code, Matrix, scale_at};
use crate::{Error, Result, tensor::Tensor};

/// The rows that are converted together: enough to use whole cache lines of a transposed matrix.
const BAND: usize = 64;

/// The factor under which bf16 scales are kept as f16. All from 2^-27 to 64 are exact.
const BF16_GAIN: f32 = 1024.0;

impl Matrix {
    /// Reads only the order of its columns. Rows are converted when they are read.
    pub fn into_tensor(self) -> Result<Tensor> {
        let (weight_type, shape, columns) = (self.weight_type(), self.shape(), self.column_order()?);
        if weight_type == WeightType::F8_E4M3 {
            let scale = self.factor * scale_at(&self.scales, 0);
            return Ok(Tensor { weight_type, shape, bytes: self.codes, scale, columns });
        }
        let narrows = weight_type == WeightType::Q4_0 && self.scales.dtype == Dtype::BF16;
        let gain = if narrows { BF16_GAIN } else { 1.0 };
        let (scale, order) = (self.factor / gain, columns.clone());
        let (size, row_bytes) = (self.sizes.matrices() * self.sizes.outputs * self.row_bytes(), self.row_bytes());
        let sources = vec![self.codes.clone(), self.scales.bytes.clone()];
        let bytes = Bytes::deferred(size, row_bytes, sources, move |first, blocks| {
            let mut bands = blocks.chunks_mut(BAND * row_bytes).zip((first..).step_by(BAND));
            bands.try_for_each(|(blocks, first)| self.convert(first, order.as_deref(), gain, blocks))
        });
        Ok(Tensor { weight_type, shape, bytes, scale, columns })
    }

    fn row_bytes(&self) -> usize {
        self.sizes.inputs / self.weight_type().block_len() * self.weight_type().block_bytes()
    }

    /// Fills `blocks` with rows from `first` on.
    fn convert(&self, first: usize, order: Option<&[u32]>, gain: f32, blocks: &mut [u8]) -> castiron_graph::Result<()> {
        let (weight_type, row_bytes) = (self.weight_type(), self.row_bytes());
        let (mut ordered, mut scalings) = (Vec::new(), Vec::new());
        self.for_each_row(first..first + blocks.len() / row_bytes, |row, codes| {
            ordered.clear();
            ordered.extend(order.unwrap_or_default().iter().map(|&column| codes[column as usize]));
            let codes = if order.is_some() { &ordered } else { codes };
            let out = &mut blocks[(row - first) * row_bytes..][..row_bytes];
            if weight_type == WeightType::F32 {
                self.expand(row, codes, out);
                return Ok(());
            }
            self.scalings(row, weight_type, gain, &mut scalings);
            weight_type.assemble(codes, &scalings, out).map_err(|error| {
                let problem = format!("row {row} does not suit quantization_config, for {error}");
                castiron_graph::Error::Weights(self.malformed(problem).to_string())
            })
        })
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
