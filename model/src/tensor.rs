//! Tensors, in the layout of GGUF files whatever their source.

use std::{collections::BTreeMap, sync::Arc};

use castiron_graph::{Bytes, WeightType};

use crate::Result;

/// A model's tensors, under the names that its format gives them.
pub(crate) type Tensors = BTreeMap<String, Tensor>;

/// Whole rows of one type. Its shape and type are known without reading it.
#[derive(Clone)]
pub(crate) struct Tensor {
    pub weight_type: WeightType,
    /// The outermost dimension first.
    pub shape: Vec<usize>,
    contents: Contents,
}

#[derive(Clone)]
enum Contents {
    Stored(Bytes),
    Lazy(Arc<dyn Fn() -> Result<Blocks> + Send + Sync>),
}

/// A tensor's rows, ready to become a [`Weight`](castiron_graph::Weight).
#[derive(Clone)]
pub(crate) struct Blocks {
    pub bytes: Bytes,
    /// The factor on every weight.
    pub scale: f32,
    /// If the columns are reordered, the input that each of them multiplies.
    pub columns: Option<Arc<[u32]>>,
}

impl Tensor {
    /// A view of bytes that its reader has checked to be whole rows of this shape and type.
    pub fn new(weight_type: WeightType, shape: Vec<usize>, bytes: Bytes) -> Self {
        Self { weight_type, shape, contents: Contents::Stored(bytes) }
    }

    /// A tensor that is made each time it is asked for, and that this does not keep.
    pub fn lazy(
        weight_type: WeightType,
        shape: Vec<usize>,
        make: impl Fn() -> Result<Blocks> + Send + Sync + 'static,
    ) -> Self {
        Self { weight_type, shape, contents: Contents::Lazy(Arc::new(make)) }
    }

    /// The bytes that its blocks take.
    pub fn size(&self) -> usize {
        self.shape.iter().product::<usize>() / self.weight_type.block_len() * self.weight_type.block_bytes()
    }

    /// Its rows. Those of a lazy tensor are made now, on the current rayon pool.
    pub fn blocks(&self) -> Result<Blocks> {
        match &self.contents {
            Contents::Stored(bytes) => Ok(bytes.clone().into()),
            Contents::Lazy(make) => make(),
        }
    }

    /// Its values, scaled and in their own order.
    pub fn decode(&self) -> Result<Vec<f32>> {
        let Blocks { bytes, scale, columns } = self.blocks()?;
        let mut values = vec![0.0; self.shape.iter().product()];
        self.weight_type.decode(&bytes, &mut values);
        values.iter_mut().for_each(|value| *value *= scale);
        if let Some(columns) = columns {
            for row in values.chunks_exact_mut(columns.len()) {
                let stored = row.to_vec();
                columns.iter().zip(stored).for_each(|(&column, value)| row[column as usize] = value);
            }
        }
        Ok(values)
    }
}

impl From<Bytes> for Blocks {
    fn from(bytes: Bytes) -> Self {
        Self { bytes, scale: 1.0, columns: None }
    }
}
