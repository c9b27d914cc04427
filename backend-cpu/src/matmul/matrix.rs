//! Weights, laid out for their kernels.
//!
//! Repacking moves bytes and changes none: some rows are interleaved so that each is one lane of a vector, and
//! a strip is then read from start to end. Only a matrix's last strip is padded. A plan's matrices share one buffer, so
//! that small ones are on huge pages too.

use std::{
    cmp::Reverse,
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use castiron_graph::{Bytes, Interleaved, Progress, Result, Weight, WeightType};

use super::{
    STRIP, Sums,
    activations::{Band, Forms},
    formats,
    tiled::Decoder,
};
use crate::{
    buffer::{Buffer, size},
    cores::{Cores, Disjoint},
    simd::Simd,
};

/// Adds the products of one packed strip with a band to the sums.
type Kernel<S> = fn(S, &[u8], &Band, &mut Sums);

/// A type's kernels, and how they want the weights.
#[derive(Clone, Copy)]
pub struct Layout<S: Simd> {
    /// See [`Format::FIELDS`](super::group::Format::FIELDS).
    pub fields: &'static [(usize, usize)],
    /// The rows that are interleaved.
    pub lanes: usize,
    /// A factor that the kernel leaves out of its products.
    pub unit: f32,
    pub kernel: Kernel<S>,
    /// For a tile unit, which only quantized types use.
    pub decoder: Option<Decoder<S>>,
}

/// How a weight is multiplied.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Use {
    Plain,
    /// Never with rounded activations, and perhaps a segment at a time. For that, a weight in blocks is decoded.
    Exact,
}

impl Use {
    fn stored_type(self, weight: &Weight) -> WeightType {
        if self == Self::Exact && weight.weight_type().block_len() > 1 { WeightType::F32 } else { weight.weight_type() }
    }
}

#[derive(Clone)]
pub struct Matrix<S: Simd> {
    pub outputs: usize,
    pub inputs: usize,
    /// The factor on every product.
    pub scale: f32,
    pub(super) layout: Layout<S>,
    weight_type: WeightType,
    row_bytes: usize,
    buffer: Arc<Buffer>,
    start: usize,
}

/// All of a plan's matrices.
pub struct Matrices {
    buffer: Arc<Buffer>,
    /// By the address of the weight.
    starts: HashMap<(usize, WeightType), usize>,
}

fn row_bytes(weight_type: WeightType, inputs: usize) -> usize {
    size([inputs / weight_type.block_len(), weight_type.block_bytes()])
}

impl Matrices {
    /// Repacks each weight once, and lets the original go.
    pub fn load<S: Simd>(cores: Cores<S>, weights: &[(&Arc<Weight>, Use)], progress: Progress) -> Result<Self> {
        let (mut starts, mut places, mut end) = (HashMap::new(), Vec::new(), 0usize);
        for &(weight, usage) in weights {
            let stored_type = usage.stored_type(weight);
            starts.entry((Arc::as_ptr(weight).addr(), stored_type)).or_insert_with(|| {
                let bytes = size([weight.outputs().next_multiple_of(STRIP), row_bytes(stored_type, weight.inputs())]);
                let start = end;
                end = end.saturating_add(bytes).saturating_add(63) / 64 * 64;
                places.push((weight, stored_type, start, bytes));
                start
            });
        }
        let mut buffer = Buffer::dense(end)?;
        let (mut loaded, total) = (0, places.iter().map(|(weight, ..)| weight.bytes().len() as u64).sum());
        // A weight is in memory twice while it is copied, so the large ones go while there is room.
        places.sort_by_key(|&(.., bytes)| Reverse(bytes));
        for (weight, stored_type, start, bytes) in places {
            let (layout, packed) = (formats::layout::<S>(stored_type), &mut buffer[start..][..bytes]);
            if stored_type == weight.weight_type() {
                layout.pack(cores, weight.bytes(), weight.row_bytes(), packed)?;
            } else {
                let (quantized, float_bytes) = (Arc::clone(weight), row_bytes(stored_type, weight.inputs()));
                let decoded =
                    Bytes::deferred(weight.outputs() * float_bytes, float_bytes, Vec::new(), move |first, out| {
                        let mut values = vec![0.0; out.len() / size_of::<f32>()];
                        quantized
                            .weight_type()
                            .decode(&quantized.rows(first..first + out.len() / float_bytes)?, &mut values);
                        out.copy_from_slice(bytemuck::cast_slice(&values));
                        Ok(())
                    });
                layout.pack(cores, &decoded, float_bytes, packed)?;
            }
            weight.release();
            loaded += weight.bytes().len() as u64;
            progress(loaded, total);
        }
        Ok(Self { buffer: Arc::new(buffer), starts })
    }

    /// Panics unless the weight was loaded for that use.
    pub fn get<S: Simd>(&self, weight: &Arc<Weight>, usage: Use) -> Matrix<S> {
        self.find(weight, usage).expect("the plan loaded every matrix")
    }

