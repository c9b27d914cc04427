//! Refuses every step that could take a backend out of bounds.

use std::collections::HashSet;

use crate::{EXACT_ROWS, Error, Graph, Input, Limits, Op, PAGE_POSITIONS, Result, Rows, Span, StateSlots, Step};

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
        Signature::of(graph)?.check(self, limits, previous_choices)
    }
}

/// What a graph takes and gives. A plan that keeps this to check its steps need not keep the graph's weights alive.
#[derive(Clone, Copy, Debug)]
pub struct Signature {
    /// The rows of the embedding, or `None` if the graph takes values.
    pub vocabulary: Option<usize>,
    /// The width of the first node.
    pub input_width: usize,
    /// The width of the last node.
    pub result_width: usize,
    /// The rows of the last node.
    pub result_rows: Rows,
    /// Whether spans need cache pages.
    pub paged: bool,
    /// Whether they need window pages.
    pub windowed: bool,
    /// Whether they need slots of state.
    pub recurrent: bool,
}

impl Signature {
    /// Fails if the graph is empty.
    pub fn of(graph: &Graph) -> Result<Self> {
        let (result, source) = (graph.node(graph.result()?), &graph.nodes()[0]);
        Ok(Self {
            vocabulary: if let Op::Embed(table) = &source.op { Some(table.outputs()) } else { None },
            input_width: source.width,
            result_width: result.width,
            result_rows: result.rows,
            paged: graph.attentions().any(|shape| shape.window.is_none()),
            windowed: graph.window().is_some(),
            recurrent: graph.delta_nets().next().is_some(),
        })
    }

    /// The same as [`Step::check`].
    pub fn check(&self, step: &Step, limits: &Limits, previous_choices: usize) -> Result<StepSize> {
        let spans = step.spans.len();
        require!(spans > 0, "it has no spans");
        require!(spans <= limits.sequences, "it has {spans} spans, but the limit is {}", limits.sequences);

        let mut size = StepSize::default();
        for span in &step.spans {
            let rows = span.input.rows(self.input_width);
            self.check_input(&span.input, previous_choices)?;
            check_span(span, rows, limits)?;
            if self.paged {
                check_pages(&span.pages, span.position + rows, limits.context, limits.pages)?;
            }
            if self.windowed {
                check_pages(&span.window_pages, span.position + rows, limits.context, limits.window_pages)?;
            }
            size.rows += rows;
            size.outputs += span.outputs;
        }
        if self.recurrent {
            check_states(step, limits.states)?;
        }
        let StepSize { rows, outputs } = size;
        require!(rows <= limits.rows, "it has {rows} rows, but the limit is {}", limits.rows);
        require!(outputs <= limits.outputs, "it has {outputs} outputs, but the limit is {}", limits.outputs);
        let is_stepwise = step.spans.iter().any(|span| span.stepwise);
        require!(!is_stepwise || rows <= EXACT_ROWS, "it has {rows} rows, but the limit when stepwise is {EXACT_ROWS}");
        for shaping in step.spans.iter().filter_map(|span| span.shaping.as_ref()) {
            let (most, seen) = (limits.shaped_outputs(), shaping.seen.len());
            require!(outputs <= most, "it has {outputs} outputs, but the limit with shaping is {most}");
            require!(seen <= limits.context, "{seen} tokens were seen, but the context is {}", limits.context);
            shaping.problem(self.result_width).map_or(Ok(()), |problem| Err(Error::Step(problem)))?;
        }
        Ok(size)
    }

    fn check_input(&self, input: &Input, previous_choices: usize) -> Result<()> {
        match (input, self.vocabulary) {
            (Input::Tokens(tokens), Some(vocabulary)) => {
                let largest = tokens.iter().copied().max().unwrap_or(0);
                require!((largest as usize) < vocabulary, "token {largest} is not in the vocabulary of {vocabulary}");
            }
            (&Input::Chosen(index), Some(vocabulary)) => {
                let logits = self.result_width;
                require!(index < previous_choices, "it takes choice {index} of the last step's {previous_choices}");
                require!(logits <= vocabulary, "a choice among {logits} may not be in the vocabulary of {vocabulary}");
            }
            (Input::Values(values), None) => {
                let (count, width) = (values.len(), self.input_width);
                require!(count.is_multiple_of(width), "{count} values are not whole rows of {width}");
            }
            (Input::Values(_), Some(_)) => return Err(Error::Step("it has values, but the graph takes tokens".into())),
            (_, None) => return Err(Error::Step("it has tokens, but the graph takes values".into())),
        }
        Ok(())
    }
}

fn check_span(span: &Span, rows: usize, limits: &Limits) -> Result<()> {
    let (outputs, temperature, context) = (span.outputs, span.sampling.temperature, limits.context);
    let end = span.position.saturating_add(rows);
    require!(rows > 0, "a span has no rows");
    require!(outputs <= rows, "a span of {rows} rows asks for {outputs} outputs");
    require!(end <= context, "a span reaches {end} positions, but the context is {context}");
    require!(temperature.is_finite() && temperature >= 0.0, "the temperature is {temperature}; use zero or more");
    Ok(())
}

