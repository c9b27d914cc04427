//! The table must be valid, and the judge must notice faults.

use std::{collections::HashSet, time::Duration};

use super::*;
use crate::{Ceilings, Memory, Plan, Progress, Readback, StepOutput, reference::Reference};

/// Spoils a step's results.
type Fault = fn(&mut StepOutput) -> Result<()>;

struct Faulty<T>(T, Fault);

impl Backend for Faulty<Reference> {
    fn name(&self) -> String {
        "faulty".into()
    }

    fn memory(&self) -> Result<Memory> {
        self.0.memory()
    }

    fn footprint(&self, graph: &Graph, cache_type: CacheType) -> crate::Footprint {
        self.0.footprint(graph, cache_type)
    }

    fn compile(&self, graph: &Graph, limits: &Limits, progress: Progress<'_>) -> Result<Box<dyn Plan>> {
        Ok(Box::new(Faulty(self.0.compile(graph, limits, progress)?, self.1)))
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        self.0.measure_ceilings()
    }

    fn tolerance(&self, _: &Graph, _: CacheType) -> f64 {
        2e-3
    }
}

impl Plan for Faulty<Box<dyn Plan>> {
    fn submit(&mut self, step: &Step) -> Result<()> {
        self.0.submit(step)
    }

    fn wait(&mut self) -> Result<StepOutput> {
        let mut output = self.0.wait()?;
        self.1(&mut output).map(|()| output)
    }

    fn time(&mut self, step: &Step, repeats: usize) -> Result<Duration> {
        self.0.time(step, repeats)
    }
}

fn run(name: &str, fault: Fault) -> Outcome {
    cases().iter().find(|case| case.name() == name).unwrap().run(&Faulty(Reference, fault))
}

macro_rules! fault {
    (|$output:ident| $change:expr) => {
        |$output: &mut StepOutput| {
            $change;
            Ok(())
        }
    };
}

#[test]
fn every_case_has_its_own_name_and_valid_steps() {
    let mut names = HashSet::new();
    for case in cases() {
        assert!(names.insert(case.name().to_owned()), "{} is listed twice", case.name());
        let Trial { graph, limits, steps, .. } = case.build().unwrap();
        let (mut choices, mut outputs) = (0, 0);
        for step in steps {
            let size = step.check(&graph, &limits, choices).unwrap_or_else(|error| panic!("{}: {error}", case.name()));
            choices = if step.readback == Readback::Choices { size.outputs } else { 0 };
            outputs += size.outputs;
        }
        assert!(limits.check().is_ok() && outputs > 0, "{}", case.name());
    }
}

#[test]
fn a_sound_backend_passes() {
    for name in [
        "choice/ties",
        "choice/chosen",
        "choice/shaped/ties",
        "choice/shaped/fresh_tokens",
        "choice/not_finite",
        "transformer/BF16/same_bits",
    ] {
        assert!(run(name, |_| Ok(())).passed(), "{name}");
    }
}

#[test]
fn one_wrong_value_fails_and_is_located() {
    let outcome =
        run("op/bias", fault!(|output| output.values.iter_mut().skip(20 * 101).take(1).for_each(|x| *x += 0.1)));
    assert!(outcome.failed() && matches!(outcome, Outcome::Compared(Comparison { row: 20, .. })), "{outcome}");
    assert!(run("op/bias", fault!(|output| output.values[0] = f32::NAN)).failed());
    assert!(run("op/bias", fault!(|output| output.values.push(0.0))).failed());
}

#[test]
fn one_changed_bit_fails_where_bits_must_match() {
    let fault = fault!(|output| if output.values.len() > 163 {
        output.values[0] = output.values[0].next_up()
    });
    assert!(run("matmul/Q8_0/rows", fault).passed());
    assert!(run("matmul/Q8_0/same_bits", fault).failed());
}

#[test]
fn wrong_choices_fail() {
    assert!(run("choice/ties", fault!(|output| output.choices[0].token += 1)).failed());
    assert!(run("choice/greedy/5", fault!(|output| output.choices[0].token = 5)).failed());
    assert!(run("choice/greedy/1000", fault!(|output| output.choices[0].logprob += 0.1)).failed());
    assert!(
        run("choice/shaped/ties", fault!(|output| output.likeliest.iter_mut().for_each(|all| all.reverse()))).failed()
    );
    assert!(run("range/Q8_0/nan_scale", fault!(|output| output.choices[0].logprob = -1.0)).failed());
}

#[test]
fn only_an_unsupported_error_is_excused() {
    let outcome = run("op/add", |_| Err(Error::Unsupported("no".into())));
    assert!(!outcome.passed() && !outcome.failed());
    assert!(run("op/add", |_| Err(Error::CacheRange(CacheType::F16))).failed());
}
