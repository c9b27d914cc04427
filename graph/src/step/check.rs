//! Refuses every step that could take a backend out of bounds.

use crate::{Error, Graph, Input, Limits, Op, PAGE_POSITIONS, Result, Rows, Span, Step};

/// The counts of a valid step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepSize {
    /// Rows in all spans.
    pub rows: usize,
    /// Those whose results are wanted.
    pub outputs: usize,
}

impl StepSize {
    /// The number of rows that a value has in this step.
    pub fn of(self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.rows,
            Rows::Outputs => self.outputs,
        }
    }
}

/// Returns [`Error::Step`] with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds = $condition;
        if !holds {
            return Err(Error::Step(format!($($message)+)));
        }
    };
}

impl Step {
    /// Counts the rows, or fails if the graph or the limits do not allow the step.
    ///
    /// `previous_choices` is the number of tokens that the step submitted just before this one chooses.
    pub fn check(&self, graph: &Graph, limits: &Limits, previous_choices: usize) -> Result<StepSize> {
        let spans = self.spans.len();
        require!(spans > 0, "it has no spans");
        require!(spans <= limits.sequences, "it has {spans} spans, but the limit is {}", limits.sequences);

        let attends = graph.attentions().next().is_some();
        let mut size = StepSize::default();
        for span in &self.spans {
            let rows = check_input(&span.input, graph, previous_choices)?;
            check_span(span, rows, limits, attends)?;
            size.rows += rows;
            size.outputs += span.outputs;
        }
        let StepSize { rows, outputs } = size;
        require!(rows <= limits.rows, "it has {rows} rows, but the limit is {}", limits.rows);
        require!(outputs <= limits.outputs, "it has {outputs} outputs, but the limit is {}", limits.outputs);
        Ok(size)
    }
}

fn check_input(input: &Input, graph: &Graph, previous_choices: usize) -> Result<usize> {
    let logits = graph.node(graph.result()?).width;
    let source = &graph.nodes()[0];
    match (input, &source.op) {
        (Input::Tokens(tokens), Op::Embed(table)) => {
            let (largest, vocabulary) = (tokens.iter().copied().max().unwrap_or(0), table.outputs());
            require!((largest as usize) < vocabulary, "token {largest} is not in the vocabulary of {vocabulary}");
        }
        (Input::Chosen(index), Op::Embed(table)) => {
            let vocabulary = table.outputs();
            require!(*index < previous_choices, "it takes choice {index}, but the last step made {previous_choices}");
            require!(logits <= vocabulary, "a choice among {logits} may not be in the vocabulary of {vocabulary}");
        }
        (Input::Values(values), Op::Input) => {
            let (count, width) = (values.len(), source.width);
            require!(count.is_multiple_of(width), "{count} values are not whole rows of {width}");
        }
        (Input::Values(_), _) => return Err(Error::Step("it has values, but the graph takes tokens".into())),
        _ => return Err(Error::Step("it has tokens, but the graph takes values".into())),
    }
    Ok(input.rows(source.width))
}

fn check_span(span: &Span, rows: usize, limits: &Limits, attends: bool) -> Result<()> {
    let (outputs, temperature, context) = (span.outputs, span.sampling.temperature, limits.context);
    let end = span.position.saturating_add(rows);
    require!(rows > 0, "a span has no rows");
    require!(outputs <= rows, "a span of {rows} rows asks for {outputs} outputs");
    require!(end <= context, "a span reaches {end} positions, but the context is {context}");
    require!(temperature.is_finite() && temperature >= 0.0, "the temperature is {temperature}; use zero or more");

    let (pages, most) = (span.pages.len(), context.div_ceil(PAGE_POSITIONS));
    let needed = if attends { end.div_ceil(PAGE_POSITIONS) } else { 0 };
    require!(pages >= needed, "a span has {pages} cache pages, but its {end} positions need {needed}");
    require!(pages <= most, "a span has {pages} cache pages, but the whole context needs only {most}");
    if let Some(&page) = span.pages.iter().max() {
        require!((page as usize) < limits.pages, "page {page} is not in the cache of {} pages", limits.pages);
    }
    Ok(())
}
