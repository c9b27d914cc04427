//! Writes the description of a step that kernels read.

use castiron_graph::{Input, Limits, PAGE_POSITIONS, Step, StepSize};

use crate::{
    AttentionWork, Handle, HostMemory, Program,
    args::{Address, Choice, OutputInfo, QueryBlock, RowInfo, Split, StepInfo},
    delta_net::CHAIN_ROWS,
};

/// Arrays start at multiples of this, which is also the unit in which they are copied.
pub(crate) const CHUNK_BYTES: usize = 16;

/// Where a span lies in its step and its sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpanInfo {
    /// Its first row.
    pub row: usize,
    /// The number of its rows.
    pub rows: usize,
    /// The first row's position.
    pub position: usize,
    /// Where its pages start in the step's lists.
    pub first_page: usize,
}

/// A bound on the size of any step's description.
pub(crate) fn most_bytes(program: &Program, limits: &Limits, multiprocessors: usize) -> usize {
    let pages = limits.sequences.min(limits.rows) * limits.context.div_ceil(PAGE_POSITIONS);
    let of_attention = program.attentions.iter().map(|(shape, kernels)| {
        let splits = kernels.most_splits(limits, multiprocessors);
        // No query block but a span's last has fewer than 16 queries.
        let blocks = (limits.rows * shape.group_heads()).div_ceil(16) + limits.rows;
        size_of::<StepInfo>() + splits * size_of::<Split>() + blocks * size_of::<QueryBlock>() + 2 * CHUNK_BYTES
    });
    let common = size_of::<StepInfo>() + limits.rows * size_of::<RowInfo>() + limits.outputs * size_of::<OutputInfo>();
    (common + 2 * pages * size_of::<u32>() + of_attention.sum::<usize>() + 5 * CHUNK_BYTES)
        .next_multiple_of(CHUNK_BYTES)
}

/// A step as kernels see it. Its vectors are reused from step to step.
#[derive(Default)]
pub(crate) struct Description {
    rows: Vec<RowInfo>,
    outputs: Vec<OutputInfo>,
    /// The pages and the window pages. A span's start at the same place in both.
    pages: [Vec<u32>; 2],
    /// The spans of more than one row.
    pub(crate) long_spans: Vec<SpanInfo>,
    /// For each of the program's shapes of attention, whether it has a window.
    windowed: Vec<bool>,
    /// For each of the program's shapes of attention.
    pub(crate) work: Vec<AttentionWork>,
}

impl Description {
    /// Describes a checked step, filled up with empty rows to `size`.
    pub(crate) fn fill(&mut self, step: &Step, size: StepSize, program: &Program, multiprocessors: usize) {
        self.rows.clear();
        self.outputs.clear();
        self.pages.iter_mut().for_each(Vec::clear);
        self.long_spans.clear();
        self.windowed.clear();
        self.windowed.extend(program.attentions.iter().map(|(shape, _)| shape.window.is_some()));
        let pools = [program.signature.paged, program.signature.windowed];
        self.work.resize_with(program.attentions.len(), AttentionWork::default);
        for work in &mut self.work {
            work.splits.clear();
            work.query_blocks.clear();
            work.is_stepwise = false;
        }
        for span in &step.spans {
            let rows = span.input.rows(program.signature.input_width);
            let first_page = self.pages[0].len().max(self.pages[1].len());
            let info = SpanInfo { row: self.rows.len(), rows, position: span.position, first_page };
            self.long_spans.extend((rows > 1).then_some(info));
            for (pool, own) in
                [&span.pages, &span.window_pages].into_iter().enumerate().filter(|(pool, _)| pools[*pool])
            {
                self.pages[pool].extend(&own[..(span.position + rows).div_ceil(PAGE_POSITIONS)]);
            }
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
                is_long: span.long.into(),
                read_state: span.state.read,
                write_state: span.state.write,
                chain: if row == 0 && rows <= CHAIN_ROWS { rows as i32 } else { 0 },
            }));
            self.outputs.extend((rows - span.outputs..rows).map(|row| OutputInfo {
                seed: span.sampling.seed,
                temperature: span.sampling.temperature,
                position: (span.position + row) as u32,
                row: (info.row + row) as i32,
            }));
            for ((_, kernels), work) in program.attentions.iter().zip(&mut self.work) {
                if !span.stepwise || rows == 1 {
                    kernels.divide(info, multiprocessors, work);
                    continue;
                }
                work.is_stepwise = true;
                for (row, position) in (info.row..info.row + rows).zip(span.position..) {
                    kernels.divide(SpanInfo { row, rows: 1, position, ..info }, multiprocessors, work);
                }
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
            choices,
            out_of_range,
            ..StepInfo::default()
        };
        let pages = self.pages.each_ref().map(|pages| writer.append(pages));
        let with_work = |(work, &windowed): (&AttentionWork, &bool)| StepInfo {
            pages: pages[usize::from(windowed)],
            splits: writer.append(&work.splits),
            query_blocks: writer.append(&work.query_blocks),
            split_count: work.splits.len() as i32,
            ..common
        };
        let infos: Vec<_> = if self.work.is_empty() {
            vec![common]
        } else {
            self.work.iter().zip(&self.windowed).map(with_work).collect()
        };
        let used = std::mem::take(&mut writer.used);
        writer.append(&infos);
        used
    }
}

/// Lays arrays out on the host for a copy at `device`.
pub(crate) struct Writer {
    start: *mut u8,
    capacity: usize,
    device: Address<u8>,
    pub(crate) used: usize,
}

impl Writer {
    /// # Safety
    /// `host` must have `capacity` bytes that nothing else is using.
    pub(crate) unsafe fn new(host: Address<u8>, capacity: usize, device: Address<u8>) -> Self {
        Self { start: host.on_host(), capacity, device, used: 0 }
    }

    pub(crate) fn append<T: Copy>(&mut self, items: &[T]) -> Address<T> {
        let offset = self.used;
        self.used += size_of_val(items).next_multiple_of(CHUNK_BYTES);
        assert!(self.used <= self.capacity, "`most_bytes` bounds every checked step");
        // SAFETY: the range is within the capacity that was promised, and aligned for any field.
        unsafe { self.start.add(offset).cast::<T>().copy_from_nonoverlapping(items.as_ptr(), items.len()) };
        self.device.offset(offset)
    }
}