fn check_pages(listed: &[u32], end: usize, context: usize, pool: usize) -> Result<()> {
    let (pages, needed, most) = (listed.len(), end.div_ceil(PAGE_POSITIONS), context.div_ceil(PAGE_POSITIONS));
    require!(pages >= needed, "a span has {pages} cache pages, but its {end} positions need {needed}");
    require!(pages <= most, "a span has {pages} cache pages, but the whole context needs only {most}");
    if let Some(&page) = listed.iter().max() {
        require!((page as usize) < pool, "page {page} is not in the cache of {pool} pages");
    }
    Ok(())
}

fn check_states(step: &Step, slots: usize) -> Result<()> {
    let written: HashSet<u32> = step.spans.iter().map(|span| span.state.write).collect();
    require!(written.len() == step.spans.len(), "two spans write one slot of state");
    for span in &step.spans {
        let StateSlots { read, write } = span.state;
        require!((read.max(write) as usize) < slots, "state {} is not among the {slots} slots", read.max(write));
        require!(span.position == 0 || read == write || !written.contains(&read), "state {read} is read and written");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Shaping, WeightType,
        conformance::{Transformer, random_weight, span},
    };

    const LIMITS: Limits = Limits {
        rows: 8,
        outputs: 2,
        sequences: 2,
        context: 128,
        pages: 3,
        window_pages: 0,
        states: 0,
        cache_type: crate::CacheType::F16,
        guarded: false,
    };

    fn step(spans: Vec<Span>) -> Step {
        Step { spans, ..Step::default() }
    }

    fn valid() -> Span {
        Span { outputs: 1, ..span(Input::Tokens(vec![1, 2, 3]), 62, &[2, 0], 0) }
    }

    #[test]
    fn a_valid_step_is_counted() {
        let graph = Transformer::of(WeightType::F16).graph().unwrap();
        let chosen = Span { input: Input::Chosen(1), outputs: 0, ..valid() };
        assert_eq!(step(vec![valid(), chosen]).check(&graph, &LIMITS, 2).unwrap(), StepSize { rows: 4, outputs: 1 });
    }

    #[test]
    fn each_way_out_of_bounds_is_refused() {
        let graph = Transformer::of(WeightType::F16).graph().unwrap();
        let with = |change: fn(&mut Span)| {
            let mut span = valid();
            change(&mut span);
            vec![span]
        };
        let shaped = |change: fn(&mut Shaping)| {
            let mut shaping = Shaping::default();
            change(&mut shaping);
            vec![Span { shaping: Some(shaping.into()), ..valid() }]
        };
        for (spans, message) in [
            (vec![], "no spans"),
            (vec![valid(); 3], "3 spans"),
            (with(|span| span.input = Input::Tokens(vec![])), "no rows"),
            (with(|span| span.input = Input::Tokens(vec![0; 9])), "9 rows"),
            (with(|span| span.input = Input::Tokens(vec![Transformer::VOCABULARY as u32])), "not in the vocabulary"),
            (with(|span| span.input = Input::Chosen(2)), "choice 2"),
            (with(|span| span.input = Input::Values(vec![0.0; 256])), "takes tokens"),
            (with(|span| span.outputs = 3), "3 outputs"),
            (with(|span| span.outputs = 4), "asks for 4"),
            (with(|span| span.position = 126), "129 positions"),
            (with(|span| span.position = usize::MAX), "the context is 128"),
            (with(|span| span.pages = vec![0]), "need 2"),
            (with(|span| span.pages = vec![0, 1, 2]), "only 2"),
            (with(|span| span.pages = vec![0, 3]), "page 3"),
            (with(|span| span.sampling.temperature = -1.0), "temperature"),
            (with(|span| span.sampling.temperature = f32::NAN), "temperature"),
            (shaped(|shaping| shaping.top_p = f32::NAN), "top-p is NaN"),
            (shaped(|shaping| shaping.likeliest = 21), "is 21; use 0 to 20"),
            (shaped(|shaping| shaping.biases = vec![(Transformer::VOCABULARY as u32, 1.0)]), "below"),
            (shaped(|shaping| shaping.seen = vec![(2, 1), (2, 1)]), "distinct"),
            (shaped(|shaping| shaping.seen = (0..129).map(|token| (token, 0)).collect()), "129 tokens were seen"),
            (shaped(|shaping| shaping.mask = Some(vec![1])), "1 words"),
            (shaped(|shaping| shaping.mask = Some(vec![0; Transformer::VOCABULARY.div_ceil(32)])), "no token"),
        ] {
            let error = step(spans).check(&graph, &LIMITS, 2).unwrap_err();
            assert!(matches!(&error, Error::Step(text) if text.contains(message)), "{error} lacks {message}");
        }
    }

    #[test]
    fn the_input_must_suit_the_graph() {
        let refusal = |graph: &Graph, input| {
            step(vec![Span { input, ..valid() }]).check(graph, &LIMITS, 1).unwrap_err().to_string()
        };
        let mut graph = Graph::new();
        assert!(refusal(&graph, Input::Chosen(0)).contains("empty"));
        graph.input(4).unwrap();
        assert!(refusal(&graph, Input::Values(vec![0.0; 6])).contains("whole rows"));
        assert!(refusal(&graph, Input::Tokens(vec![0])).contains("takes values"));

        let mut graph = Graph::new();
        graph.embed(&random_weight(WeightType::F32, 3, 4, 0).unwrap()).unwrap();
        assert!(refusal(&graph, Input::Chosen(0)).contains("a choice among 4"));
    }
}
