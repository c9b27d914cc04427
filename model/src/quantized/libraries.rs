//! Each library's names and shapes for the parts of a matrix.

use std::{collections::BTreeMap, path::Path};

use castiron_graph::Bytes;
use safetensors::Dtype;

use super::{
    matrix::{Code, Matrix, Packing, SCALE_TYPES, Sizes, Zeros, element, scale_at},
    scheme::{Method, Scheme},
};
use crate::{Error, Result, folder::Stored};

/// The tensors that no matrix has taken yet.
pub(super) struct Parts<'a> {
    pub folder: &'a Path,
    pub scheme: &'a Scheme,
    pub stored: &'a mut BTreeMap<String, Stored>,
}

impl Parts<'_> {
    /// Takes the parts of the matrix whose codes have this name, if they are codes.
    pub fn matrix_with_codes(&mut self, name: &str) -> Result<Option<Matrix>> {
        let Some(dtype) = self.stored.get(name).map(|stored| stored.dtype) else { return Ok(None) };
        let matrix = if let Some(layer) = name.strip_suffix(".qweight") {
            self.transposed(layer)
        } else if let Some(stack) = name.strip_suffix("_blocks") {
            self.mxfp4_stack(stack)
        } else if let Some(weight) = name.strip_suffix("_packed") {
            self.by_rows(name, weight)
        } else if matches!(dtype, Dtype::F8_E4M3 | Dtype::I8 | Dtype::U8) && self.scales_of(name).is_some() {
            self.by_rows(name, name)
        } else {
            return Ok(None);
        };
        matrix.map(Some)
    }

    /// GPTQ and AWQ.
    fn transposed(&mut self, layer: &str) -> Result<Matrix> {
        let order = format!("{layer}.g_idx");
        let (packing, lowered, symmetric) = match self.scheme.method {
            Method::Gptq { act_order: true, .. } if !self.stored.contains_key(&order) => {
                return Err(self.missing(&order));
            }
            Method::Gptq { lowered_zeros, symmetric, .. } => (Packing::Gptq, lowered_zeros, symmetric),
            Method::Awq => (Packing::Awq, false, false),
            _ => return Err(Error::unsupported(self.folder, format!("{layer}.qweight under this quant_method"))),
        };
        let codes = self.take(&format!("{layer}.qweight"), &[Dtype::I32])?;
        let zeros = self.take(&format!("{layer}.qzeros"), &[Dtype::I32])?;
        let scales = self.take(&format!("{layer}.scales"), SCALE_TYPES)?;
        let (&[lines, _], &[_, zero_words], &[groups, outputs]) =
            (&codes.shape[..], &zeros.shape[..], &scales.shape[..])
        else {
            return Err(Error::malformed(self.folder, format!("{layer}: qweight, qzeros and scales are not matrices")));
        };
        let bits = self.bits(&zeros, zero_words, outputs)?;
        self.expect_shape(&zeros, &[groups, zero_words])?;
        let inputs = if packing == Packing::Awq { lines } else { lines * (32 / bits) };
        if packing == Packing::Awq && (bits != 4 || !outputs.is_multiple_of(8)) {
            return Err(self.misshapen(&zeros));
        }
        self.expect_shape(&codes, &[lines, if packing == Packing::Awq { zero_words } else { outputs }])?;
        Ok(Matrix {
            group: self.group([outputs, inputs], [outputs, groups]).ok_or_else(|| self.misshapen(&scales))?,
            zeros: Zeros::Across { words: zeros.bytes, lowered, symmetric },
            column_groups: self.column_groups(&order, inputs)?,
            folder: self.folder.into(),
            name: format!("{layer}.weight"),
            sizes: Sizes { outer: Vec::new(), outputs, inputs },
            code: Code::Integer(bits),
            codes: codes.bytes,
            packing,
            scales,
            factor: 1.0,
        })
    }

    /// gpt-oss's experts: `[experts, outputs, blocks, 16]` bytes.
    fn mxfp4_stack(&mut self, stack: &str) -> Result<Matrix> {
        let codes = self.take(&format!("{stack}_blocks"), &[Dtype::U8])?;
        let scales = self.take(&format!("{stack}_scales"), &[Dtype::U8])?;
        self.expect_shape(&codes, &[&scales.shape[..], &[16]].concat())?;
        let [outer @ .., outputs, blocks] = &scales.shape[..] else { return Err(self.misshapen(&scales)) };
        let sizes = Sizes { outer: outer.into(), outputs: *outputs, inputs: 32 * blocks };
        self.scaled_rows(format!("{stack}.weight"), sizes, Code::E2M1, codes, scales)
    }

    /// compressed-tensors, FP8 and ModelOpt, which name each part after the `weight` that it replaces.
    fn by_rows(&mut self, name: &str, weight: &str) -> Result<Matrix> {
        let codes = self.take(name, &[Dtype::I32, Dtype::I8, Dtype::F8_E4M3, Dtype::U8])?;
        let scales = self.take(&self.scales_of(weight).unwrap_or_else(|| format!("{weight}_scale")), SCALE_TYPES)?;
        let [ref outer @ .., outputs, width] = codes.shape[..] else { return Err(self.misshapen(&codes)) };
        let (code, inputs) = match codes.dtype {
            Dtype::I32 => {
                let inputs = self.unpacked_width(&format!("{weight}_shape"))?;
                (Code::Integer(self.bits(&codes, width, inputs)?), inputs)
            }
            Dtype::I8 => (Code::Integer(8), width),
            Dtype::F8_E4M3 => (Code::E4M3, width),
            _ if scales.dtype.bitsize() == 8 => (Code::E2M1, 2 * width),
            _ => return Err(Error::unsupported(self.folder, format!("{name}, of U8 with {} scales,", scales.dtype))),
        };
        let sizes = Sizes { outer: outer.into(), outputs, inputs };
        let mut matrix = self.scaled_rows(weight.into(), sizes, code, codes, scales)?;
        matrix.zeros = self.zero_points(&matrix)?;
        matrix.column_groups = self.column_groups(&format!("{weight}_g_idx"), inputs)?;
        matrix.factor = match (self.scalar(&format!("{weight}_scale_2"))?, code, matrix.scales.dtype) {
            (Some(factor), ..) => factor,
            (None, Code::E2M1, Dtype::F8_E4M3) => {
                let name = format!("{weight}_{}", if name == weight { "scale_2" } else { "global_scale" });
                self.scalar(&name)?.ok_or_else(|| self.missing(&name))?.recip()
            }
            _ => 1.0,
        };
        Ok(matrix)
    }

    /// A matrix with no more than codes and scales, both in the order of its rows.
    fn scaled_rows(&self, name: String, sizes: Sizes, code: Code, codes: Stored, scales: Stored) -> Result<Matrix> {
        let counts = match scales.shape.strip_prefix(&sizes.outer[..]) {
            _ if scales.len() == 1 => Some([1, 1]),
            Some([]) => Some([1, 1]),
            Some(&[rows]) => Some([rows, 1]),
            Some(&[rows, columns]) => Some([rows, columns]),
            _ => None,
        };
        let group = counts.and_then(|counts| self.group([sizes.outputs, sizes.inputs], counts));
        Ok(Matrix {
            group: group.ok_or_else(|| self.misshapen(&scales))?,
            packing: if codes.dtype == Dtype::I8 { Packing::SignedRows } else { Packing::Rows },
            codes: codes.bytes,
            folder: self.folder.into(),
            zeros: Zeros::Implied,
            factor: 1.0,
            column_groups: None,
            name,
            sizes,
            code,
            scales,
        })
    }

    fn zero_points(&mut self, matrix: &Matrix) -> Result<Zeros> {
        let (name, Sizes { outer, outputs, .. }) = (format!("{}_zero_point", matrix.name), &matrix.sizes);
        let expected =
            self.stored.contains_key(&name) || self.scheme.method == Method::CompressedTensors { asymmetric: true };
        let (Code::Integer(bits), true) = (matrix.code, expected) else { return Ok(Zeros::Implied) };
        let zeros = self.take(&name, &[Dtype::I32, Dtype::I8])?;
        if zeros.dtype == Dtype::I8 {
            self.expect_shape(&zeros, &matrix.scales.shape)?;
            return Ok(Zeros::Signed(zeros.bytes));
        }
        self.expect_shape(&zeros, &[&outer[..], &[outputs.div_ceil(32 / bits), matrix.groups()]].concat())?;
        Ok(Zeros::Down(zeros.bytes))
    }

    /// The name of a matrix's scales. In spite of its name, `_scale_inv` multiplies the codes too.
    fn scales_of(&self, weight: &str) -> Option<String> {
        [format!("{weight}_scale"), format!("{weight}_scale_inv")]
            .into_iter()
            .find(|name| self.stored.contains_key(name))
    }

    /// The rows and columns in a group, if a matrix of these `sizes` has these `counts` of them.
    fn group(&self, sizes: [usize; 2], counts: [usize; 2]) -> Option<[usize; 2]> {
        let along = |axis: usize| {
            let (size, count) = (sizes[axis], counts[axis]);
            let stated = self.scheme.groups.iter().map(|group| group[axis]).filter(|_| count > 1);
            let even = size.is_multiple_of(count).then(|| size / count);
            stated.chain(even).find(|&length| length > 0 && size.div_ceil(length) == count)
        };
        Some([along(0)?, along(1)?])
    }

    /// The bits in each of `codes` codes that fill so many words.
    fn bits(&self, packed: &Stored, words: usize, codes: usize) -> Result<usize> {
        [4, 8].into_iter().find(|bits| codes.div_ceil(32 / bits) == words).ok_or_else(|| {
            Error::unsupported(self.folder, format!("{}, whose codes have neither 4 nor 8 bits,", packed.name))
        })
    }

    fn unpacked_width(&mut self, name: &str) -> Result<usize> {
        let shape = self.take(name, &[Dtype::I64, Dtype::I32])?;
        let last = (shape.len() - 1) * shape.dtype.bitsize() / 32;
        Ok(u32::from_le_bytes(element(&shape.bytes, last)) as usize)
    }

    fn column_groups(&mut self, name: &str, inputs: usize) -> Result<Option<Bytes>> {
        Ok(self.take_optional(name, &[Dtype::I32], inputs)?.map(|groups| groups.bytes))
    }

    fn scalar(&mut self, name: &str) -> Result<Option<f32>> {
        Ok(self.take_optional(name, SCALE_TYPES, 1)?.map(|scalar| scale_at(&scalar, 0)))
    }

    fn take_optional(&mut self, name: &str, dtypes: &[Dtype], len: usize) -> Result<Option<Stored>> {
        match self.stored.contains_key(name).then(|| self.take(name, dtypes)).transpose()? {
            Some(part) if part.len() != len => Err(self.misshapen(&part)),
            part => Ok(part),
        }
    }

    /// A part that is not empty.
    fn take(&mut self, name: &str, dtypes: &[Dtype]) -> Result<Stored> {
        match self.stored.remove(name).ok_or_else(|| self.missing(name))? {
            part if !dtypes.contains(&part.dtype) => Err(part.unsupported(self.folder)),
            part if part.bytes.is_empty() => Err(self.misshapen(&part)),
            part => Ok(part),
        }
    }

    fn expect_shape(&self, part: &Stored, shape: &[usize]) -> Result<()> {
        if part.shape == shape { Ok(()) } else { Err(self.misshapen(part)) }
    }

    fn misshapen(&self, part: &Stored) -> Error {
        Error::malformed(self.folder, format!("{} is {:?}, which does not suit its matrix", part.name, part.shape))
    }

    fn missing(&self, name: &str) -> Error {
        Error::malformed(self.folder, format!("the tensor {name} is missing"))
    }
}
