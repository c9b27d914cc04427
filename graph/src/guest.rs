//! Parts of a graph that another device runs.
//!
//! A graph's own backend runs each step. Where it comes to a guest's nodes, it hands the guest their inputs through the
//! host's memory and waits for their outputs. A guest's graphs may have guests of their own.

use std::{collections::HashMap, fmt, sync::Arc};

use crate::{
    Backend, Graph, Input, Interleaved, Limits, Op, Plan, Progress, Readback, Result, Rows, Span, Step, Value, Weight,
};

/// What a guest holds, from what hurts least on a slower device to what hurts most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Part {
    /// A table in which tokens are looked up.
    Embedding,
    /// One layer's experts.
    Experts,
    /// The matrix that gives the logits, which a prompt uses for its last row alone.
    Output,
    /// One layer's feed-forward network.
    FeedForward,
    /// Matrices before or after attention, whose cache stays behind.
    Projection,
    /// Whole layers with their caches.
    Layers,
}

/// Some of a graph's nodes, and the device that runs them.
#[derive(Clone)]
pub struct Guest {
    /// The device.
    pub backend: Arc<dyn Backend>,
    /// What the nodes are.
    pub part: Part,
    /// The values that they read, which all have the same rows. With none, they look up the step's tokens.
    pub inputs: Vec<Value>,
    /// Each value of theirs that others read, with the graph that makes it of the inputs side by side.
    pub outputs: Vec<(Value, Graph)>,
    /// In a step of this many rows or more, a GPU fetches the guest's matrices and runs the nodes itself.
    pub streamed_from: Option<usize>,
}

impl fmt::Debug for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {}", self.part, self.backend.name())
    }
}

impl Guest {
    /// The limits of its plans, under those of the `graph` that it is part of. `streams` says whether that one's backend can.
    pub fn limits(&self, graph: &Graph, limits: &Limits, streams: bool) -> Limits {
        let rows = if self.rows(graph) == Rows::All { limits.rows } else { limits.outputs.min(limits.rows) };
        let rows = self.streamed_from.filter(|_| streams).map_or(rows, |from| rows.min(from - 1));
        Limits { rows, outputs: rows, ..limits.clone() }
    }

    /// The rows of all its values.
    pub fn rows(&self, graph: &Graph) -> Rows {
        graph.node(self.outputs[0].0).rows
    }
}

impl Graph {
    /// The nodes from `inputs` up to `output`, as a graph that takes those inputs side by side.
    pub(crate) fn extract(&self, inputs: &[Value], output: Value) -> Result<Graph> {
        let (mut part, mut renamed) = (Graph::new(), HashMap::new());
        if !inputs.is_empty() {
            let (all, mut start) = (part.input(inputs.iter().map(|&input| self.node(input).width).sum())?, 0);
            for &input in inputs {
                let end = start + self.node(input).width as u32;
                renamed.insert(input, if inputs.len() == 1 { all } else { part.columns(all, (start..end).collect())? });
                start = end;
            }
        }
        for value in self.between(inputs, output) {
            let node = self.node(value);
            renamed.insert(value, part.push(node.op.map_inputs(|input| renamed[&input]), Rows::All, node.width));
        }
        Ok(part)
    }

    /// In order, the nodes that `output` depends on, short of `inputs`.
    pub(crate) fn between(&self, inputs: &[Value], output: Value) -> Vec<Value> {
        let (mut found, mut open) = (std::collections::BTreeSet::new(), vec![output]);
        while let Some(value) = open.pop() {
            if !inputs.contains(&value) && found.insert(value) {
                let op = &self.node(value).op;
                open.extend(op.inputs());
                open.extend(if let Op::SharedAttention { source, .. } = *op { Some(source) } else { None });
            }
        }
        found.into_iter().collect()
    }
}

/// A compiled guest.
pub struct GuestPlan {
    /// One for each output.
    plans: Vec<Box<dyn Plan>>,
    rows: Rows,
    input_widths: Vec<usize>,
    /// That of the first node of the graph that it is part of.
    source_width: usize,
}

impl GuestPlan {
    /// Compiles the graph's guests, and then with `own` the rest, as one run of progress. See [`Guest::limits`].
    pub fn compile_all<T>(
        graph: &Graph,
        limits: &Limits,
        streams: bool,
        progress: Progress,
        own: impl FnOnce(Vec<Self>, Progress) -> Result<T>,
    ) -> Result<T> {
        if graph.guests().is_empty() {
            return own(Vec::new(), progress);
        }
        let of_guests = graph.guests().iter().flat_map(|guest| &guest.outputs).map(|(_, part)| part.weight_bytes());
        let (total, mut done) = (of_guests.sum::<u64>() + graph.own_weight_bytes(), 0);
        let mut advance = |bytes: u64| {
            let before = done;
            done += bytes;
            move |done, of: u64| progress(before + (bytes as f64 * (done as f64 / of.max(1) as f64)) as u64, total)
        };
        let mut guests = Vec::new();
        for guest in graph.guests() {
            let limits = guest.limits(graph, limits, streams);
            let compile = |(_, part): &(_, Graph)| guest.backend.compile(part, &limits, &advance(part.weight_bytes()));
            guests.push(Self {
                plans: guest.outputs.iter().map(compile).collect::<Result<_>>()?,
                rows: guest.rows(graph),
                input_widths: guest.inputs.iter().map(|&input| graph.node(input).width).collect(),
                source_width: graph.nodes()[0].width,
            });
        }
        own(guests, &advance(graph.own_weight_bytes()))
    }

    /// The rows of all its values.
    pub fn rows(&self) -> Rows {
        self.rows
    }

    /// Runs its part of a step that has no [`Input::Chosen`], and gives each output's rows.
    ///
    /// `row_of` gives a row of an input, by the input's index and the row's.
    pub fn run<'a>(&mut self, step: &Step, row_of: impl Fn(usize, usize) -> &'a [f32]) -> Result<Vec<Vec<f32>>> {
        let (mut spans, mut first) = (Vec::new(), 0);
        for span in &step.spans {
            let all = span.input.rows(self.source_width);
            let rows = if self.rows == Rows::All { all } else { span.outputs };
            let mut values = Vec::with_capacity(rows * self.input_widths.iter().sum::<usize>());
            for row in first..first + rows {
                for (input, &width) in self.input_widths.iter().enumerate() {
                    values.extend_from_slice(&row_of(input, row)[..width]);
                }
            }
            first += rows;
            let input = if self.input_widths.is_empty() { span.input.clone() } else { Input::Values(values) };
            let (pages, window_pages) = (span.pages.clone(), span.window_pages.clone());
            let position = span.position + all - rows;
            let part = Span { input, position, pages, window_pages, outputs: rows, shaping: None, ..*span };
            spans.extend((rows > 0).then_some(part));
        }
        let step = Step { spans, readback: Readback::Values };
        self.plans.iter_mut().map(|plan| Ok(plan.run(&step)?.values)).collect()
    }

    /// See [`Plan::stored`].
    pub fn stored(&self, weight: &Arc<Weight>) -> Option<Interleaved> {
        self.plans.iter().find_map(|plan| plan.stored(weight))
    }
}
