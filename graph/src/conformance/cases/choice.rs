//! Choosing tokens on the device.

use super::{Table, trial, values};
use crate::{
    Graph, Input, Readback, Result, Sampling, Span, Step, WeightType,
    conformance::{Trial, graphs::graph_on, random_rows, random_weight, span},
};

pub(super) fn choosing(spans: impl IntoIterator<Item = Span>) -> Step {
    Step { spans: spans.into_iter().collect(), readback: Readback::Choices }
}

pub(super) fn add(table: &mut Table) {
    for width in [5, 1000, 50_257] {
        table.case(format!("choice/greedy/{width}"), move || logits(width, &[0.0], |_, _| ()));
        table.case(format!("choice/temperature/{width}"), move || logits(width, &[1.0, 0.3, 0.0, 5.0], |_, _| ()));
    }
    table.case("choice/ties", || {
        logits(50_257, &[0.0], |index, row| {
            row.iter_mut().skip(index * 2999).step_by(1 + index * 97).for_each(|x| *x = 20.0)
        })
    });
    table.case("choice/far_from_zero", || {
        logits(1000, &[0.0, 1.0], |index, row| row.iter_mut().for_each(|x| *x += [-200.0, 200.0][index / 2 % 2]))
    });
    table.case("choice/not_finite", || {
        logits(1000, &[0.0, 1.0, 0.0], |index, row| match index % 5 {
            0 => row[999] = f32::NAN,
            1 => row[index] = f32::INFINITY,
            2 => row[500] = f32::NEG_INFINITY,
            3 => row.fill(f32::NAN),
            _ => (),
        })
    });
    table.case("choice/chosen", chosen);
}

/// Choices straight from the input, for one sequence and then for several with the temperatures in turn.
fn logits(width: usize, temperatures: &[f32], change: impl Fn(usize, &mut [f32])) -> Result<Trial> {
    let mut index = 0;
    let mut sequence = |(rows, outputs): (usize, usize)| {
        let mut logits: Vec<f32> = random_rows(rows, width, index as u64).iter().map(|x| x * 3.0).collect();
        let sampling = Sampling { temperature: temperatures[index % temperatures.len()], seed: !(index as u64) };
        logits.chunks_mut(width).for_each(|row| change(index, row));
        index += 1;
        Span { position: 100 * index, outputs, sampling, ..values(logits, width) }
    };
    let several = [(1, 1), (4, 3), (2, 0), (1, 1), (3, 1), (1, 1), (1, 1), (8, 8), (1, 1), (1, 1)];
    let steps = [choosing([sequence((1, 1))]), choosing(several.map(sequence))];
    trial(graph_on(width, Graph::select_outputs)?, steps)
}

/// A square embedding maps each token to the next one's logits. Sequences take each other's choices, so that a wrong
/// index shows, and the last step shows which tokens arrived.
fn chosen() -> Result<Trial> {
    let mut graph = Graph::new();
    graph.embed(&random_weight(WeightType::F16, 160, 160, 1)?)?;
    let at = |position: usize, input| Span {
        sampling: Sampling { temperature: 0.01, seed: 5 },
        ..span(input, position, &[], 0)
    };
    let mut steps = vec![choosing([at(0, Input::Tokens(vec![3, 159])), at(0, Input::Tokens(vec![80]))])];
    for position in 2..8 {
        let inputs = [Input::Chosen(2), Input::Tokens(vec![position as u32]), Input::Chosen(position % 2)];
        steps.push(choosing(inputs.map(|input| at(position, input))));
    }
    steps.push(super::step([1, 2, 0].map(|index| at(8, Input::Chosen(index)))));
    trial(graph, steps)
}
