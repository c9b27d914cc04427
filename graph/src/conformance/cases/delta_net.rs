//! Gated delta nets.

use std::ops::Range;

use super::{Table, scale, step, trial};
use crate::{
    DeltaNet, DeltaShape, Graph, HeadOrder, Input, Norm, Readback, Result, Span, StateSlots, Step, Value, Vector,
    WeightType,
    conformance::{Trial, graphs::graph_on, random_rows, random_weight, span},
};

/// Heads as wide as Qwen3.5's. A query that is nearly at right angles to the keys magnifies any rounding, even of the
/// inputs, so with fewer key heads one of them would set a row's error.
const USUAL: DeltaShape =
    DeltaShape { key_heads: 4, value_heads: 8, key_dim: 128, value_dim: 128, taps: 4, order: HeadOrder::Grouped };
/// Qwen3.5-27B's, as in a GGUF file.
const TILED: DeltaShape = DeltaShape { key_heads: 16, value_heads: 48, order: HeadOrder::Tiled, ..USUAL };
const ODD: DeltaShape = DeltaShape { key_heads: 3, value_heads: 3, key_dim: 44, value_dim: 140, taps: 5, ..USUAL };

/// One row of a [`graph`]'s input.
struct Row<'a> {
    position: usize,
    queries: &'a mut [f32],
    keys: &'a mut [f32],
    values: &'a mut [f32],
    gate: &'a mut [f32],
    decay: &'a mut [f32],
    strength: &'a mut [f32],
}

type Change = fn(Row);

pub(super) fn add(table: &mut Table) {
    for (name, shape) in [("usual", USUAL), ("odd", ODD)] {
        table
            .case(format!("delta_net/{name}/chunks"), move || chunks(shape, &[1, 2, 70, 1, 1, 64, 16, 129, 1], |_| ()));
        table.case(format!("delta_net/{name}/sequences"), move || sequences(shape));
    }
    table.case("delta_net/tiled/chunks", || chunks(TILED, &[70, 1, 1, 2], |_| ()));
    table.case("delta_net/usual/slots", slots);
    table.case("delta_net/usual/same_bits", same_bits);
    table.case("delta_net/usual/tokens", tokens);
    let changes: [(&str, Change); 8] = [
        ("repeated_keys", |row| repeat_key(row, -40.0)),
        ("repeated_keys_fading", |row| repeat_key(row, -6.0)),
        ("strong_decay", |row| row.decay.fill([3e4, 9.0, 0.0, -3.0, 60.0][row.position % 5])),
        ("weak_writes", |row| row.strength.fill(-25.0)),
        ("large", |row| [row.queries, row.keys, row.values, row.gate].into_iter().for_each(|part| scale(part, 1e9))),
        ("tiny", |row| [row.queries, row.keys, row.values].into_iter().for_each(|part| scale(part, 1e-9))),
        ("unlike_rows", |row| scale(row.values, [1e-3, 1e3, 0.0, 1.0][row.position / 23 % 4])),
        ("growing", |row| scale(row.values, 1e-12 * 1.15f32.powi(row.position as i32))),
    ];
    for (name, change) in changes {
        table.case(format!("delta_net/range/{name}"), move || chunks(USUAL, &[200, 1, 66, 1], change));
    }
}

/// Each write undoes the one before it, so that rounding any of them shows.
fn repeat_key(row: Row, decay: f32) {
    row.keys.copy_from_slice(&random_rows(1, row.keys.len(), 0));
    // The SiLU of large inputs is mostly positive, which keeps queries well away from right angles to the key.
    [row.queries, row.keys].into_iter().for_each(|part| scale(part, 8.0));
    row.decay.fill(decay);
    row.strength.fill(9.0);
}

/// Where the op's four inputs lie in a row.
fn columns(shape: DeltaShape) -> [Range<usize>; 4] {
    let mut end = 0;
    [shape.mixed_width(), shape.value_width(), shape.value_heads, shape.value_heads].map(|width| {
        end += width;
        end - width..end
    })
}

fn width(shape: DeltaShape) -> usize {
    columns(shape)[3].end
}

/// A delta net on the columns of `x`, whose heads forget at unlike rates.
fn delta_net(graph: &mut Graph, x: Value, shape: DeltaShape) -> Result<Value> {
    let vector = |len: usize, mean: f32, deviation: f32| -> Vector {
        random_rows(1, len, len as u64).into_iter().map(|value| mean + deviation * value).collect()
    };
    let net = DeltaNet {
        shape,
        convolution: vector(shape.mixed_width() * shape.taps, 0.0, 0.5),
        decay_rates: (0..shape.value_heads).map(|head| [-0.01, -1.0, -0.1][head % 3]).collect(),
        decay_biases: vector(shape.value_heads, 0.0, 0.5),
        norm: Norm { gains: vector(shape.value_dim, 1.0, 0.2), epsilon: 1e-6 },
    };
    let [mixed, gate, decay, strength] =
        columns(shape).map(|range| graph.columns(x, range.map(|i| i as u32).collect()));
    graph.delta_net([mixed?, gate?, decay?, strength?], net)
}

