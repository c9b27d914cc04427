//! A gated delta net, one row after another, so that its bits do not depend on where a sequence is cut.
//!
//! The columns of a head's state are independent. A few at a time stay in the first-level cache through all of a span's
//! rows, and one pass over them writes a row, reads its result and recalls what the next row's key finds.

use std::{ops::Range, sync::Arc};

use castiron_graph::{Activation, DeltaNet, DeltaShape, Gating, Limits, Result, Row, Span, StateSlots};
use rayon::prelude::*;

use crate::{
    buffer::{Buffer, size},
    math,
    simd::Simd,
};

/// Value heads are padded to a multiple of this: two vectors of any instruction set.
const COLUMNS: usize = 32;

pub struct Recurrence {
    net: Arc<DeltaNet>,
    /// The convolution's weights, a row for each tap.
    taps: Vec<f32>,
    /// For each slot, the convolution's earlier rows, oldest first.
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

impl Recurrence {
    pub fn new(net: &Arc<DeltaNet>, limits: &Limits) -> Result<Self> {
        let shape = net.shape;
        let taps = (0..shape.taps).flat_map(|tap| net.convolution[tap..].iter().step_by(shape.taps)).copied().collect();
        let slots = |len| Buffer::new(size([limits.states, len, size_of::<f32>()]));
        let (histories, states) = (slots(history_len(shape))?, slots(shape.value_heads * head_len(shape))?);
        Ok(Self { net: net.clone(), taps, histories, states })
    }

    /// The inputs are the op's `mixed`, `gate`, `decay` and `strength`.
    pub fn run<S: Simd>(&mut self, simd: S, rows: &[Row], inputs: [&[f32]; 4], result: &mut [f32], spare: &mut [f32]) {
        let (shape, [mixed, ..]) = (self.net.shape, inputs);
        let mut spans: Vec<(&Span, Range<usize>)> = Vec::new();
        for rows in rows.chunk_by(|a, b| std::ptr::eq(a.span, b.span)) {
            let start = spans.last().map_or(0, |(_, rows)| rows.end);
            spans.push((rows[0].span, start..start + rows.len()));
        }
        for (span, _) in &spans {
            start_from(span, self.histories.floats(), history_len(shape));
            start_from(span, self.states.floats(), shape.value_heads * head_len(shape));
        }
        let convolved = &mut spare[..mixed.len()];
        self.convolve(simd, rows, mixed, convolved);
        for (span, rows) in &spans {
            let history =
                &mut self.histories.floats()[span.state.write as usize * history_len(shape)..][..history_len(shape)];
            let new = &mixed[rows.start * shape.mixed_width()..rows.end * shape.mixed_width()];
            let (count, len) = (new.len().min(history.len()), history.len());
            history.copy_within(count.., 0);
            history[len - count..].copy_from_slice(&new[new.len() - count..]);
        }

        let mut slots: Vec<_> = self.states.floats().chunks_mut(shape.value_heads * head_len(shape)).collect();
        let (mut tasks, mut results) = (Vec::new(), result.chunks_mut(shape.value_dim));
        for (span, rows) in spans {
            let states = std::mem::take(&mut slots[span.state.write as usize]).chunks_mut(head_len(shape));
            let first = tasks.len();
            tasks.extend(states.enumerate().map(|(head, state)| (head, rows.clone(), state, Vec::new())));
            for (index, result) in results.by_ref().take(rows.len() * shape.value_heads).enumerate() {
                tasks[first + index % shape.value_heads].3.push(result);
            }
        }
        let (net, convolved) = (&*self.net, &*convolved);
        tasks.par_iter_mut().for_each(|(head, rows, state, results)| {
            simd.enable(
                #[inline(always)]
                || {
                    advance_head(
                        simd,
                        net,
                        (*head, rows.clone()),
                        [convolved, inputs[1], inputs[2], inputs[3]],
                        state,
                        results,
                    )
                },
            )
        });
    }

