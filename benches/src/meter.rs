//! Repeating a timing, and setting it against what the device could do at best.

use std::{fmt, time::Duration};

use castiron::graph::{Ceilings, Plan, Step};
use serde::Serialize;

use crate::{Result, work::Work};

/// One sample of an op lasts about this long, which dwarfs the clock's error.
const SAMPLE: Duration = Duration::from_millis(4);

/// How timings are taken.
#[derive(Clone, Copy, Debug)]
pub struct Meter {
    /// Timed runs of each test, after one that warms up.
    pub repeats: usize,
    /// The device's measured limits. Without them no share is given.
    pub ceilings: Option<Ceilings>,
}

/// How near a timing comes to the limit that binds it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Share {
    /// The least time that the limit allows, over the time taken.
    pub share: f64,
    /// `bandwidth` or `matrix rate`.
    pub bound: &'static str,
}

/// The mean of some samples and their standard deviation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Spread {
    pub mean: f64,
    pub deviation: f64,
}

impl Meter {
    pub(crate) fn sample(&self, mut measure: impl FnMut() -> Result<f64>) -> Result<Spread> {
        let samples = (0..self.repeats.max(1)).map(|_| measure()).collect::<Result<Vec<_>>>()?;
        let count = samples.len() as f64;
        let mean = samples.iter().sum::<f64>() / count;
        let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
        Ok(Spread { mean, deviation: (squares / (count - 1.0).max(1.0)).sqrt() })
    }

    /// The seconds that a step's ops take.
    pub(crate) fn time(&self, plan: &mut dyn Plan, step: &Step) -> Result<Spread> {
        let runs = (SAMPLE.div_duration_f64(plan.time(step, 1)?) as usize).clamp(1, 1000);
        self.sample(|| Ok(plan.time(step, runs)?.as_secs_f64()))
    }

    pub(crate) fn share(&self, work: Work, seconds: f64) -> Option<Share> {
        let ceilings = self.ceilings?;
        let reading = work.bytes / ceilings.bytes_per_second;
        let multiplying = work.operations / ceilings.operations_per_second;
        let bound = if reading >= multiplying { "bandwidth" } else { "matrix rate" };
        Some(Share { share: reading.max(multiplying) / seconds, bound })
    }
}

/// Ends a table's line with a figure, its spread and its share.
pub(crate) fn write_figures(
    f: &mut fmt::Formatter<'_>,
    mean: f64,
    deviation: f64,
    share: Option<Share>,
) -> fmt::Result {
    write!(f, "{mean:>12.1} ± {deviation:<8.1}")?;
    share.map_or(Ok(()), |Share { share, bound }| write!(f, "{:>4.0}% of {bound}", share * 100.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spread_is_the_sample_deviation() {
        let mut samples = [2.0, 4.0, 6.0].into_iter();
        let spread = Meter { repeats: 3, ceilings: None }.sample(|| Ok(samples.next().unwrap())).unwrap();
        assert_eq!(spread, Spread { mean: 4.0, deviation: 2.0 });
    }

    #[test]
    fn the_share_is_of_the_limit_that_binds() {
        let ceilings = Some(Ceilings { bytes_per_second: 10.0, operations_per_second: 100.0 });
        let share = |bytes, operations| Meter { repeats: 1, ceilings }.share(Work { bytes, operations }, 4.0);
        assert_eq!(share(20.0, 100.0), Some(Share { share: 0.5, bound: "bandwidth" }));
        assert_eq!(share(20.0, 300.0), Some(Share { share: 0.75, bound: "matrix rate" }));
    }
}
