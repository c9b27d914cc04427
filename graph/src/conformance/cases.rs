//! The table, one family to a file.
//!
//! A GPU compiles kernels for each type, shape and fusion, so a case runs many row counts through one plan, and cases
//! share shapes where they can.

mod attention;
mod attention_layers;
mod choice;
mod delta_net;
mod experts;
mod fusion;
mod large;
mod matmul;
mod ops;
mod range;
mod stepwise;
mod transformer;

use super::{Case, Trial, random_rows, span};
use crate::{CacheType, Graph, Input, Result, Signature, Span, Step};

/// Row counts on both sides of each place where a backend is likely to change kernels.
const ROW_COUNTS: [usize; 8] = [1, 3, 8, 16, 17, 40, 130, 300];
/// One row count for each kind of kernel.
const FEW_ROW_COUNTS: [usize; 4] = [1, 11, 50, 140];

pub fn ordinary() -> Vec<Case> {
    let mut table = Table::default();
    for add in [
        ops::add,
        matmul::add,
        fusion::add,
        attention::add,
        attention_layers::add,
        range::add,
        choice::add,
        stepwise::add,
        delta_net::add,
        experts::add,
        transformer::add,
    ] {
        add(&mut table);
    }
    table.0
}

pub fn large() -> Vec<Case> {
    let mut table = Table::default();
    large::add(&mut table);
    table.0
}

#[derive(Default)]
struct Table(Vec<Case>);

impl Table {
    fn case(&mut self, name: impl Into<String>, build: impl Fn() -> Result<Trial> + Send + Sync + 'static) {
        self.0.push(Case { name: name.into(), build: Box::new(build) });
    }
}

fn step(spans: impl IntoIterator<Item = Span>) -> Step {
    Step { spans: spans.into_iter().collect(), ..Step::default() }
}

/// Rows for a graph without attention.
fn values(rows: Vec<f32>, width: usize) -> Span {
    span(Input::Values(rows), 0, &[], width)
}

fn trial(graph: Graph, steps: impl IntoIterator<Item = Step>) -> Result<Trial> {
    Trial::new(graph, CacheType::F16, steps.into_iter().collect())
}

/// A step of random rows for each count, each row then passed to `change` with its index.
fn changed_rows(graph: Graph, counts: &[usize], change: impl Fn(usize, &mut [f32])) -> Result<Trial> {
    let width = Signature::of(&graph)?.input_width;
    let steps = counts.iter().map(|&count| {
        let mut rows = random_rows(count, width, count as u64 + 1000);
        rows.chunks_mut(width).enumerate().for_each(|(index, row)| change(index, row));
        step([values(rows, width)])
    });
    trial(graph, steps)
}

fn plain_rows(graph: Graph, counts: &[usize]) -> Result<Trial> {
    changed_rows(graph, counts, |_, _| ())
}

fn scale(row: &mut [f32], factor: f32) {
    row.iter_mut().for_each(|value| *value *= factor);
}

/// `count` pages for each of `sequences`, interleaved, descending and with gaps.
fn scattered_pages(sequences: u32, count: u32) -> Vec<Vec<u32>> {
    let pages = |sequence| (0..count).rev().map(|page| (page ^ 1) * (sequences + 1) + sequence).collect();
    (0..sequences).map(pages).collect()
}
