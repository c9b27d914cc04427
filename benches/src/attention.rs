//! Times attention alone, with its keys and values out of cache.

use std::{fmt, str::FromStr};

use castiron::{
    CacheType, Device, WeightType,
    graph::{
        Attention, Backend, Graph, Limits, PAGE_POSITIONS, Plan, Span, Value,
        conformance::{ATTENTION_INPUTS, attention_shape, random_rows, random_weight},
        reference::Reference,
    },
};
use serde::Serialize;

use crate::{
    Error, Meter, Result, Row, Share,
    meter::write_figures,
    op::{self, COLD_BYTES},
    work::{StepShape, Work},
};

/// A model's worth of layers: what fits in a cache then would do so in use too.
const MOST_COPIES: usize = 32;
/// Pages that one step fills.
const FILL_PAGES: usize = 8;

/// The heads, written `HEADSxKV_HEADSxHEAD_DIM`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape(Attention);

impl FromStr for Shape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let [heads, kv_heads, head_dim] = op::parse_shape(text, "HEADSxKV_HEADSxHEAD_DIM, such as 32x8x128")?;
        if heads * head_dim > 1 << 20 {
            return Err(Error::Request(format!("`{text}` is wider than any model's attention")));
        }
        Ok(Self(attention_shape(heads, kv_heads, head_dim)))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.0.heads, self.0.kv_heads, self.0.head_dim)
    }
}

/// Every combination of these is timed, except several rows of several sequences, which no step holds.
#[derive(Clone, Debug)]
pub struct Suite {
    /// The cache's formats.
    pub types: Vec<CacheType>,
    /// The heads.
    pub shapes: Vec<Shape>,
    /// New rows of each sequence.
    pub rows: Vec<usize>,
    /// Positions already in the cache.
    pub depths: Vec<usize>,
    /// Sequences in the step.
    pub sequences: Vec<usize>,
}

impl Default for Suite {
    fn default() -> Self {
        let (types, shapes) = (vec![CacheType::F16], vec![Shape(attention_shape(32, 8, 128))]);
        Self { types, shapes, rows: vec![1, 512], depths: vec![0, 4096], sequences: vec![1] }
    }
}

/// The time of one layer's attention.
#[derive(Clone, Debug, Serialize)]
pub struct Measurement {
    /// The cache's format.
    #[serde(rename = "type")]
    pub cache_type: String,
    /// The heads.
    pub shape: String,
    /// New rows of each sequence.
    pub rows: usize,
    /// Positions already in the cache.
    pub depth: usize,
    /// Sequences in the step.
    pub sequences: usize,
    /// The mean time.
    pub microseconds: f64,
    /// Its standard deviation.
    pub deviation: f64,
    /// How near that is to the device's limit.
    #[serde(flatten)]
    pub share: Option<Share>,
}

impl Row for Measurement {
    const HEADING: &str = "type  shape        rows   depth  sequences  microseconds";
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cache_type, shape, rows, depth, sequences, .. } = self;
        write!(f, "{cache_type:<5} {shape:<11}{rows:>6}{depth:>8}{sequences:>11}  ")?;
        write_figures(f, self.microseconds, self.deviation, self.share)
    }
}

/// Checks each case against the reference, then times it.
pub fn run(device: &Device, suite: &Suite, meter: &Meter, report: &mut dyn FnMut(Measurement)) -> Result<()> {
    if suite.rows.contains(&0) || suite.sequences.contains(&0) {
        return Err(Error::Request("attention needs at least one row and one sequence".into()));
    }
    for (cache_type, shape) in pairs(&suite.types, &suite.shapes) {
        for (depth, sequences) in pairs(&suite.depths, &suite.sequences) {
            let counts = suite.rows.iter().copied().filter(|&rows| rows == 1 || sequences == 1);
            let Some(rows) = counts.clone().max() else { continue };
            let mut layers = Layers::new(device, cache_type, shape, StepShape { sequences, depth, rows })?;
            for rows in counts {
                layers.check(rows)?;
                report(layers.time(rows, meter)?);
            }
        }
    }
    Ok(())
}

fn pairs<A: Copy, B: Copy>(first: &[A], second: &[B]) -> impl Iterator<Item = (A, B)> {
    first.iter().flat_map(move |&a| second.iter().map(move |&b| (a, b)))
}

/// Copies of one attention node on a device, with their caches filled, and one on the reference evaluator.
struct Layers<'a> {
    device: &'a Device,
    shape: Shape,
    depth: usize,
    cache_type: CacheType,
    copies: usize,
    graph: Graph,
    plan: Box<dyn Plan>,
    /// Only makes the queries, keys and values, a time that is taken off.
    projections: Box<dyn Plan>,
    /// Holds the last sequence alone, through its newest row.
    reference: Box<dyn Plan>,
    sequences: Vec<Sequence>,
}

