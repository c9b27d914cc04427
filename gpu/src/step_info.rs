//! Writes the description of a step that kernels read.

use castiron_graph::{Input, Limits, PAGE_POSITIONS, Step, StepSize};

use crate::{
    AttentionWork, Handle, HostMemory, Program, SpanInfo,
    args::{Address, Choice, OutputInfo, QueryBlock, RowInfo, Split, StepInfo},
};

/// Arrays start at multiples of this, which is also the unit in which they are copied.
pub(crate) const CHUNK_BYTES: usize = 16;

/// A bound on the size of any step's description.
pub(crate) fn most_bytes(program: &Program, limits: &Limits, splits: usize) -> usize {
    let pages = limits.sequences.min(limits.rows) * limits.context.div_ceil(PAGE_POSITIONS);
    let of_attention = program.attentions.iter().map(|(shape, _)| {
        // No query block but a span's last has fewer than 16 queries.
        let blocks = (limits.rows * shape.group_heads()).div_ceil(16) + limits.rows;
        size_of::<StepInfo>() + splits * size_of::<Split>() + blocks * size_of::<QueryBlock>() + 2 * CHUNK_BYTES
    });
    let common = size_of::<StepInfo>() + limits.rows * size_of::<RowInfo>() + limits.outputs * size_of::<OutputInfo>();
    (common + pages * size_of::<u32>() + of_attention.sum::<usize>() + 4 * CHUNK_BYTES).next_multiple_of(CHUNK_BYTES)
}

/// A step as kernels see it. Its vectors are reused from step to step.
#[derive(Default)]
pub(crate) struct Description {
    rows: Vec<RowInfo>,
    outputs: Vec<OutputInfo>,
    pages: Vec<u32>,
    /// For each of the program's shapes of attention.
    pub(crate) work: Vec<AttentionWork>,
}

impl Description {
    /// Describes a checked step, filled up with empty rows to `size`.
    pub(crate) fn fill(&mut self, step: &Step, size: StepSize, program: &Program, multiprocessors: usize) {
        self.rows.clear();
        self.outputs.clear();
        self.pages.clear();
        self.work.resize_with(program.attentions.len(), AttentionWork::default);
        for work in &mut self.work {
            work.splits.clear();
            work.query_blocks.clear();
        }
        for span in &step.spans {
            let rows = span.input.rows(program.signature.input_width);
            let info = SpanInfo { row: self.rows.len(), rows, position: span.position, first_page: self.pages.len() };
            self.pages.extend(&span.pages);
            self.rows.extend((0..rows).map(|row| RowInfo {
                token: match &span.input {
                    Input::Tokens(tokens) => tokens[row],
                    Input::Chosen(index) => *index as u32,
                    Input::Values(_) => 0,
                },
                chosen: matches!(span.input, Input::Chosen(_)).into(),
                position: (span.position + row) as i32,
                first_page: info.first_page as i32,
                span_rows: rows as i32,
            }));
            self.outputs.extend((rows - span.outputs..rows).map(|row| OutputInfo {
                seed: span.sampling.seed,
                temperature: span.sampling.temperature,
                position: (span.position + row) as u32,
                row: (info.row + row) as i32,
            }));
            for ((_, kernels), work) in program.attentions.iter().zip(&mut self.work) {
                kernels.divide(info, multiprocessors, work);
            }
        }
        self.rows.resize(size.rows, RowInfo::default());
        self.outputs.resize(size.outputs, OutputInfo::default());
    }

    /// Lays it out in `host` for a copy at `device`, and gives its size. The `StepInfo`s come first.
    ///
    /// # Safety
    /// `host` must have `capacity` bytes that nothing else is using.
    pub(crate) unsafe fn write(
        &self,
        host: &Handle<HostMemory>,
        capacity: usize,
        device: Address<u8>,
        (choices, out_of_range): (Address<Choice>, Address<u32>),
    ) -> usize {
        let start = host.at(0).on_host();
        let heads = self.work.len().max(1) * size_of::<StepInfo>();
        let mut writer = Writer { start, capacity, device, used: heads.next_multiple_of(CHUNK_BYTES) };
        let common = StepInfo {
            rows: writer.append(&self.rows),
            outputs: writer.append(&self.outputs),
            pages: writer.append(&self.pages),
            choices,
            out_of_range,
            ..StepInfo::default()
        };
        let with_work = |work: &AttentionWork| StepInfo {
            splits: writer.append(&work.splits),
            query_blocks: writer.append(&work.query_blocks),
            split_count: work.splits.len() as i32,
            ..common
        };
        let infos: Vec<_> = if self.work.is_empty() { vec![common] } else { self.work.iter().map(with_work).collect() };
        let used = std::mem::take(&mut writer.used);
        writer.append(&infos);
        used
    }
}

struct Writer {
    start: *mut u8,
    capacity: usize,
    device: Address<u8>,
    used: usize,
}

impl Writer {
    fn append<T: Copy>(&mut self, items: &[T]) -> Address<T> {
        let offset = self.used;
        self.used += size_of_val(items).next_multiple_of(CHUNK_BYTES);
        assert!(self.used <= self.capacity, "`most_bytes` bounds every checked step");
        // SAFETY: the range is within the capacity that `Description::write` was promised, and aligned for any field.
        unsafe { self.start.add(offset).cast::<T>().copy_from_nonoverlapping(items.as_ptr(), items.len()) };
        self.device.offset(offset)
    }
}
