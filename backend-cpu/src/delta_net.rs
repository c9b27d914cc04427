//! A gated delta net, one row after another, so that its bits do not depend on where a sequence is cut.
//!
//! The columns of a head's state are independent. A few at a time stay in the first-level cache through all of a span's
//! rows, and one pass over them writes a row, reads its result and recalls what the next row's key finds.

use std::{ops::Range, sync::Arc};

use castiron_graph::{Activation, DeltaNet, DeltaShape, Gating, Limits, Result, Span, StateSlots};

use crate::{
    buffer::{Buffer, size},
    cores::{Cores, Disjoint},
    math,
    plan::Batch,
    simd::{MOST_LANES, Simd},
};

/// How many rows ahead the convolution asks for its input, whose rows are too far apart for the processor to guess.
const ROWS_AHEAD: usize = 8;
/// Value heads are padded to a multiple of this: two vectors of any instruction set.
const COLUMNS: usize = 2 * MOST_LANES;

pub struct Recurrence {
    net: Arc<DeltaNet>,
    /// The convolution's weights: for each head of the mixed rows, a line for each tap.
    taps: Vec<f32>,
    /// For each slot and each such head, the convolution's earlier rows, oldest first.
    histories: Buffer,
    /// For each slot and head, the state of each few columns, with a line for each element of a key.
    states: Buffer,
}

/// The size of a slot.
pub fn state_bytes(shape: DeltaShape) -> usize {
    (history_len(shape) + shape.value_heads * head_len(shape)) * size_of::<f32>()
}

fn history_len(shape: DeltaShape) -> usize {
    (shape.taps - 1) * shape.mixed_width()
}

fn head_len(shape: DeltaShape) -> usize {
    shape.key_dim * shape.value_dim.next_multiple_of(COLUMNS)
}

/// What one row brings to one head.
#[derive(Clone, Copy)]
struct Update<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    kept: f32,
    strength: f32,
}

/// The columns of a head of the mixed rows: those of the queries come first, then the keys and the values.
fn head_columns(shape: DeltaShape, head: usize) -> Range<usize> {
    let start = |head: usize| {
        head.min(2 * shape.key_heads) * shape.key_dim + head.saturating_sub(2 * shape.key_heads) * shape.value_dim
    };
    start(head)..start(head + 1)
}

fn mixed_heads(shape: DeltaShape) -> usize {
    2 * shape.key_heads + shape.value_heads
}

impl Recurrence {
    pub fn new(net: &Arc<DeltaNet>, limits: &Limits) -> Result<Self> {
        let shape = net.shape;
        let lines = (0..mixed_heads(shape)).flat_map(|head| (0..shape.taps).map(move |tap| (head, tap)));
        let taps = lines.flat_map(|(head, tap)| {
            head_columns(shape, head).map(move |column| net.convolution[column * shape.taps + tap])
        });
        let slots = |len| Buffer::new(size([limits.states, len, size_of::<f32>()]));
        let (histories, states) = (slots(history_len(shape))?, slots(shape.value_heads * head_len(shape))?);
        Ok(Self { net: net.clone(), taps: taps.collect(), histories, states })
    }

    /// The inputs are the op's `mixed`, `gate`, `decay` and `strength`.
    pub fn run<S: Simd>(
        &mut self,
        cores: Cores<S>,
        batch: &Batch,
        inputs: [&[f32]; 4],
        result: &mut [f32],
        spare: &mut [f32],
    ) {
        let (net, taps, [mixed, gate, decay, strength]) = (&*self.net, &self.taps, inputs);
        let (simd, shape, rows) = (cores.simd, net.shape, batch.rows.len());
        let span_of = |index: usize| (&batch.step.spans[index], batch.spans[index].clone());

        // This holds every row of the first head, then those of the next.
        let (convolved, histories) = (Disjoint::new(spare), Disjoint::new(self.histories.floats()));
        cores.run(
            batch.spans.len() * mixed_heads(shape),
            #[inline(always)]
            |task, _| {
                let ((span, own), head) = (span_of(task / mixed_heads(shape)), task % mixed_heads(shape));
                let Range { start, end } = head_columns(shape, head);
                let (width, earlier) = (end - start, shape.taps - 1);
                // SAFETY: each head of each span is one task.
                let (history, sums) = unsafe {
                    let history = resume(span, &histories, history_len(shape), start * earlier..end * earlier);
                    (history, convolved.part(start * rows + own.start * width, own.len() * width))
                };
                let input = &mixed[own.start * shape.mixed_width() + start..];
                convolve(simd, shape, &taps[start * shape.taps..end * shape.taps], input, history, sums);
                if head < 2 * shape.key_heads {
                    let further = if head < shape.key_heads { shape.key_dim as f32 } else { 1.0 };
                    for sums in sums.chunks_exact_mut(width) {
                        let squares = math::sum_of_squares(simd, sums) + DeltaShape::LENGTH_EPSILON;
                        math::scale(simd, sums, (squares * further).sqrt().recip());
                    }
                }
            },
        );

        let (convolved, states, result) = (&*spare, Disjoint::new(self.states.floats()), Disjoint::new(result));
        cores.run(
            batch.spans.len() * shape.value_heads,
            #[inline(always)]
            |task, _| {
                let DeltaShape { key_heads, value_heads, key_dim, value_dim, .. } = shape;
                let ((span, own), head) = (span_of(task / value_heads), task % value_heads);
                let heads = [shape.key_head(head), key_heads + shape.key_head(head), 2 * key_heads + head];
                let [queries, keys, values] = heads.map(|head| &convolved[head_columns(shape, head).start * rows..]);
                let (mut updates, mut results) = (Vec::with_capacity(own.len()), vec![0.0; own.len() * value_dim]);
                for row in own.clone() {
                    let x = decay[row * value_heads + head] + net.decay_biases[head];
                    updates.push(Update {
                        query: &queries[row * key_dim..][..key_dim],
                        key: &keys[row * key_dim..][..key_dim],
                        value: &values[row * value_dim..][..value_dim],
                        kept: math::exp(simd, net.decay_rates[head] * (x.max(0.0) + (-x.abs()).exp().ln_1p())),
                        strength: math::sigmoid(simd, strength[row * value_heads + head]),
                    });
                }
                let len = head_len(shape);
                // SAFETY: each head of each span is one task.
                let state = unsafe { resume(span, &states, value_heads * len, head * len..(head + 1) * len) };
                for (first, state) in
                    (0..value_dim).step_by(2 * S::LANES).zip(state.chunks_exact_mut(key_dim * 2 * S::LANES))
                {
                    advance_columns(simd, &updates, first..value_dim.min(first + 2 * S::LANES), state, &mut results);
                }
                for (row, values) in own.zip(results.chunks_exact_mut(value_dim)) {
                    let start = (row * value_heads + head) * value_dim;
                    math::rms_norm(simd, values, &net.norm);
                    math::gate(simd, Gating::Plain(Activation::Silu), &gate[start..], values);
                    // SAFETY: likewise.
                    unsafe { result.part(start, value_dim) }.copy_from_slice(values);
                }
            },
        );
    }
}

