//! Runs the conformance table on a device.

use std::{
    num::NonZeroUsize,
    sync::{Mutex, mpsc},
    thread,
};

pub use castiron::graph::conformance::{Case, Outcome};
use castiron::{
    CacheType, Device, DeviceChoice,
    graph::{Graph, conformance},
};

use crate::{Error, Result};

/// The cases whose names hold any of `filters`, or all if there is none. `large` takes them from the cases that need
/// gigabytes of memory instead.
pub fn cases(filters: &[String], large: bool) -> Result<Vec<Case>> {
    let mut cases = if large { conformance::large_cases() } else { conformance::cases() };
    cases.retain(|case| filters.is_empty() || filters.iter().any(|filter| case.name().contains(filter)));
    if cases.is_empty() {
        return Err(Error::Request(format!("no case has `{}` in its name", filters.join("` or `"))));
    }
    Ok(cases)
}

/// What the cases compile.
pub fn graphs(cases: &[Case]) -> Result<Vec<(Graph, CacheType)>> {
    let trials = cases.iter().map(Case::build);
    Ok(trials.map(|trial| trial.map(|trial| (trial.graph, trial.limits.cache_type))).collect::<Result<_, _>>()?)
}

/// How many cases to run at once. A GPU's spend most of their time in the compiler, while the CPU's use every core.
pub fn default_jobs(device: &Device) -> NonZeroUsize {
    thread::available_parallelism().ok().filter(|_| device.id() != DeviceChoice::Cpu).unwrap_or(NonZeroUsize::MIN)
}

/// Runs every case, `jobs` at a time, and reports each as it ends.
pub fn run(device: &Device, cases: Vec<Case>, jobs: NonZeroUsize, report: &mut dyn FnMut(&str, Outcome)) {
    let jobs = jobs.get().min(cases.len());
    let (queue, (sender, outcomes)) = (Mutex::new(cases.into_iter()), mpsc::channel());
    let next = || queue.lock().ok()?.next();
    thread::scope(|scope| {
        for sender in vec![sender; jobs] {
            let results = std::iter::from_fn(next).map(|case| (case.run(device.backend()), case));
            scope.spawn(move || results.into_iter().try_for_each(|result| sender.send(result).ok()));
        }
        outcomes.into_iter().for_each(|(outcome, case)| report(case.name(), outcome));
    });
}
