//! Measures castiron's speed and accuracy on any device, through its public API.
//!
//! Each measurement is handed to a callback as soon as it is known, as a [`Row`].

pub mod attention;
pub mod check;
pub mod matmul;
mod meter;
mod op;
pub mod perplexity;
pub mod text;
pub mod throughput;
mod work;

use std::fmt::Display;

pub use meter::{Meter, Share};

/// A measurement, which displays as a line of a table and serializes as an object.
pub trait Row: Display + serde::Serialize {
    /// The table's first line.
    const HEADING: &str;
}

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a measurement could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model or the device failed.
    #[error(transparent)]
    Engine(#[from] castiron::Error),
    /// A graph could not be built, compiled or run.
    #[error(transparent)]
    Graph(#[from] castiron::graph::Error),
    /// A measurement that makes no sense, or does not fit.
    #[error("{0}")]
    Request(String),
    /// A reply that should have been the same as before.
    #[error("a request gave other tokens than it did before, so it was not timed")]
    Changed,
    /// A wrong result, whose speed would mean nothing.
    #[error("{case} is wrong, so it was not timed: its relative error is {error:.1e}, and {tolerance:.0e} is allowed")]
    Wrong {
        /// The op and its shape.
        case: String,
        /// The relative rms error of a row.
        error: f64,
        /// The backend's bound on that.
        tolerance: f64,
    },
}