fn graph(shape: DeltaShape) -> Result<Graph> {
    graph_on(width(shape), |graph, x| delta_net(graph, x, shape))
}

/// Random rows at these positions, from one slot to another.
fn rows(shape: DeltaShape, positions: Range<usize>, [read, write]: [u32; 2], change: Change) -> Span {
    let mut all = random_rows(positions.len(), width(shape), (positions.end * 100) as u64 + u64::from(write));
    for (position, row) in positions.clone().zip(all.chunks_mut(width(shape))) {
        let (queries, row) = row.split_at_mut(shape.key_width());
        let (keys, row) = row.split_at_mut(shape.key_width());
        let (values, row) = row.split_at_mut(shape.value_width());
        let (gate, row) = row.split_at_mut(shape.value_width());
        let (decay, strength) = row.split_at_mut(shape.value_heads);
        change(Row { position, queries, keys, values, gate, decay, strength });
    }
    Span { state: StateSlots { read, write }, ..span(Input::Values(all), positions.start, &[], width(shape)) }
}

/// One sequence, in steps of these numbers of rows.
fn chunks(shape: DeltaShape, counts: &[usize], change: Change) -> Result<Trial> {
    let mut end = 0;
    let steps = counts.iter().map(|count| {
        end += count;
        step([rows(shape, end - count..end, [0, 0], change)])
    });
    trial(graph(shape)?, steps)
}

/// Prompts together, single rows together, both at once, and more prompts than a launch is likely to take.
fn sequences(shape: DeltaShape) -> Result<Trial> {
    let mut lengths = [0; 19];
    let mut advance = |counts: &[(usize, usize)]| {
        step(counts.iter().map(|&(sequence, count)| {
            lengths[sequence] += count;
            rows(shape, lengths[sequence] - count..lengths[sequence], [sequence as u32; 2], |_| ())
        }))
    };
    let steps = [
        advance(&[(0, 65), (1, 3), (2, 20), (3, 1)]),
        advance(&[(3, 1), (2, 1), (1, 1), (0, 1)]),
        advance(&[(2, 1), (4, 70), (0, 1), (1, 4), (3, 1)]),
        advance(&(0..19).map(|sequence| (sequence, 16 + sequence.min(3))).collect::<Vec<_>>()),
        advance(&(0..19).map(|sequence| (sequence, 1)).collect::<Vec<_>>()),
    ];
    trial(graph(shape)?, steps)
}

/// Sequences that branch from one slot and leave it as it was, and slots full of NaN that new sequences take over.
fn slots() -> Result<Trial> {
    let sound = |positions, slots| rows(USUAL, positions, slots, |_| ());
    let spoiled = |slot| Span { outputs: 0, ..rows(USUAL, 0..25, [slot; 2], |row| row.keys.fill(f32::NAN)) };
    let steps = [
        step([sound(0..9, [3, 0])]),
        step([sound(9..10, [0, 1]), sound(9..11, [0, 2]), sound(9..30, [0, 3])]),
        step([sound(9..10, [0, 0]), sound(10..11, [1, 1]), sound(11..12, [2, 2]), sound(30..31, [3, 3])]),
        step([spoiled(0), spoiled(1), spoiled(2)]),
        step([sound(0..1, [0, 0]), sound(0..2, [1, 1]), sound(0..17, [2, 2])]),
        step([sound(1..4, [0, 0]), sound(2..3, [1, 1]), sound(17..18, [2, 2])]),
    ];
    trial(graph(USUAL)?, steps)
}

/// One row alone, among other single rows, and beside a prompt.
fn same_bits() -> Result<Trial> {
    let next = |count: usize, slot| rows(USUAL, 7..7 + count, [0, slot], |_| ());
    let steps = [
        step([rows(USUAL, 0..7, [0, 0], |_| ())]),
        step([next(1, 1)]),
        step((1..6).map(|slot| next(1, slot))),
        step([next(1, 1), next(40, 2)]),
    ];
    Ok(Trial { same_bits: vec![1, 2, 3], ..trial(graph(USUAL)?, steps)? })
}

/// Two layers that choose tokens. A backend may fill such steps up with rows, which must leave the first slot alone.
fn tokens() -> Result<Trial> {
    let mut graph = Graph::new();
    let x = graph.embed(&random_weight(WeightType::F16, 50, width(USUAL), 1)?)?;
    let x = graph.scale(x, 50.0)?;
    let (first, second) = (delta_net(&mut graph, x, USUAL)?, graph.scale(x, -1.0)?);
    let second = delta_net(&mut graph, second, USUAL)?;
    graph.add(first, second)?;
    let choose = |position: usize, count: usize, slots: Range<u32>| {
        let own = |slot: u32| {
            let tokens = (position..position + count).map(|position| position as u32 * 5 + slot).collect();
            Span { state: StateSlots { read: slot, write: slot }, ..span(Input::Tokens(tokens), position, &[], 0) }
        };
        Step { readback: Readback::Choices, ..step(slots.map(own)) }
    };
    let last = Step { readback: Readback::Values, ..choose(5, 1, 0..4) };
    trial(graph, [choose(0, 3, 0..4), choose(3, 1, 1..4), choose(4, 1, 1..4), choose(3, 2, 0..1), last])
}
