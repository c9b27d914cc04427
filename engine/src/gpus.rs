//! Choosing among one vendor's GPUs, and saying why none will do.

use std::path::PathBuf;

use castiron_hip::DeviceInfo;

use crate::{DeviceChoice, Error, Listing, Options, Result, environment};

/// What one driver sees.
pub(crate) struct Gpus {
    /// Such as `NVIDIA driver`.
    pub(crate) driver: &'static str,
    pub(crate) id: fn(usize) -> DeviceChoice,
    pub(crate) found: castiron_graph::Result<Vec<DeviceInfo>>,
}

impl Gpus {
    /// Says what stands in the way of this one.
    pub(crate) fn check(&self, index: usize) -> Result<(), String> {
        let gpus = self.found.as_ref().map_err(ToString::to_string)?;
        let gpu = gpus.get(index).ok_or_else(|| match gpus.len() {
            0 => format!("the {} sees no GPU", self.driver),
            count => format!("the last GPU that the {} sees is {}", self.driver, (self.id)(count - 1)),
        })?;
        gpu.problem.as_ref().map_or(Ok(()), |problem| Err(format!("{}: {problem}", gpu.name)))
    }

    pub(crate) fn first_usable(&self) -> Result<usize, String> {
        let index = self.found.iter().flatten().position(|gpu| gpu.problem.is_none()).unwrap_or(0);
        self.check(index).map(|()| index)
    }

    /// `compiler_problem` says why an architecture's kernels could not be compiled.
    pub(crate) fn listings(self, compiler_problem: impl Fn(&str) -> Option<Error>) -> Vec<Listing> {
        let listing = |(index, gpu): (usize, DeviceInfo)| Listing {
            id: (self.id)(index),
            name: format!("{}, {}", gpu.name, gpu.architecture),
            memory: Some(gpu.memory),
            problem: gpu.problem.or_else(|| compiler_problem(&gpu.architecture).map(|error| error.to_string())),
        };
        match self.found {
            Ok(gpus) => gpus.into_iter().enumerate().map(listing).collect(),
            Err(error) => {
                vec![Listing {
                    id: (self.id)(0),
                    name: self.driver.into(),
                    memory: None,
                    problem: Some(error.to_string()),
                }]
            }
        }
    }
}

pub(crate) fn cache_folder(options: &Options) -> Option<PathBuf> {
    options.kernel_cache.clone().or_else(environment::kernel_cache)
}

pub(crate) fn require_cache(options: &Options) -> Result<()> {
    let missing = || Error::Option("there is no home folder for the kernels; set CASTIRON_KERNEL_CACHE".into());
    cache_folder(options).map(drop).ok_or_else(missing)
}
