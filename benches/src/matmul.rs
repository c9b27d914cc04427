//! Times a quantized matmul alone, with its weights out of cache.

use std::{fmt, str::FromStr, sync::Arc};

use castiron::{
    Device, DeviceChoice, WeightType,
    graph::{Backend, Bytes, Graph, Limits, Plan, Weight, conformance::random_rows, reference::Reference},
};
use serde::Serialize;

use crate::{
    Error, Meter, Result, Row, Share,
    meter::write_figures,
    op::{self, COLD_BYTES},
    work::{StepShape, Work},
};

/// Keeps the graph of a tiny matrix within reason.
const MOST_COPIES: usize = 1024;
const CHECKED_ROWS: usize = 8;
const CHECKED_OUTPUTS: usize = 253;

/// A matrix's size, written `OUTPUTSxINPUTS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Its rows.
    pub outputs: usize,
    /// The weights in each.
    pub inputs: usize,
}

impl FromStr for Shape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        op::parse_shape(text, "OUTPUTSxINPUTS, such as 4096x14336").map(|[outputs, inputs]| Self { outputs, inputs })
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.outputs, self.inputs)
    }
}

/// Every combination of these is timed.
#[derive(Clone, Debug)]
pub struct Suite {
    /// The matrices' formats.
    pub types: Vec<WeightType>,
    /// Their sizes. If there are none: the four products of a Llama-8B layer, and their sum.
    pub shapes: Vec<Shape>,
    /// Rows of input.
    pub rows: Vec<usize>,
}

impl Default for Suite {
    fn default() -> Self {
        Self { types: vec![WeightType::Q4_K], shapes: Vec::new(), rows: vec![1, 8, 16, 32, 64, 128, 512] }
    }
}

/// The time of one product.
#[derive(Clone, Debug, Serialize)]
pub struct Measurement {
    /// The matrix's format.
    #[serde(rename = "type")]
    pub weight_type: &'static str,
    /// Its size, or `layer` for the sum of a layer's products.
    pub shape: String,
    /// Rows of input.
    pub rows: usize,
    /// The mean time.
    pub microseconds: f64,
    /// Its standard deviation.
    pub deviation: f64,
    /// How near that is to the device's limit.
    #[serde(flatten)]
    pub share: Option<Share>,
}

impl Row for Measurement {
    const HEADING: &str = "type     shape          rows  microseconds";
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<8} {:<13}{:>6}  ", self.weight_type, self.shape, self.rows)?;
        write_figures(f, self.microseconds, self.deviation, self.share)
    }
}

/// Checks each product against the reference, then times it.
pub fn run(device: &Device, suite: &Suite, meter: &Meter, report: &mut dyn FnMut(Measurement)) -> Result<()> {
    let layer = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)];
    let layer = layer.map(|(outputs, inputs)| Shape { outputs, inputs });
    let Some(&most_rows) = suite.rows.iter().max().filter(|_| !suite.rows.contains(&0)) else {
        return Err(Error::Request("a matmul needs at least one row".into()));
    };
    for &weight_type in &suite.types {
        let measurement = |shape: String, rows, (seconds, variance, work): (f64, f64, Work)| Measurement {
            weight_type: weight_type.name(),
            shape,
            rows,
            microseconds: seconds * 1e6,
            deviation: variance.sqrt() * 1e6,
            share: meter.share(work, seconds),
        };
        let mut sums = vec![(0.0, 0.0, Work::default()); suite.rows.len()];
        for &shape in if suite.shapes.is_empty() { &layer[..] } else { &suite.shapes } {
            let mut product = Product::new(device, weight_type, shape, most_rows)?;
            for (&rows, sum) in suite.rows.iter().zip(&mut sums) {
                product.check(rows)?;
                let (seconds, variance, work) = product.time(rows, meter)?;
                *sum = (sum.0 + seconds, sum.1 + variance, sum.2 + work);
                report(measurement(shape.to_string(), rows, (seconds, variance, work)));
            }
        }
        if suite.shapes.is_empty() {
            suite.rows.iter().zip(sums).for_each(|(&rows, sum)| report(measurement("layer".into(), rows, sum)));
        }
    }
    Ok(())
}

/// Copies of one matrix on a device, and a sample of its rows on the reference evaluator.
struct Product {
    device: Device,
    name: String,
    shape: Shape,
    copies: usize,
    graph: Graph,
    plan: Box<dyn Plan>,
    tolerance: f64,
    sampled_outputs: Vec<usize>,
    reference: Box<dyn Plan>,
    input: Vec<f32>,
}

