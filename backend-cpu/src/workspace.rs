//! The one buffer that holds every value between stages.

use std::ops::Range;

use castiron_graph::{
    Graph, Limits, Result, Rows, StepSize, Value,
    fusion::Stage,
    memory::{self, Lifetime},
};

use crate::buffer::{Buffer, size};

const CACHE_LINE: usize = 64;

pub struct Workspace {
    buffer: Buffer,
    /// One for each node. Those that vanished into a stage are never used.
    places: Vec<Place>,
}

#[derive(Clone, Copy)]
struct Place {
    /// Counted in floats.
    start: usize,
    rows: Rows,
    width: usize,
}

impl Place {
    fn range(self, size: StepSize) -> Range<usize> {
        self.start..self.start + size.of(self.rows) * self.width
    }
}

/// The values that a stage may read: all of the workspace that it is not writing.
pub struct Inputs<'a> {
    /// Each with its start, in order.
    pieces: Vec<(usize, &'a [f32])>,
    places: &'a [Place],
    size: StepSize,
}

impl Workspace {
    pub fn new(graph: &Graph, stages: &[Stage], limits: &Limits) -> Result<Self> {
        let most = StepSize { rows: limits.rows, outputs: limits.outputs };
        let mut lifetimes = vec![Lifetime { bytes: 0, first: 0, last: 0 }; graph.nodes().len()];
        for (index, stage) in stages.iter().enumerate() {
            stage.inputs(graph).into_iter().for_each(|input| lifetimes[input.index()].last = index);
            for output in stage.outputs() {
                let node = graph.node(output);
                let bytes = size([most.of(node.rows), node.width, size_of::<f32>()]);
                lifetimes[output.index()] = Lifetime { bytes, first: index, last: index };
            }
        }
        let arena = memory::plan(&lifetimes, CACHE_LINE);
        let places = (graph.nodes().iter().zip(arena.offsets))
            .map(|(node, offset)| Place { start: offset / size_of::<f32>(), rows: node.rows, width: node.width })
            .collect();
        Ok(Self { buffer: Buffer::dense(arena.bytes)?, places })
    }

    /// Makes any value that is read before it is written show.
    pub fn poison(&mut self) {
        self.buffer.floats().fill(f32::NAN);
    }

    /// Lends a stage its inputs and, in the order given, its outputs. Nothing is lent if the outputs have no rows.
    pub fn split(&mut self, outputs: &[Value], size: StepSize) -> Option<(Inputs<'_>, Vec<&mut [f32]>)> {
        let mut ranges: Vec<_> =
            outputs.iter().map(|output| self.places[output.index()].range(size)).zip(0..).collect();
        if ranges.iter().any(|(range, _)| range.is_empty()) {
            return None;
        }
        ranges.sort_by_key(|(range, _)| range.start);
        let mut results: Vec<&mut [f32]> = outputs.iter().map(|_| Default::default()).collect();
        let (mut pieces, mut rest, mut start) = (Vec::new(), self.buffer.floats(), 0);
        for (range, index) in ranges {
            let (before, from) = rest.split_at_mut(range.start - start);
            pieces.push((start, &*before));
            (results[index], rest) = from.split_at_mut(range.len());
            start = range.end;
        }
        pieces.push((start, rest));
        Some((Inputs { pieces, places: &self.places, size }, results))
    }

    pub fn get(&mut self, value: Value, size: StepSize) -> &[f32] {
        &self.buffer.floats()[self.places[value.index()].range(size)]
    }
}

impl<'a> Inputs<'a> {
    /// The value's rows in this step.
    pub fn get(&self, value: Value) -> &'a [f32] {
        let range = self.places[value.index()].range(self.size);
        let (start, piece) = self.pieces[self.pieces.partition_point(|(start, _)| *start <= range.start) - 1];
        &piece[range.start - start..range.end - start]
    }
}
