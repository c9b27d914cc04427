//! The part of a [`Plan`] that every backend on the host's own processor shares.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use rayon::prelude::*;

use crate::{
    Choice, Error, Graph, Input, Interleaved, Limits, Plan, Readback, Result, Row, Rows, Signature, Step, StepOutput,
    StepSize, Weight,
};

/// Computes steps on the calling thread.
pub trait Evaluate: Send {
    /// Runs a step that has been checked, and has no [`Input::Chosen`].
    fn evaluate(&mut self, step: &Step, size: StepSize) -> Result<StepOutput>;

    /// See [`Plan::stored`].
    fn stored(&self, _weight: &Arc<Weight>) -> Option<Interleaved> {
        None
    }
}

/// Checks and queues steps. Each runs when it is awaited, so that queueing the next does not delay its result.
pub struct HostPlan<E> {
    evaluator: E,
    signature: Signature,
    limits: Limits,
    queue: VecDeque<(Step, StepSize)>,
    /// How many tokens the step submitted last chooses.
    promised_choices: usize,
    /// The tokens that the step awaited last chose.
    choices: Vec<Choice>,
}

impl<E: Evaluate> HostPlan<E> {
    /// Checks the graph and the limits, and then builds the evaluator.
    pub fn new(graph: &Graph, limits: &Limits, evaluator: impl FnOnce(Signature) -> Result<E>) -> Result<Self> {
        limits.check()?;
        let signature = Signature::of(graph)?;
        let (evaluator, limits) = (evaluator(signature)?, limits.clone());
        Ok(Self { evaluator, signature, limits, queue: VecDeque::new(), promised_choices: 0, choices: Vec::new() })
    }
}

impl<E: Evaluate> Plan for HostPlan<E> {
    fn submit(&mut self, step: &Step) -> Result<()> {
        if self.queue.len() == 2 {
            return Err(Error::Step("two steps are waiting already".into()));
        }
        let size = self.signature.check(step, &self.limits, self.promised_choices)?;
        self.promised_choices = if step.readback == Readback::Choices { size.outputs } else { 0 };
        self.queue.push_back((step.clone(), size));
        Ok(())
    }

    fn wait(&mut self) -> Result<StepOutput> {
        let (mut step, size) = self.queue.pop_front().ok_or_else(|| Error::Step("none was submitted".into()))?;
        resolve_choices(&mut step, &std::mem::take(&mut self.choices))?;
        let output = self.evaluator.evaluate(&step, size)?;
        self.choices.clone_from(&output.choices);
        Ok(output)
    }

    fn time(&mut self, step: &Step, repeats: usize) -> Result<Duration> {
        let size = self.signature.check(step, &self.limits, 0)?;
        let (start, repeats) = (Instant::now(), repeats.max(1));
        for _ in 0..repeats {
            self.evaluator.evaluate(step, size)?;
        }
        Ok(start.elapsed().div_f64(repeats as f64))
    }

    fn stored(&self, weight: &Arc<Weight>) -> Option<Interleaved> {
        self.evaluator.stored(weight)
    }
}

/// Replaces each [`Input::Chosen`] with its token.
pub(crate) fn resolve_choices(step: &mut Step, choices: &[Choice]) -> Result<()> {
    for span in &mut step.spans {
        if let Input::Chosen(index) = span.input {
            let choice = choices.get(index).ok_or_else(|| Error::Step("it takes a token from a failed step".into()))?;
            span.input = Input::Tokens(vec![choice.token]);
            if let Some(shaping) = span.shaping.as_mut().filter(|shaping| shaping.penalizes()) {
                Arc::make_mut(shaping).count(choice.token);
            }
        }
    }
    Ok(())
}

impl Signature {
    /// The step's output rows, each with its part of `values`, which has `rows` rows of `width`.
    pub fn output_rows<'a, T>(
        &self,
        step: &'a Step,
        values: &'a [T],
        rows: Rows,
        width: usize,
    ) -> impl Iterator<Item = (Row<'a>, &'a [T])> + use<'a, T> {
        let present = step.rows(self.input_width).filter(move |row| row.is_output || rows == Rows::All);
        present.zip(values.chunks_exact(width)).filter(|(row, _)| row.is_output)
    }

    /// What the step asks for, from the value of the graph's last node.
    pub(crate) fn read_back(&self, step: &Step, result: &[f32]) -> StepOutput {
        let (rows, values): (Vec<_>, Vec<_>) =
            self.output_rows(step, result, self.result_rows, self.result_width).unzip();
        if step.readback == Readback::Values {
            return StepOutput { values: values.concat(), ..StepOutput::default() };
        }
        let results = rows.into_par_iter().zip(values).map(|(row, logits)| {
            let choice = Choice::new(logits, row.token(logits));
            (choice, row.likeliest(logits, choice))
        });
        let (choices, likeliest) = results.unzip();
        StepOutput { values: Vec::new(), choices, likeliest }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Backend, Graph, Limits, Step, reference::Reference};

    #[test]
    fn steps_come_back_in_order_and_at_most_two_wait() {
        let mut graph = Graph::new();
        graph.input(1).unwrap();
        let mut plan = Reference.compile(&graph, &Limits::for_rows(1), &|_, _| ()).unwrap();
        let submitted = [1.0, 2.0, 3.0].map(|value| plan.submit(&Step::from_rows(vec![value], 1)).is_ok());
        assert_eq!(submitted, [true, true, false]);
        let awaited = [(); 3].map(|()| plan.wait().ok().map(|output| output.values[0]));
        assert_eq!(awaited, [Some(1.0), Some(2.0), None]);
    }
}
