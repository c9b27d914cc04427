//! A whole model, driven as an engine drives it.

use super::{Table, choice::choosing, scattered_pages, step, trial};
use crate::{
    Input, Result, Span,
    WeightType::{BF16, Q4_K, Q6_K},
    conformance::{Transformer, Trial, span},
};

pub(super) fn add(table: &mut Table) {
    for (name, model) in [("Q4_K+Q6_K", Transformer { common: Q4_K, finer: Q6_K }), ("BF16", Transformer::of(BF16))] {
        table.case(format!("transformer/{name}/generate"), move || generate(model));
        table.case(format!("transformer/{name}/same_bits"), move || same_bits(model));
    }
}

fn tokens(count: usize, position: usize, pages: &[u32], outputs: usize) -> Span {
    let token = |at: usize| (at as u32 * 89 + pages[0] * 7) % Transformer::VOCABULARY as u32;
    Span { outputs, ..span(Input::Tokens((position..position + count).map(token).collect()), position, pages, 0) }
}

/// Two prompts, one in chunks; then tokens chosen on the device, across a page's edge, and joined by a third prompt.
fn generate(model: Transformer) -> Result<Trial> {
    let pages = scattered_pages(3, 3);
    let chosen = |index, position| span(Input::Chosen(index), position, &pages[index], 0);
    let mut steps = vec![
        step([tokens(70, 0, &pages[0], 0)]),
        step([tokens(50, 70, &pages[0], 50)]),
        choosing([tokens(6, 120, &pages[0], 1), tokens(9, 0, &pages[1], 1)]),
    ];
    steps.extend((0..4).map(|done| choosing([chosen(0, 126 + done), chosen(1, 9 + done)])));
    steps.push(step([chosen(0, 130), tokens(30, 0, &pages[2], 2), chosen(1, 13)]));
    trial(model.graph()?, steps)
}

/// The token after a prompt, alone and among those of other sequences.
fn same_bits(model: Transformer) -> Result<Trial> {
    let pages = scattered_pages(16, 2);
    let length = |sequence: usize| (23 + 29 * sequence) % 70 + 1;
    let mut steps = vec![step((0..16).map(|sequence| tokens(length(sequence), 0, &pages[sequence], 0)))];
    let next = |sequence: usize| tokens(1, length(sequence), &pages[sequence], 1);
    steps.extend([1, 5, 16].map(|count| step((0..count).map(next))));
    Ok(Trial { same_bits: vec![1, 2, 3], ..trial(model.graph()?, steps)? })
}
