//! What the benchmarks of single ops share.
//!
//! An op is timed in a graph that holds many copies of it, each with data of its own, so that none finds its data in
//! a cache. The graph's result is the sum of the copies' output rows. A step with outputs thus checks every copy, and
//! a step with none runs the copies alone.

use castiron::graph::{self, Graph, Input, Span, Step, Value, conformance::row_error};

use crate::{Error, Result};

/// Several times the largest cache of any device.
pub(crate) const COLD_BYTES: usize = 256 << 20;

/// Ends a graph with the sum of the output rows of `copies` values.
pub(crate) fn sum_copies(
    graph: &mut Graph,
    copies: usize,
    copy: impl Fn(&mut Graph) -> graph::Result<Value>,
) -> Result<()> {
    sum(graph, copies, |graph, _| copy(graph).and_then(|all_rows| graph.select_outputs(all_rows)))
}

/// Ends a graph with the sum of `count` terms, each added as soon as it is made so that their memory is used again.
pub(crate) fn sum(
    graph: &mut Graph,
    count: usize,
    term: impl Fn(&mut Graph, usize) -> graph::Result<Value>,
) -> Result<()> {
    let mut sum = term(graph, 0)?;
    for index in 1..count {
        let next = term(graph, index)?;
        sum = graph.add(sum, next)?;
    }
    Ok(())
}

pub(crate) fn span(values: &[f32], position: usize, pages: Vec<u32>, outputs: usize) -> Span {
    Span::new(Input::Values(values.to_vec()), position, pages, outputs)
}

pub(crate) fn step(spans: impl IntoIterator<Item = Span>) -> Step {
    Step { spans: spans.into_iter().collect(), ..Step::default() }
}

/// Up to `count` indices spread over `0..len`, the last among them.
pub(crate) fn sample(len: usize, count: usize) -> Vec<usize> {
    let count = count.min(len);
    (1..=count).map(|index| index * len / count - 1).collect()
}

/// Fails unless a row of the sum of `copies` results is that many times the right one, within the tolerance.
pub(crate) fn verify(
    case: &str,
    sums: impl Iterator<Item = f32>,
    copies: usize,
    right: &[f32],
    tolerance: f64,
) -> Result<()> {
    let error = row_error(&sums.map(|sum| sum / copies as f32).collect::<Vec<_>>(), right);
    if error <= tolerance { Ok(()) } else { Err(Error::Wrong { case: case.into(), error, tolerance }) }
}

/// Reads positive numbers joined by `x`, as `form` shows them.
pub(crate) fn parse_shape<const N: usize>(text: &str, form: &str) -> Result<[usize; N]> {
    let sizes: Option<Vec<usize>> =
        text.split(['x', 'X']).map(|size| size.parse().ok().filter(|size| (1..=1 << 24).contains(size))).collect();
    let sizes = sizes.and_then(|sizes| sizes.try_into().ok());
    sizes.ok_or_else(|| Error::Request(format!("`{text}` is not a shape; write {form}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_or_missing_results_are_refused() {
        let verify = |sums: &[f32]| verify("case", sums.iter().copied(), 2, &[3.0, 4.0], 1e-2).is_ok();
        assert!(verify(&[6.0, 8.05]));
        assert!(!verify(&[6.0, 8.5]) && !verify(&[f32::NAN, 8.0]) && !verify(&[]));
    }

    #[test]
    fn samples_are_distinct_and_reach_the_end() {
        assert_eq!(sample(3, 8), [0, 1, 2]);
        assert_eq!(sample(100, 4), [24, 49, 74, 99]);
    }
}
