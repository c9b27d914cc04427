//! Spans whose rows must have the bits of decoding them one by one.

use std::ops::Range;

use super::{Table, step};
use crate::{
    Attention, CacheType, Graph, Input, Pairing, Result, Span, Step, WeightType,
    conformance::{ATTENTION_INPUTS, Transformer, Trial, attention_graph, attention_shape, random_rows, span},
};

pub(super) fn add(table: &mut Table) {
    for cache_type in CacheType::ALL {
        for (name, window) in [("attention", None), ("window", Some(50))] {
            table.case(format!("stepwise/{name}/{cache_type}"), move || {
                let graph = attention_graph(Attention { window, ..attention_shape(4, 2, 64) }, Some(Pairing::Halves))?;
                let row = |position: usize| random_rows(1, ATTENTION_INPUTS, position as u64);
                three_ways(graph, cache_type, |positions| Input::Values(positions.flat_map(row).collect()))
            });
        }
    }
    table.case("stepwise/transformer", || {
        let token = |position: usize| (position * 37 % Transformer::VOCABULARY) as u32;
        let graph = Transformer::of(WeightType::Q8_0).graph()?;
        three_ways(graph, CacheType::F16, |positions| Input::Tokens(positions.map(token).collect()))
    });
}

/// Three sequences share two pages. They reach a position in the next page one row at a time, in one span, and in a span
/// beside others.
fn three_ways(graph: Graph, cache_type: CacheType, input: impl Fn(Range<usize>) -> Input) -> Result<Trial> {
    const START: usize = 128;
    let rows = |sequence: u32, positions: Range<usize>| Span {
        stepwise: positions.start >= START,
        ..span(input(positions.clone()), positions.start, &[0, 1, 2 + sequence], ATTENTION_INPUTS)
    };
    let last_only = |span| Span { outputs: 1, ..span };
    let mut steps: Vec<Step> = vec![step([last_only(rows(0, 0..START))])];
    steps.extend((START..START + 11).map(|position| step([rows(0, position..position + 1)])));
    steps.push(step([last_only(rows(1, START..START + 11))]));
    steps.push(step([
        last_only(rows(2, START..START + 11)),
        rows(0, START + 11..START + 12),
        rows(1, START + 3..START + 7),
    ]));
    Ok(Trial { same_bits: vec![11, 12, 13], ..Trial::new(graph, cache_type, steps)? })
}