impl<'a> Layers<'a> {
    fn new(device: &'a Device, cache_type: CacheType, shape: Shape, most: StepShape) -> Result<Self> {
        let (StepShape { sequences: count, depth, rows }, attention) = (most, shape.0);
        let context = depth.saturating_add(rows).max(PAGE_POSITIONS);
        let limits = |count: usize| Limits {
            outputs: count,
            sequences: count.max(FILL_PAGES),
            context,
            pages: context.div_ceil(PAGE_POSITIONS).saturating_mul(count),
            cache_type,
            ..Limits::for_rows(rows.max(count).max(FILL_PAGES * PAGE_POSITIONS))
        };
        limits(count).check()?;

        let (projected, [query, key, value]) = project(attention)?;
        let graph_of = |copies| {
            let mut graph = projected.clone();
            op::sum_copies(&mut graph, copies, |graph| graph.attention(query, key, value, attention))?;
            Ok::<_, Error>(graph)
        };
        let (single, backend) = (graph_of(1)?, device.backend());
        let cache_bytes = (backend.footprint(&single, cache_type).page as usize).saturating_mul(limits(count).pages);
        let copies = COLD_BYTES.div_ceil(cache_bytes.max(1)).min(MOST_COPIES);
        let graph = graph_of(copies)?;
        let mut plan = backend.compile(&graph, &limits(count), &|_, _| {})?;
        let projections = backend.compile(&keep(projected, [query, key, value])?, &limits(count), &|_, _| {})?;
        let mut reference = Reference.compile(&single, &limits(1), &|_, _| {})?;

        let sequences: Vec<_> = (0..count).map(|index| Sequence::new(index, count, context)).collect();
        sequences.iter().try_for_each(|sequence| sequence.fill(&mut *plan, depth))?;
        sequences[count - 1].alone().fill(&mut *reference, depth + rows)?;
        Ok(Self { device, shape, depth, cache_type, copies, graph, plan, projections, reference, sequences })
    }

    fn spans(&self, rows: usize, outputs: usize) -> Vec<Span> {
        self.sequences.iter().map(|sequence| sequence.span(self.depth, rows, outputs)).collect()
    }

    /// Compares the step's last row.
    fn check(&mut self, rows: usize) -> Result<()> {
        let sums = self.plan.run(&op::step(self.spans(rows, 1)))?.values;
        let last = self.sequences.len() - 1;
        let right =
            self.reference.run(&op::step([self.sequences[last].alone().span(self.depth + rows - 1, 1, 1)]))?.values;
        let case = format!("{} attention {} at {rows} rows after {}", self.cache_type, self.shape, self.depth);
        let tolerance = self.device.backend().tolerance(&self.graph, self.cache_type);
        op::verify(&case, sums.into_iter().skip(last * right.len()), self.copies, &right, tolerance)
    }

    fn time(&mut self, rows: usize, meter: &Meter) -> Result<Measurement> {
        let (step, each) = (op::step(self.spans(rows, 0)), 1.0 / self.copies as f64);
        let all = meter.time(&mut *self.plan, &step)?;
        let seconds = (all.mean - meter.time(&mut *self.projections, &step)?.mean).max(0.0) * each;
        let (depth, sequences) = (self.depth, self.sequences.len());
        let work = Work::of_attention(self.device, &self.graph, self.cache_type, StepShape { sequences, depth, rows });
        Ok(Measurement {
            cache_type: self.cache_type.to_string(),
            shape: self.shape.to_string(),
            rows,
            depth,
            sequences,
            microseconds: seconds * 1e6,
            deviation: all.deviation * each * 1e6,
            share: meter.share(work.times(each), seconds),
        })
    }
}

/// A graph has one input, so thin matrices make the queries, keys and values from it.
fn project(shape: Attention) -> Result<(Graph, [Value; 3])> {
    let mut graph = Graph::new();
    let input = graph.input(ATTENTION_INPUTS)?;
    let mut heads = |heads: usize, seed| {
        graph.matmul(input, &random_weight(WeightType::F16, heads * shape.head_dim, ATTENTION_INPUTS, seed)?)
    };
    let values = [heads(shape.heads, 0)?, heads(shape.kv_heads, 1)?, heads(shape.kv_heads, 2)?];
    Ok((graph, values))
}

/// Makes the result depend on values of any widths, at no cost to a step without outputs.
fn keep(mut graph: Graph, values: [Value; 3]) -> Result<Graph> {
    op::sum(&mut graph, values.len(), |graph, index| {
        let outputs = graph.select_outputs(values[index])?;
        graph.matmul(outputs, &random_weight(WeightType::F16, 32, graph.node(outputs).width, 0)?)
    })?;
    Ok(graph)
}

/// Random rows, and the pages that hold their keys and values.
struct Sequence {
    rows: Vec<f32>,
    pages: Vec<u32>,
}

impl Sequence {
    /// The pages of `count` sequences alternate, as they come to in use.
    fn new(index: usize, count: usize, context: usize) -> Self {
        // The factor brings queries, keys and values to an rms near one.
        let rows = random_rows(context, ATTENTION_INPUTS, index as u64).into_iter().map(|value| value * 6.0).collect();
        Self { rows, pages: (0..context.div_ceil(PAGE_POSITIONS)).map(|page| (page * count + index) as u32).collect() }
    }

    /// The same rows in a cache of their own.
    fn alone(&self) -> Self {
        Self { rows: self.rows.clone(), pages: (0..self.pages.len() as u32).collect() }
    }

    fn span(&self, position: usize, rows: usize, outputs: usize) -> Span {
        let pages = self.pages[..(position + rows).div_ceil(PAGE_POSITIONS)].to_vec();
        op::span(&self.rows[position * ATTENTION_INPUTS..][..rows * ATTENTION_INPUTS], position, pages, outputs)
    }

    /// With no RoPE a page does not depend on its place, so each is written as a sequence of its own, in linear time.
    fn fill(&self, plan: &mut dyn Plan, positions: usize) -> Result<()> {
        let rows = self.rows[..positions * ATTENTION_INPUTS].chunks(PAGE_POSITIONS * ATTENTION_INPUTS);
        let spans: Vec<_> = rows.zip(&self.pages).map(|(rows, &page)| op::span(rows, 0, vec![page], 0)).collect();
        Ok(spans.chunks(FILL_PAGES).try_for_each(|spans| plan.run(&op::step(spans.to_vec())).map(drop))?)
    }
}