    /// Also gives queries and keys their lengths.
    fn convolve<S: Simd>(&self, simd: S, rows: &[Row], mixed: &[f32], convolved: &mut [f32]) {
        let (shape, histories) = (self.net.shape, bytemuck::cast_slice::<_, f32>(&self.histories));
        let width = shape.mixed_width();
        convolved.par_chunks_mut(width).zip(rows).enumerate().for_each(|(index, (sums, row))| {
            simd.enable(
                #[inline(always)]
                || {
                    sums.fill(0.0);
                    let history = &histories[row.span.state.write as usize * history_len(shape)..];
                    for (tap, weights) in self.taps.chunks_exact(width).enumerate() {
                        let (back, within) = (shape.taps - 1 - tap, row.position - row.span.position);
                        let source = if back <= within {
                            &mixed[(index - back) * width..]
                        } else {
                            &history[(within + tap) * width..]
                        };
                        for ((sum, x), weight) in sums.iter_mut().zip(source).zip(weights) {
                            *sum += x * weight;
                        }
                    }
                    for sum in sums.iter_mut() {
                        *sum = math::activate(simd, Activation::Silu, *sum);
                    }
                    for (index, head) in sums[..2 * shape.key_width()].chunks_exact_mut(shape.key_dim).enumerate() {
                        let squares = math::sum(head, |x| x * x) + DeltaShape::LENGTH_EPSILON;
                        let further = if index < shape.key_heads { shape.key_dim as f32 } else { 1.0 };
                        math::scale(head, (squares * further).sqrt().recip());
                    }
                },
            )
        });
    }
}

/// Puts a span's first state in the slot that it writes.
fn start_from(span: &Span, slots: &mut [f32], len: usize) {
    let StateSlots { read, write } = span.state;
    if span.position == 0 {
        slots[write as usize * len..][..len].fill(0.0);
    } else if read != write {
        slots.copy_within(read as usize * len..(read as usize + 1) * len, write as usize * len);
    }
}

#[inline(always)]
fn advance_head<S: Simd>(
    simd: S,
    net: &DeltaNet,
    (head, rows): (usize, Range<usize>),
    [convolved, gate, decay, strength]: [&[f32]; 4],
    state: &mut [f32],
    results: &mut [&mut [f32]],
) {
    let shape @ DeltaShape { key_dim, value_dim, value_heads, .. } = net.shape;
    let update = |row: usize| {
        let (mixed, key_start) = (&convolved[row * shape.mixed_width()..], shape.key_head(head) * key_dim);
        let x = decay[row * value_heads + head] + net.decay_biases[head];
        Update {
            query: &mixed[key_start..][..key_dim],
            key: &mixed[shape.key_width() + key_start..][..key_dim],
            value: &mixed[2 * shape.key_width() + head * value_dim..][..value_dim],
            kept: math::exp(simd, net.decay_rates[head] * (x.max(0.0) + (-x.abs()).exp().ln_1p())),
            strength: math::activate(simd, Activation::Sigmoid, strength[row * value_heads + head]),
        }
    };
    let updates: Vec<_> = rows.clone().map(update).collect();
    for (first, state) in (0..value_dim).step_by(2 * S::LANES).zip(state.chunks_exact_mut(key_dim * 2 * S::LANES)) {
        advance_columns(simd, &updates, first..value_dim.min(first + 2 * S::LANES), state, results);
    }
    for (row, result) in rows.zip(results) {
        math::rms_norm(result, &net.norm);
        math::gate(
            simd,
            Gating::Plain(Activation::Silu),
            &gate[row * shape.value_width() + head * value_dim..],
            result,
        );
    }
}

#[inline(always)]
fn advance_columns<S: Simd>(
    simd: S,
    updates: &[Update],
    columns: Range<usize>,
    state: &mut [f32],
    results: &mut [&mut [f32]],
) {
    let (zeros, mut padded) = ([simd.splat(0.0); 2], [0.0; COLUMNS]);
    let mut recalled = zeros;
    for (line, &key) in state.chunks_exact(2 * S::LANES).zip(updates[0].key) {
        for half in 0..2 {
            recalled[half] = simd.mul_add(simd.load(&line[half * S::LANES..]), simd.splat(key), recalled[half]);
        }
    }
    for (index, (update, result)) in updates.iter().zip(results).enumerate() {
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
