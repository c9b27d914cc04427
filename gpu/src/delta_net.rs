//! The kernels of a gated delta net.
//!
//! Spans of up to [`CHAIN_ROWS`] rows take one launch on any GPU, all in f32. Longer spans run a backend's
//! [`DeltaKernels`], and then a launch that norms and gates their results.

pub mod args;

use std::ops::Range;

use castiron_graph::{DeltaShape, Error, HeadOrder, Limits, Result};

use self::args::{DeltaArgs, DeltaPromptArgs, DeltaSpan, MOST_SPANS};
use crate::{Kernel, KernelSet, Launch, SpanInfo, kernels::Fixed, tasks::THREADS};

/// The most rows of a sequence that `delta_decode.cu` takes.
pub const CHAIN_ROWS: usize = 16;
/// Longer spans are cut into chunks of this many rows.
pub const CHUNK_ROWS: usize = 64;
/// The columns of a state that a block of `delta_rows.cu` takes.
const BLOCK_COLUMNS: usize = THREADS / 8;
const WIDEST_HEAD: usize = 256;
/// A head's state must fit in one block's registers.
const LARGEST_STATE: usize = 128 * 256;
const MOST_TAPS: usize = 8;
const MOST_SKIPPED_ROWS: usize = 32;

/// The recurrence of one shape of delta net over long spans.
pub trait DeltaKernels: Send + Sync {
    /// What it needs of the scratch memory for each chunk.
    fn chunk_bytes(&self) -> usize {
        0
    }

    /// Launches that advance the heads' states, and leave their results in the output before the norm.
    fn launches(&self, args: DeltaPromptArgs) -> Vec<Launch>;
}

/// The kernel in a file that includes `delta_net.cuh`.
pub fn kernel(file: &'static str, shape: DeltaShape) -> Kernel {
    Kernel::new(file)
        .constant("KEY_HEADS", shape.key_heads)
        .constant("VALUE_HEADS", shape.value_heads)
        .constant("KEY_DIM", shape.key_dim)
        .constant("VALUE_DIM", shape.value_dim)
        .constant("TAPS", shape.taps)
        .constant("TILED", (shape.order == HeadOrder::Tiled).into())
        .constant("CHAIN_ROWS", CHAIN_ROWS)
        .constant("CHUNK_ROWS", CHUNK_ROWS)
        .constant("MOST_SPANS", MOST_SPANS)
        .line(format_args!("constexpr float LENGTH_EPSILON = {:e}f;", DeltaShape::LENGTH_EPSILON))
}

/// Kernels that any GPU can run.
pub fn portable(shape: DeltaShape, set: &mut KernelSet) -> Result<Box<dyn DeltaKernels>> {
    let blocks = shape.value_heads * shape.value_dim.div_ceil(BLOCK_COLUMNS);
    Ok(Box::new(RowByRow { kernel: Fixed::new(kernel("delta_rows", shape), THREADS, set), blocks }))
}

struct RowByRow {
    kernel: Fixed,
    /// For each span.
    blocks: usize,
}

impl DeltaKernels for RowByRow {
    fn launches(&self, args: DeltaPromptArgs) -> Vec<Launch> {
        vec![self.kernel.launch([self.blocks, args.span_count as usize], args)]
    }
}

/// Fails unless the kernels can run this shape.
fn check(DeltaShape { key_dim, value_dim, taps, .. }: DeltaShape) -> Result<()> {
    let fits = |width: usize| width <= WIDEST_HEAD && width.is_multiple_of(4);
    if fits(key_dim) && fits(value_dim) && key_dim * value_dim <= LARGEST_STATE && taps <= MOST_TAPS {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "a delta net has keys of {key_dim}, values of {value_dim} and {taps} taps, but a GPU needs widths that are \
         multiples of 4 up to {WIDEST_HEAD}, whose product is at most {LARGEST_STATE}, and at most {MOST_TAPS} taps"
    )))
}

/// Every kernel of one shape of delta net.
pub(crate) struct Launcher {
    shape: DeltaShape,
    decode: Fixed,
    recurrence: Box<dyn DeltaKernels>,
    finish: Fixed,
}

impl Launcher {
    pub(crate) fn new(shape: DeltaShape, chooser: &dyn crate::Kernels, set: &mut KernelSet) -> Result<Self> {
        check(shape)?;
        let [decode, finish] =
            ["delta_decode", "delta_finish"].map(|file| Fixed::new(kernel(file, shape), THREADS, set));
        Ok(Self { shape, decode, recurrence: chooser.delta_net(shape, set)?, finish })
    }

    pub(crate) fn scratch_bytes(&self, limits: &Limits) -> usize {
        (limits.rows / CHUNK_ROWS + limits.sequences.min(MOST_SPANS)) * self.recurrence.chunk_bytes()
    }

    pub(crate) fn counters(&self, limits: &Limits) -> usize {
        limits.rows * self.shape.key_heads
    }

    pub(crate) fn launches(&self, net: DeltaArgs, rows: usize, long_spans: &[SpanInfo]) -> Vec<Launch> {
        let long_spans: Vec<_> = long_spans.iter().copied().filter(|span| span.rows > CHAIN_ROWS).collect();
        let decode = |rows: Range<usize>| {
            self.decode.launch([self.shape.value_heads, rows.len()], DeltaArgs { first_row: rows.start as i32, ..net })
        };
        let mut launches: Vec<_> = chained_rows(rows, &long_spans).into_iter().map(decode).collect();
        for spans in long_spans.chunks(MOST_SPANS) {
            let mut args = DeltaPromptArgs { net, span_count: spans.len() as i32, ..DeltaPromptArgs::default() };
            for (place, span) in args.spans.iter_mut().zip(spans) {
                *place = DeltaSpan { row: span.row as i32, first_chunk: args.chunks };
                args.chunks += span.rows.div_ceil(CHUNK_ROWS) as i32;
            }
            launches.extend(self.recurrence.launches(args));
            launches.push(self.finish.launch([self.shape.value_heads, args.chunks as usize], args));
        }
        launches
    }
}

/// Ranges that cover the rows outside long spans. They take in those that are cheaper to skip on the device than a launch.
fn chained_rows(rows: usize, long_spans: &[SpanInfo]) -> Vec<Range<usize>> {
    let starts = std::iter::once(0).chain(long_spans.iter().map(|span| span.row + span.rows));
    let ends = long_spans.iter().map(|span| span.row).chain([rows]);
    let mut ranges = Vec::<Range<usize>>::new();
    for range in starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty()) {
        match ranges.last_mut() {
            Some(last) if range.start - last.end <= MOST_SKIPPED_ROWS => last.end = range.end,
            _ => ranges.push(range),
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chains_are_joined_across_short_spans_only() {
        let spans = [(0, 20), (22, 18), (41, 900)].map(|(row, rows)| SpanInfo { row, rows, ..SpanInfo::default() });
        assert_eq!(chained_rows(943, &spans), [20..41, 941..943]);
        assert!(chained_rows(20, &spans[..1]).is_empty());
    }

    #[test]
    fn shapes_past_the_limits_are_refused() {
        let shape = |(key_dim, value_dim, taps)| DeltaShape {
            key_heads: 1,
            value_heads: 1,
            key_dim,
            value_dim,
            taps,
            order: HeadOrder::Grouped,
        };
        assert!(check(shape((256, 128, 8))).is_ok());
        for sizes in [(130, 128, 4), (128, 6, 4), (4, 260, 4), (256, 256, 4), (128, 128, 9)] {
            assert!(matches!(check(shape(sizes)), Err(Error::Unsupported(_))), "{sizes:?}");
        }
    }
}
