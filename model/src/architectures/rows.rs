//! Cutting and reordering tensors, without decoding them and not before they are read.
//!
//! A row here is an element of the outermost dimension. Callers check shapes first.

use std::{ops::Range, sync::OnceLock};

use castiron_graph::{Bytes, WeightType};
use rayon::prelude::*;

use crate::tensor::{Blocks, Tensor};

impl Tensor {
    pub(super) fn from_values(shape: Vec<usize>, values: impl IntoIterator<Item = f32>) -> Self {
        let bytes: Vec<u8> = values.into_iter().flat_map(f32::to_le_bytes).collect();
        Self::new(WeightType::F32, shape, Bytes::new(bytes))
    }

    /// The number of rows, or zero if it is empty or its rows are not whole blocks.
    pub(super) fn row_count(&self) -> usize {
        match self.shape[..] {
            _ if self.shape.contains(&0) => 0,
            [rows, _, ..] => rows,
            [rows] if self.weight_type.block_len() == 1 => rows,
            _ => 0,
        }
    }

    /// The same tensor, made only once for all the pieces that are cut from it.
    pub(super) fn shared(&self) -> Self {
        let (whole, made) = (self.clone(), OnceLock::<Blocks>::new());
        // Making it forks on the pool, so no lock may be held meanwhile.
        Self::lazy(self.weight_type, self.shape.clone(), move || match made.get() {
            Some(blocks) => Ok(blocks.clone()),
            None => whole.blocks().map(|blocks| made.get_or_init(|| blocks).clone()),
        })
    }

    /// A view of some rows.
    pub(super) fn row_range(&self, rows: Range<usize>) -> Self {
        let size = self.bytes_per_row();
        self.derive(self.shape_with(rows.len()), move |bytes| {
            bytes.slice(rows.start * size..rows.end * size).expect("the rows are within the tensor")
        })
    }

    /// A view of one row, as a tensor of one dimension less.
    pub(super) fn row(&self, row: usize) -> Self {
        let mut view = self.row_range(row..row + 1);
        view.shape.remove(0);
        view
    }

    /// A copy of these rows out of each `period`.
    pub(super) fn pick_rows(&self, period: usize, picks: Vec<usize>) -> Self {
        let (shape, size) = (self.shape_with(self.row_count() / period * picks.len()), self.bytes_per_row());
        self.derive(shape, move |bytes| gather(bytes, size, period, picks.clone()))
    }

    /// A copy with equal runs of columns in another order, or `None` if that would cut its blocks.
    pub(super) fn reorder_columns(&self, order: Vec<usize>) -> Option<Self> {
        let run = self.weight_type.row_bytes(self.shape.last()? / order.len())?;
        Some(self.derive(self.shape.clone(), move |bytes| gather(bytes, run, order.len(), order.clone())))
    }

    /// A transposed copy of a matrix whose type has no blocks.
    pub(super) fn transposed(&self) -> Self {
        let (rows, columns, size) = (self.shape[0], self.shape[1], self.weight_type.block_bytes());
        self.derive(vec![columns, rows], move |bytes| {
            copy(bytes.len(), rows * size, move |column, out| {
                let source = bytes[column * size..].chunks(columns * size);
                out.chunks_exact_mut(size).zip(source).for_each(|(element, row)| element.copy_from_slice(&row[..size]));
            })
        })
    }

    fn derive(&self, shape: Vec<usize>, change: impl Fn(Bytes) -> Bytes + Send + Sync + 'static) -> Self {
        let source = self.clone();
        Self::lazy(self.weight_type, shape, move || {
            source.blocks().map(|blocks| Blocks { bytes: change(blocks.bytes), ..blocks })
        })
    }

    fn bytes_per_row(&self) -> usize {
        self.size() / self.row_count()
    }

    fn shape_with(&self, rows: usize) -> Vec<usize> {
        [&[rows], &self.shape[1..]].concat()
    }
}

/// The picked runs of `run` bytes, out of each `period` of them.
fn gather(source: Bytes, run: usize, period: usize, picks: Vec<usize>) -> Bytes {
    copy(source.len() / period * picks.len(), run, move |index, out| {
        out.copy_from_slice(&source[(index / picks.len() * period + picks[index % picks.len()]) * run..][..run]);
    })
}

/// New bytes, whose runs are filled in parallel.
fn copy(length: usize, run: usize, fill: impl Fn(usize, &mut [u8]) + Send + Sync + 'static) -> Bytes {
    const BYTES_PER_TASK: usize = 1 << 16;
    let mut bytes = vec![0; length];
    let runs = bytes.par_chunks_mut(run).with_min_len(BYTES_PER_TASK.div_ceil(run));
    runs.enumerate().for_each(|(index, out)| fill(index, out));
    Bytes::new(bytes)
}
