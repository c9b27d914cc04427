//! Each op alone, where no fusion can hide it.

use super::{FEW_ROW_COUNTS, Table, changed_rows, plain_rows, scale, step, trial, values};
use crate::{
    Activation, Graph, Input, LongRope, Pairing, Rope, Span, WeightType,
    conformance::{
        graphs::{add_bias, graph_on, normalize, normalize_runs, project},
        random_rows, random_weight, rope, span,
    },
};

pub(super) fn add(table: &mut Table) {
    for weight_type in WeightType::ALL {
        table.case(format!("embed/{weight_type}"), move || {
            let mut graph = Graph::new();
            graph.embed(&random_weight(weight_type, 77, super::matmul::ragged_inputs(weight_type), 1)?)?;
            let tokens = [vec![76], vec![0, 5, 5], (0..150).map(|index| index * 31 % 77).collect()];
            trial(graph, tokens.map(|tokens| step([span(Input::Tokens(tokens), 0, &[], 0)])))
        });
    }
    elementwise(table);
    for width in [1, 33, 5000] {
        table.case(format!("op/softmax/{width}"), move || {
            // Far from zero and with masked columns, as scores are.
            changed_rows(graph_on(width, Graph::softmax)?, &[1, 20], |index, row| {
                row.iter_mut().for_each(|x| *x = *x * 4.0 + [0.0, 500.0, -500.0][index % 3]);
                row.iter_mut().skip(1).step_by(7).for_each(|x| *x = f32::NEG_INFINITY);
            })
        });
    }
    let long = Some(LongRope { after: 4096, frequencies: (1..=10).map(|pair| 0.5 / f64::from(pair)).collect() });
    let partial = Rope { head_dim: 50, long, gain: 1.3, ..rope(20, Pairing::Halves) };
    for (name, rope) in
        [("adjacent", rope(64, Pairing::Adjacent)), ("halves", rope(96, Pairing::Halves)), ("partial", partial)]
    {
        table.case(format!("op/rope/{name}"), move || {
            let width = 3 * rope.head_dim;
            let rows = |position: usize, count| values(random_rows(count, width, position as u64), width);
            let at = |(position, count)| Span { position, long: position > 4000, ..rows(position, count) };
            // An angle formed in f32 is a hundredth of a radian off at the last of these.
            let steps = [step([at((0, 70))]), step([(4095, 2), (1, 1), (32_767, 3), (262_000, 20)].map(at))];
            trial(graph_on(width, |graph, x| graph.rope(x, &rope))?, steps)
        });
    }
    outputs(table);
}

fn elementwise(table: &mut Table) {
    for width in [100, 4096] {
        table.case(format!("op/rms_norm/{width}"), move || {
            // The small rows are where epsilon counts.
            let change = |index: usize, row: &mut [f32]| scale(row, [1.0, 1e-3, 1e6, 0.0][index % 4]);
            changed_rows(graph_on(width, normalize)?, &FEW_ROW_COUNTS, change)
        });
    }
    table.case("op/bias", || plain_rows(graph_on(101, |graph, x| add_bias(graph, x, 0.0))?, &FEW_ROW_COUNTS));
    for (name, activation) in
        [("silu", Activation::Silu), ("gelu_tanh", Activation::GeluTanh), ("sigmoid", Activation::Sigmoid)]
    {
        table.case(format!("op/{name}"), move || {
            changed_rows(graph_on(101, |graph, x| graph.activate(x, activation))?, &FEW_ROW_COUNTS, unlike_sizes)
        });
    }
    table.case("op/soft_cap", || {
        changed_rows(graph_on(2501, |graph, x| graph.soft_cap(x, 30.0))?, &[1, 11], unlike_sizes)
    });
    table.case("op/scale", || plain_rows(graph_on(101, |graph, x| graph.scale(x, -2.5))?, &FEW_ROW_COUNTS));
    table.case("op/columns", || {
        let columns = (0..1030).map(|index| index * 37 % 101).collect();
        plain_rows(graph_on(101, |graph, x| graph.columns(x, columns))?, &FEW_ROW_COUNTS)
    });
    for (heads, head_dim) in [(11, 50), (2, 1100)] {
        table.case(format!("op/rms_norm/heads_of_{head_dim}"), move || {
            let change = |_, row: &mut [f32]| scale(&mut row[..head_dim], 1e-3);
            changed_rows(graph_on(heads * head_dim, |graph, x| normalize_runs(graph, x, head_dim))?, &[1, 11], change)
        });
    }
    for (name, op) in [("add", Graph::add as fn(&mut Graph, _, _) -> _), ("mul", Graph::mul)] {
        table.case(format!("op/{name}"), move || {
            let graph = graph_on(101, |graph, x| add_bias(graph, x, 1.0).and_then(|other| op(graph, x, other)))?;
            plain_rows(graph, &FEW_ROW_COUNTS)
        });
    }
}

fn unlike_sizes(index: usize, row: &mut [f32]) {
    scale(row, [3.0, 1e-4, 200.0][index % 3]);
}

/// Steps in which only some rows are outputs, or none.
fn outputs(table: &mut Table) {
    for (name, selects) in [("select_outputs", true), ("unselected_outputs", false)] {
        table.case(format!("op/{name}"), move || {
            let graph = graph_on(96, |graph, x| {
                let rows = if selects { graph.select_outputs(x)? } else { x };
                let product = project(graph, rows, WeightType::Q8_0, 96)?;
                graph.add(product, rows)
            })?;
            let last = |&(rows, outputs)| Span { outputs, ..values(random_rows(rows, 96, rows as u64), 96) };
            let spans: [&[_]; 5] =
                [&[(70, 1)], &[(5, 0)], &[(3, 2), (9, 0), (1, 1), (40, 30), (2, 0)], &[(1, 1)], &[(4, 0), (6, 3)]];
            trial(graph, spans.map(|spans| step(spans.iter().map(last))))
        });
    }
}