impl Product {
    fn new(device: &Device, weight_type: WeightType, shape: Shape, most_rows: usize) -> Result<Self> {
        let (name, Shape { outputs, inputs }) = (format!("{weight_type} {shape}"), shape);
        let (backend, block) = (device.backend(), weight_type.block_len());
        let row_bytes = weight_type.row_bytes(inputs);
        let row_bytes =
            row_bytes.ok_or_else(|| Error::Request(format!("{name}: inputs must be a multiple of {block}")))?;
        let operands = most_rows.saturating_mul((inputs + outputs) * size_of::<f32>());
        let (needed, free) = (operands.saturating_add(row_bytes * outputs) as u64, backend.memory()?.free);
        if needed > free {
            return Err(Error::Request(format!("{name}: needs {needed} bytes, but {free} are free")));
        }
        let (blocks, scale) = weight_type.random_blocks_and_scale(outputs * inputs, 0);
        let graph_of = |bytes: &Bytes, copies| {
            let mut graph = Graph::new();
            let input = graph.input(inputs)?;
            op::sum_copies(&mut graph, copies, |graph| {
                // A backend that computes from the host's memory would find shared bytes in its cache.
                let bytes = if device.id() == DeviceChoice::Cpu { Bytes::new(bytes.to_vec()) } else { bytes.clone() };
                let weight = Weight::new(&name, weight_type, bytes.len() / row_bytes, inputs, bytes)?;
                graph.matmul(input, &Arc::new(weight.scaled(scale)))
            })?;
            Ok::<_, Error>(graph)
        };
        let bytes = Bytes::new(blocks);
        let copies = COLD_BYTES.div_ceil(bytes.len()).min(MOST_COPIES);
        let graph = graph_of(&bytes, copies)?;

        let sampled_outputs = op::sample(outputs, CHECKED_OUTPUTS);
        let sampled: Vec<_> = sampled_outputs.iter().map(|row| &bytes[row * row_bytes..][..row_bytes]).collect();
        let sampled = graph_of(&Bytes::new(sampled.concat()), 1)?;

        let spans = CHECKED_ROWS.min(most_rows);
        let limits = Limits { outputs: spans, sequences: spans, ..Limits::for_rows(most_rows) };
        Ok(Self {
            plan: backend.compile(&graph, &limits, &|_, _| {})?,
            reference: Reference.compile(&sampled, &limits, &|_, _| {})?,
            tolerance: backend.tolerance(&graph, limits.cache_type),
            input: random_rows(most_rows, inputs, 0),
            device: device.clone(),
            name,
            shape,
            copies,
            graph,
            sampled_outputs,
        })
    }

    fn check(&mut self, rows: usize) -> Result<()> {
        let Shape { outputs, inputs } = self.shape;
        let span = |first: usize, last: usize| op::span(&self.input[first * inputs..(last + 1) * inputs], 0, vec![], 1);
        // A span ends at each sampled row, as only the ends of spans can be outputs.
        let lasts = op::sample(rows, CHECKED_ROWS);
        let firsts = [0].into_iter().chain(lasts.iter().map(|last| last + 1));
        let sums = self.plan.run(&op::step(firsts.zip(&lasts).map(|(first, &last)| span(first, last))))?.values;
        let right = self.reference.run(&op::step(lasts.iter().map(|&last| span(last, last))))?.values;

        let case = format!("{} at {rows} rows", self.name);
        right.chunks(self.sampled_outputs.len()).enumerate().try_for_each(|(row, right)| {
            let sums = self.sampled_outputs.iter().filter_map(|output| sums.get(row * outputs + output).copied());
            op::verify(&case, sums, self.copies, right, self.tolerance)
        })
    }

    /// The seconds of one copy, their variance, and its work.
    fn time(&mut self, rows: usize, meter: &Meter) -> Result<(f64, f64, Work)> {
        let step = op::step([op::span(&self.input[..rows * self.shape.inputs], 0, vec![], 0)]);
        let (all, each) = (meter.time(&mut *self.plan, &step)?, 1.0 / self.copies as f64);
        let work = Work::of_matmuls(&self.device, &self.graph, StepShape { sequences: 1, depth: 0, rows });
        Ok((all.mean * each, (all.deviation * each).powi(2), work.times(each)))
    }
}