    pub fn find<S: Simd>(&self, weight: &Arc<Weight>, usage: Use) -> Option<Matrix<S>> {
        let weight_type = usage.stored_type(weight);
        let layout = formats::layout(weight_type);
        Some(Matrix {
            outputs: weight.outputs(),
            inputs: weight.inputs(),
            scale: weight.scale() * layout.unit,
            layout,
            weight_type,
            row_bytes: row_bytes(weight_type, weight.inputs()),
            buffer: self.buffer.clone(),
            start: *self.starts.get(&(Arc::as_ptr(weight).addr(), weight_type))?,
        })
    }
}

impl<S: Simd> Matrix<S> {
    pub(super) fn forms(&self) -> Forms {
        use WeightType::{U4_G32, U4_G128, U8_G32, U8_G128};
        // These hold W4A16 and W8A16 checkpoints, which are made and measured for 16-bit activations.
        let (floats, fine) =
            (self.weight_type.is_float(), matches!(self.weight_type, U4_G32 | U4_G128 | U8_G32 | U8_G128));
        Forms { floats, rounded: !floats, fine }
    }

    pub(super) fn strip(&self, strip: usize) -> &[u8] {
        &self.buffer[self.start + strip * STRIP * self.row_bytes..][..STRIP * self.row_bytes]
    }

    /// The size of a strip's first `inputs` columns, if all its rows are interleaved.
    pub(super) fn strip_bytes(&self, inputs: usize) -> usize {
        STRIP * row_bytes(self.weight_type, inputs.min(self.inputs))
    }

    /// Sets `sums` to the band's products with one strip, before the scale.
    #[inline(always)]
    pub(super) fn multiply(&self, simd: S, strip: usize, band: &Band, sums: &mut Sums) {
        sums.0[..band.rows].fill([0.0; STRIP]);
        (self.layout.kernel)(simd, self.strip(strip), band, sums);
    }

    /// Its layout, for a GPU to read it from here.
    pub fn interleaved(&self) -> Interleaved {
        struct Shared(Arc<Buffer>);
        impl AsRef<[u8]> for Shared {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let (memory, mut units) = (Bytes::new(Shared(self.buffer.clone())), Vec::new());
        self.layout.each_unit(self.row_bytes, |_, size| units.push(size as u8));
        Interleaved { memory, start: self.start, lanes: self.layout.lanes, units }
    }

    /// One row with its scale, so that a tied embedding needs no second copy.
    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        let Layout { lanes, unit, .. } = self.layout;
        let (lane, mut bytes) = (row % lanes, vec![0; self.row_bytes]);
        let packed = &self.strip(row / STRIP)[(row % STRIP - lane) * self.row_bytes..];
        self.layout.each_unit(self.row_bytes, |at, size| {
            bytes[at..][..size].copy_from_slice(&packed[at * lanes + lane * size..][..size]);
        });
        self.weight_type.decode(&bytes, values);
        values.iter_mut().for_each(|value| *value *= self.scale / unit);
    }
}

impl<S: Simd> Layout<S> {
    /// Visits each unit of a row with its place and its size.
    #[inline(always)]
    fn each_unit(&self, row_bytes: usize, mut visit: impl FnMut(usize, usize)) {
        let mut at = 0;
        while at < row_bytes {
            for &(count, size) in self.fields {
                for _ in 0..count {
                    visit(at, size);
                    at += size;
                }
            }
        }
    }

    fn pack(&self, cores: Cores<S>, rows: &Bytes, row_bytes: usize, packed: &mut [u8]) -> Result<()> {
        let (set_bytes, packed, failure) = (self.lanes * row_bytes, Disjoint::new(packed), OnceLock::new());
        cores.team.run(rows.len().div_ceil(set_bytes), &|index, _| {
            // SAFETY: each set is one task.
            let set = unsafe { packed.part(index * set_bytes, set_bytes) };
            let rows = match rows.read(index * set_bytes..rows.len().min((index + 1) * set_bytes)) {
                Ok(rows) => rows,
                Err(error) => return drop(failure.set(error)),
            };
            let rows: Vec<_> = rows.chunks_exact(row_bytes).collect();
            self.each_unit(row_bytes, |at, size| match size {
                1 => interleave::<1>(&rows, at, &mut set[at * self.lanes..]),
                2 => interleave::<2>(&rows, at, &mut set[at * self.lanes..]),
                _ => interleave::<4>(&rows, at, &mut set[at * self.lanes..]),
            });
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

/// Copies one unit of each row to its lane.
#[inline(always)]
fn interleave<const SIZE: usize>(rows: &[&[u8]], at: usize, lanes: &mut [u8]) {
    for (lane, row) in lanes.as_chunks_mut::<SIZE>().0.iter_mut().zip(rows) {
        lane.copy_from_slice(&row[at..at + SIZE]);
    }
}
