//! Runs a trial and compares it with the reference.

use super::{Comparison, Outcome, Trial};
use crate::{
    Backend, Choice, Error, Input, Plan, Readback, Result, Row, Shaping, Signature, Step, StepOutput,
    host::resolve_choices, reference::Reference,
};

/// How far the worst of many logits strays, in units of their rms error.
const WORST_OF_MANY: f64 = 4.0;
/// How far a backend may place the edge of what is kept: in nats, and in the share of top-p.
const EDGE_SLACK: f32 = 1e-4;

/// The rms of the differences over the rms of the expected row.
///
/// Where a value is expected that is not finite, any such value is right. Elsewhere, one makes the error infinite.
pub fn row_error(found: &[f32], expected: &[f32]) -> f64 {
    if found.len() != expected.len() || found.iter().zip(expected).any(|(a, b)| a.is_finite() != b.is_finite()) {
        return f64::INFINITY;
    }
    let differences = found.iter().zip(expected).map(|(&found, &expected)| f64::from(found) - f64::from(expected));
    relative(rms(differences), expected)
}

/// The rms of the finite values.
fn rms(values: impl Iterator<Item = f64>) -> f64 {
    let (squares, count) = values.filter(|x| x.is_finite()).fold((0.0, 0.0), |(sum, n), x| (sum + x * x, n + 1.0));
    (squares / f64::max(count, 1.0)).sqrt()
}

fn relative(error: f64, row: &[f32]) -> f64 {
    if error == 0.0 { 0.0 } else { error / rms(row.iter().map(|&x| x.into())) }
}

/// The least relative error of the logits that would explain the choice. Nothing explains a tie wrongly broken.
fn choice_error(found: Choice, logits: &[f32], row: Row) -> f64 {
    let (sampling, position) = (row.span.sampling, row.position);
    let logprob = Choice::new(logits, found.token).logprob;
    if found.token as usize >= logits.len() || logprob.is_nan() != found.logprob.is_nan() {
        return f64::INFINITY;
    } else if logprob.is_nan() {
        return 0.0;
    }
    let adjusted = row.adjusted(logits);
    let [loose, strict] = [EDGE_SLACK, -EDGE_SLACK].map(|slack| {
        let Some(shaping) = row.span.shaping.as_deref() else { return f32::NEG_INFINITY };
        let shaping = Shaping { top_p: (shaping.top_p + slack).max(0.0), ..shaping.clone() };
        // A tie at the edge is kept whole.
        shaping.floor(&adjusted, sampling.temperature) - slack.max(0.0) * sampling.temperature
    });
    if adjusted[found.token as usize] < loose {
        return f64::INFINITY;
    }
    let score = |token: u32| f64::from(sampling.score(adjusted[token as usize], position, token as usize));
    let best = sampling.token_from(&adjusted, strict, position);
    let shortfall = score(best) - score(found.token);
    if shortfall == 0.0 && found.token != best {
        return f64::INFINITY;
    }
    let shortfall = if sampling.temperature > 0.0 { shortfall * f64::from(sampling.temperature) } else { shortfall };
    relative(shortfall.max((logprob - found.logprob).abs().into()) / WORST_OF_MANY, logits)
}

/// The same for the tokens that are reported beside a choice.
fn likeliest_error(found: &[Choice], logits: &[f32], row: Row) -> f64 {
    let expected = row.likeliest(logits, Choice::new(logits, 0));
    if expected.first().is_some_and(|first| first.logprob.is_nan()) {
        return 0.0;
    } else if !found.iter().map(|choice| choice.token).eq(expected.iter().map(|choice| choice.token)) {
        return f64::INFINITY;
    }
    let errors = found.iter().zip(&expected).map(|(found, expected)| f64::from(found.logprob - expected.logprob).abs());
    let worst = errors.map(|error| if error.is_nan() { f64::INFINITY } else { error }).fold(0.0, f64::max);
    relative(worst / WORST_OF_MANY, logits)
}

/// Runs the steps, with two in flight where the second takes a token from the first.
fn run_steps(plan: &mut dyn Plan, steps: &[Step]) -> Result<Vec<Result<StepOutput>>> {
    let mut outputs = Vec::new();
    for (submitted, step) in steps.iter().enumerate() {
        let overlap = usize::from(step.spans.iter().any(|span| matches!(span.input, Input::Chosen(_))));
        while submitted - outputs.len() > overlap {
            outputs.push(plan.wait());
        }
        plan.submit(step)?;
    }
    outputs.resize_with(steps.len(), || plan.wait());
    Ok(outputs)
}

pub fn judge(trial: &Trial, backend: &dyn Backend) -> Result<Outcome> {
    let Trial { graph, limits, steps, .. } = trial;
    let Signature { input_width, result_width: width, .. } = Signature::of(graph)?;
    let outputs = run_steps(&mut *backend.compile(graph, limits, &|_, _| ())?, steps)?;

    let mut reference = Reference.compile(graph, limits, &|_, _| ())?;
    let mut worst = Comparison { tolerance: backend.tolerance(graph, limits.cache_type), ..Comparison::default() };
    let (mut choices, mut shared_bits) = (Vec::new(), None);
    for (index, (step, output)) in steps.iter().zip(outputs).enumerate() {
        let output = match output {
            Err(Error::CacheRange(_)) if trial.overflows == Some(index) => continue,
            Err(error @ Error::Unsupported(_)) => return Err(error),
            Err(error) => return Ok(Outcome::Failed(format!("step {index}: {error}"))),
            Ok(output) => output,
        };
        // The reference follows the backend's tokens, so that one near tie cannot send the two apart.
        let mut exact = Step { spans: step.spans.clone(), readback: Readback::Values };
        resolve_choices(&mut exact, &choices)?;
        let expected = reference.run(&exact)?.values;

        let found = (output.values.len(), output.choices.len());
        let wanted = if step.readback == Readback::Values { (expected.len(), 0) } else { (0, expected.len() / width) };
        if found != wanted || output.likeliest.len() != wanted.1 {
            return Ok(Outcome::Failed(format!("step {index} gave {found:?} values and choices, not {wanted:?}")));
        }
        let rows = exact.rows(input_width).filter(|row| row.is_output);
        for (place, (row, expected)) in rows.zip(expected.chunks(width)).enumerate() {
            let error = match step.readback {
                Readback::Values => row_error(&output.values[place * width..][..width], expected),
                Readback::Choices => choice_error(output.choices[place], expected, row).max(likeliest_error(
                    &output.likeliest[place],
                    expected,
                    row,
                )),
            };
            if error > worst.error {
                worst = Comparison { error, step: index, row: place, ..worst };
            }
        }
        if trial.same_bits.contains(&index) {
            let bits: Vec<u32> = output.values.iter().take(width).map(|value| value.to_bits()).collect();
            let (first, first_bits) = shared_bits.get_or_insert((index, bits.clone()));
            if *first_bits != bits {
                return Ok(Outcome::Failed(format!("a row's bits differ between steps {first} and {index}")));
            }
        }
        choices = output.choices;
    }
    Ok(Outcome::Compared(worst))
}
