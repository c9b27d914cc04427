//! Immutable weights, shared among graphs and plans.

use std::{fmt, ops::Deref, ops::Range, sync::Arc};

use crate::{Error, Result, WeightType};

/// A small f32 weight: a norm's gains or a bias.
pub type Vector = Arc<[f32]>;

/// A view into shared bytes, such as a mapped file.
#[derive(Clone)]
pub struct Bytes {
    owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

impl Bytes {
    /// All of `owner`.
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let range = 0..owner.as_ref().len();
        Self { owner: Arc::new(owner), range }
    }

    /// A part of this view, or `None` if `range` reaches past its end.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        self.get(range.clone())?;
        Some(Self { owner: self.owner.clone(), range: self.range.start + range.start..self.range.start + range.end })
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.range.len())
    }
}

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
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The size of one row.
    pub fn row_bytes(&self) -> usize {
        self.bytes.len() / self.outputs
    }

    /// The blocks of some rows.
    pub fn rows(&self, rows: Range<usize>) -> &[u8] {
        &self.bytes[rows.start * self.row_bytes()..rows.end * self.row_bytes()]
    }

    /// Decodes one row into `out`, which is as long. The [`scale`](Self::scale) is left to the caller.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        self.weight_type.decode(self.rows(row..row + 1), out);
    }
}
