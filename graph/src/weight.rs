//! Immutable weights, shared among graphs and plans.

use std::{borrow::Cow, ops::Range, sync::Arc};

use crate::{Bytes, Error, Result, WeightType};

/// A small f32 weight: a norm's gains or a bias.
pub type Vector = Arc<[f32]>;

/// A matrix of `outputs` rows, each holding `inputs` weights in a block format.
///
/// Backends tell weights apart by the address of their `Arc`, so a tied matrix is stored once.
#[derive(Debug)]
pub struct Weight {
    name: String,
    weight_type: WeightType,
    outputs: usize,
    inputs: usize,
    scale: f32,
    bytes: Bytes,
}

impl Weight {
    /// Wraps rows laid out as in a GGUF file. Fails unless `bytes` holds exactly that many whole blocks.
    pub fn new(
        name: impl Into<String>,
        weight_type: WeightType,
        outputs: usize,
        inputs: usize,
        bytes: Bytes,
    ) -> Result<Self> {
        let name = name.into();
        let size = weight_type.row_bytes(inputs).and_then(|row| row.checked_mul(outputs));
        if size != Some(bytes.len()) || bytes.is_empty() {
            let found = bytes.len();
            return Err(Error::Shape(format!(
                "{name}: {found} bytes are not {outputs} rows of {inputs} weights in whole {weight_type} blocks"
            )));
        }
        Ok(Self { name, weight_type, outputs, inputs, scale: 1.0, bytes })
    }

    /// Multiplies every decoded weight by `scale`.
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The name used in errors.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The block format.
    pub fn weight_type(&self) -> WeightType {
        self.weight_type
    }

    /// The number of rows.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The number of weights in a row.
    pub fn inputs(&self) -> usize {
        self.inputs
    }

    /// The factor on every decoded weight.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// All rows.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Stops the pages of a [mapped](Bytes::map) matrix counting as this process's memory, until they are read again.
    pub fn release(&self) {
        self.bytes.release();
    }

    /// The size of one row.
    pub fn row_bytes(&self) -> usize {
        self.bytes.len() / self.outputs
    }

    /// The blocks of some rows. [Deferred](Bytes::deferred) ones are made now, on this thread.
    pub fn rows(&self, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        self.bytes.read(rows.start * self.row_bytes()..rows.end * self.row_bytes())
    }

    /// Decodes one row into `out`, which is as long. The [`scale`](Self::scale) is left to the caller.
    ///
    /// A deferred row that cannot be made is NaN.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        match self.rows(row..row + 1) {
            Ok(blocks) => self.weight_type.decode(&blocks, out),
            Err(_) => out.fill(f32::NAN),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_mapped_weight_reads_the_same_after_release() {
        let (mut file, contents) = (tempfile::tempfile().unwrap(), WeightType::Q8_0.random_blocks(32 * 999, 0));
        file.write_all(&contents).unwrap();
        // SAFETY: the file has no name, and is not written again.
        let bytes = unsafe { Bytes::map(&file) }.unwrap().slice(34..contents.len()).unwrap();
        let weight = Weight::new("mapped", WeightType::Q8_0, 499, 64, bytes).unwrap();
        assert_eq!(weight.bytes()[..], contents[34..]);
        weight.release();
        assert_eq!(weight.bytes()[..], contents[34..]);
    }
}
