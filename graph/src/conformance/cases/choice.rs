//! Choosing tokens on the device.

use super::{Table, trial, values};
use crate::{
    Graph, Input, Readback, Result, Sampling, Shaping, Span, Step, WeightType,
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
    for (width, spread) in [(5, 1.0), (1000, 3.0), (50_257, 0.02), (50_257, 3.0)] {
        table.case(format!("choice/shaped/{width}/{spread}"), move || shaped(width, 4, |logit| logit * spread));
    }
    table.case("choice/shaped/262400", || shaped(262_400, 1, |logit| logit));
    table.case("choice/shaped/ties", || shaped(3000, 4, |logit| (logit * 4.0).round()));
    table.case("choice/shaped/not_finite", || shaped(3000, 1, |logit| if logit > 0.0 { f32::NAN } else { logit }));
    table.case("choice/shaped/edges", edges);
    table.case("choice/shaped/fresh_tokens", fresh_tokens);
}

/// Each kind of shaping, and then all at once, beside a span that has none.
fn shaped(width: usize, steps: usize, change: impl Fn(f32) -> f32) -> Result<Trial> {
    let spread = |count: usize| (0..width as u32).step_by(width.div_ceil(count));
    let mask = Some((0..width.div_ceil(32) as u32).map(|word| 0x8421_1248_u32.rotate_left(word)).collect::<Vec<_>>());
    let biases: Vec<_> = spread(40).map(|token| (token, [8.0, -1e9, 7.5][token as usize % 3])).collect();
    let seen: Vec<_> = spread(600).map(|token| (token, token % 4)).collect();
    let plain = Shaping::default;
    let penalties = Shaping { seen, repetition: 0.5, presence: -2.0, frequency: 0.4, ..plain() };
    let everything = Shaping { mask: mask.clone(), biases: biases.clone(), likeliest: 3, ..penalties.clone() };
    let kinds = [
        (1.0, Some(Shaping { top_k: 3, ..plain() })),
        (0.6, Some(Shaping { top_p: 0.4, ..plain() })),
        (0.8, None),
        (2.0, Some(Shaping { top_k: 64, top_p: 0.5, ..plain() })),
        (1.5, Some(Shaping { min_p: 0.3, likeliest: 20, ..plain() })),
        (0.0, Some(Shaping { mask, top_k: 2, ..plain() })),
        (0.0, Some(Shaping { biases, ..plain() })),
        (0.7, Some(penalties)),
        (3.0, Some(Shaping { top_k: 900, top_p: 0.2, min_p: 0.01, ..everything })),
    ];
    let steps = (0..steps).map(|step| {
        choosing((step as u64 * 100..).zip(kinds.clone()).map(|(seed, (temperature, shaping))| Span {
            position: 600,
            sampling: Sampling { temperature, seed },
            shaping: shaping.map(Into::into),
            ..values(random_rows(1, width, seed).into_iter().map(&change).collect(), width)
        }))
    });
    trial(graph_on(width, Graph::select_outputs)?, steps)
}

/// A few tokens are all but equally likely and few of them are kept, so that an edge wrong by one token soon shows.
fn edges() -> Result<Trial> {
    const WIDTH: usize = 2500;
    let limits = [(2, 1.0, 0.0), (0, 0.3, 0.0), (4, 0.6, 0.0), (5, 0.0, 0.0), (0, 1.0, 0.997)];
    let steps = limits.into_iter().flat_map(|limit| [0.002, 0.03].map(|gap| (limit, gap)));
    let steps = steps.enumerate().map(|(seed, ((top_k, top_p, min_p), gap))| {
        let mut row = vec![-30.0; WIDTH];
        (0..8).for_each(|rank| row[(rank * 937 + 5) % WIDTH] = 2.0 - gap * rank as f32);
        choosing([Span {
            sampling: Sampling { temperature: 1.0, seed: seed as u64 },
            shaping: Some(Shaping { top_k, top_p, min_p, ..Shaping::default() }.into()),
            ..values(row.repeat(16), WIDTH)
        }])
    });
    trial(graph_on(WIDTH, Graph::select_outputs)?, steps)
}

/// Penalties so negative that the choice is whichever token counts most, on the device or among the span's own.
fn fresh_tokens() -> Result<Trial> {
    let mut graph = Graph::new();
    graph.embed(&random_weight(WeightType::F16, 160, 160, 1)?)?;
    let at = |input: Input, seen: &[(u32, u32)]| {
        let shaping = Shaping { seen: seen.into(), presence: -10.0, frequency: -10.0, ..Shaping::default() };
        Span { shaping: Some(shaping.into()), ..span(input, 9, &[], 0) }
    };
    let steps = [
        choosing([at(Input::Tokens(vec![3]), &[(20, 1)]), at(Input::Tokens(vec![80]), &[])]),
        choosing([at(Input::Chosen(1), &[(7, 0)]), at(Input::Chosen(0), &[(7, 2), (20, 2)])]),
        choosing([at(Input::Chosen(1), &[]), at(Input::Tokens(vec![1, 2, 150, 150, 150, 2, 2, 2]), &[(2, 1)])]),
    ];
    trial(graph, steps)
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
