//! What both test programs need.

use std::{
    env,
    path::{Path, PathBuf},
};

use castiron::{DeviceChoice, Settings};

/// Relative to this package's folder, where cargo runs tests, so that they also run when built on another machine.
pub fn fixture(path: &str) -> PathBuf {
    Path::new("../fixtures").join(path)
}

/// The device in `CASTIRON_TEST_DEVICE`, which then has to work, or else the first usable GPU, or else the CPU.
pub fn best_device() -> DeviceChoice {
    let first_usable = || castiron::devices().unwrap().into_iter().find(|device| device.problem.is_none()).unwrap().id;
    env::var("CASTIRON_TEST_DEVICE").map_or_else(|_| first_usable(), |name| name.parse().unwrap())
}

pub fn prompt(seed: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| ((seed * 101 + index * 37) % 300) as u32).collect()
}

pub fn sampled(seed: usize, count: usize) -> Settings {
    Settings {
        max_tokens: Some(count),
        temperature: Some(1.0),
        seed: Some(seed as u64),
        ignore_end: true,
        reuse_prefix: false,
        ..Settings::default()
    }
}