/// A part of the slot that a span writes, holding the state before its first row.
///
/// # Safety
/// No other task may use that part for this span. No other span uses the slot, as the step's check made sure.
#[inline(always)]
unsafe fn resume<'a>(span: &Span, slots: &Disjoint<'a, f32>, slot_len: usize, part: Range<usize>) -> &'a mut [f32] {
    let StateSlots { read, write } = span.state;
    // SAFETY: as above.
    let state = unsafe { slots.part(write as usize * slot_len + part.start, part.len()) };
    if span.position == 0 {
        state.fill(0.0);
    } else if read != write {
        // SAFETY: no span writes a slot that another reads.
        state.copy_from_slice(unsafe { slots.read(read as usize * slot_len + part.start, part.len()) });
    }
    state
}

/// One head of a span's rows, which starts `input`.
#[inline(always)]
fn convolve<S: Simd>(simd: S, shape: DeltaShape, taps: &[f32], input: &[f32], history: &mut [f32], sums: &mut [f32]) {
    let (width, stride, earlier) = (taps.len() / shape.taps, shape.mixed_width(), shape.taps - 1);
    let rows = sums.len() / width;
    for (row, sums) in sums.chunks_exact_mut(width).enumerate() {
        for column in (0..width).step_by(16) {
            simd.prefetch(input.as_ptr().wrapping_add((row + ROWS_AHEAD) * stride + column).cast());
        }
        sums.fill(0.0);
        for (at, weights) in (row..).zip(taps.chunks_exact(width)) {
            let source = if at < earlier { &history[at * width..] } else { &input[(at - earlier) * stride..] };
            math::add_products(simd, sums, source, weights);
        }
        math::activate(simd, Activation::Silu, sums);
    }
    history.copy_within(rows.min(earlier) * width.., 0);
    for (row, held) in (0..rows).rev().zip(history.rchunks_exact_mut(width)) {
        held.copy_from_slice(&input[row * stride..][..width]);
    }
}

#[inline(always)]
fn advance_columns<S: Simd>(
    simd: S,
    updates: &[Update],
    columns: Range<usize>,
    state: &mut [f32],
    results: &mut [f32],
) {
    let (zeros, mut padded) = ([simd.splat(0.0); 2], [0.0; COLUMNS]);
    let mut recalled = zeros;
    for (line, &key) in state.chunks_exact(2 * S::LANES).zip(updates[0].key) {
        simd.read_ahead(line.as_ptr().cast(), size_of_val(line));
        for half in 0..2 {
            recalled[half] = simd.mul_add(simd.load(&line[half * S::LANES..]), simd.splat(key), recalled[half]);
        }
    }
    for (index, (update, result)) in updates.iter().zip(results.chunks_exact_mut(updates[0].value.len())).enumerate() {
        let (mut changes, mut read, kept) = (zeros, zeros, simd.splat(update.kept));
        padded[..columns.len()].copy_from_slice(&update.value[columns.clone()]);
        for half in 0..2 {
            let surprise =
                simd.mul_add(recalled[half], simd.splat(-update.kept), simd.load(&padded[half * S::LANES..]));
            changes[half] = simd.mul(surprise, simd.splat(update.strength));
        }
        recalled = zeros;
        let next_key = updates.get(index + 1).unwrap_or(update).key;
        let lines = state.chunks_exact_mut(2 * S::LANES).zip(update.key).zip(update.query).zip(next_key);
        for (((line, &key), &query), &next_key) in lines {
            for half in 0..2 {
                let line = &mut line[half * S::LANES..];
                let held = simd.mul_add(changes[half], simd.splat(key), simd.mul(simd.load(line), kept));
                simd.store(held, line);
                read[half] = simd.mul_add(held, simd.splat(query), read[half]);
                recalled[half] = simd.mul_add(held, simd.splat(next_key), recalled[half]);
            }
        }
        let mut values = [0.0; COLUMNS];
        simd.store(read[0], &mut values);
        simd.store(read[1], &mut values[S::LANES..]);
        result[columns.clone()].copy_from_slice(&values[..columns.len()]);
    }
}
