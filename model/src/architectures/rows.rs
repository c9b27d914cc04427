//! Cutting and reordering tensors, without decoding them and not before they are read.
//!
//! A row here is an element of the outermost dimension. Callers check shapes first.

use std::ops::Range;

use castiron_graph::{Bytes, WeightType};

use crate::tensor::Tensor;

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

    /// A view of some rows.
    pub(super) fn row_range(&self, rows: Range<usize>) -> Self {
        let size = self.bytes_per_row();
        let bytes = self.bytes.slice(rows.start * size..rows.end * size).expect("the rows are within the tensor");
        Self { shape: self.shape_with(rows.len()), bytes, ..self.clone() }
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
        Self { shape, bytes: gather(self.bytes.clone(), size, period, picks), ..self.clone() }
    }

    /// A copy with equal runs of columns in another order, or `None` if that would cut its blocks.
    pub(super) fn reorder_columns(&self, order: Vec<usize>) -> Option<Self> {
        let run = self.weight_type.row_bytes(self.shape.last()? / order.len())?;
        Some(Self { bytes: gather(self.bytes.clone(), run, order.len(), order), ..self.clone() })
    }

    /// A transposed copy of a matrix whose type has no blocks.
    pub(super) fn transposed(&self) -> Self {
        let (rows, columns, size) = (self.shape[0], self.shape[1], self.weight_type.block_bytes());
        let source = self.bytes.clone();
        let bytes = Bytes::deferred(source.len(), rows * size, vec![source.clone()], move |first, out| {
            for row in 0..rows {
                let start = (row * columns + first) * size;
                let elements = source.read(start..start + out.len() / rows)?;
                for (line, element) in out.chunks_exact_mut(rows * size).zip(elements.chunks_exact(size)) {
                    line[row * size..][..size].copy_from_slice(element);
                }
            }
            Ok(())
        });
        Self { shape: vec![columns, rows], bytes, ..self.clone() }
    }

    fn bytes_per_row(&self) -> usize {
        self.bytes.len() / self.row_count()
    }

    fn shape_with(&self, rows: usize) -> Vec<usize> {
        [&[rows], &self.shape[1..]].concat()
    }
}

/// The picked runs of `run` bytes, out of each `period` of them.
fn gather(source: Bytes, run: usize, period: usize, picks: Vec<usize>) -> Bytes {
    Bytes::deferred(source.len() / period * picks.len(), run, vec![source.clone()], move |first, out| {
        let picked =
            (first..first + out.len() / run).map(|index| index / picks.len() * period + picks[index % picks.len()]);
        let (Some(lowest), Some(highest)) = (picked.clone().min(), picked.clone().max()) else { return Ok(()) };
        // A source that is deferred too works best on many rows, so they are read at once unless they lie far apart.
        let near = highest - lowest < 4 * picked.len();
        let all = near.then(|| source.read(lowest * run..(highest + 1) * run)).transpose()?;
        for (out, index) in out.chunks_exact_mut(run).zip(picked) {
            match &all {
                Some(all) => out.copy_from_slice(&all[(index - lowest) * run..][..run]),
                None => out.copy_from_slice(&source.read(index * run..(index + 1) * run)?),
            }
        }
        Ok(())
    })
}
