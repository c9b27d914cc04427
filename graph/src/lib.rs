//! The tensor graph, its passes, and the contract that every backend meets.
//!
//! A [`Graph`] is built once, with the number of rows left open. A [`Backend`] compiles it into a [`Plan`], which
//! runs [`Step`]s. Backends share the [`fusion`] pass and the [`memory`] plan, and the [`conformance`] table checks
//! each of them against the [`reference`](mod@reference) evaluator.

mod backend;
mod bytes;
mod choice;
mod collective;
pub mod conformance;
mod error;
pub mod fusion;
mod graph;
mod guest;
pub mod host;
pub mod memory;
mod op;
pub mod placement;
pub mod reference;
pub mod sharding;
mod step;
mod weight;

pub use backend::{
    Backend, CacheType, Ceilings, EXACT_ROWS, Footprint, Interleaved, Limits, Memory, PAGE_POSITIONS, Plan, Progress,
};
pub use bytes::Bytes;
pub use castiron_quant::WeightType;
pub use collective::{Collective, ranks_on_threads};
pub use error::{Error, Result};
pub use graph::{Graph, Node, Rows, Value};
pub use guest::{Guest, GuestPlan, Part};
pub use op::{
    Activation, Attention, DeltaNet, DeltaShape, Expert, Experts, Gating, HeadOrder, LongRope, Norm, Op, Pairing, Rope,
    Router, SharedExpert, Sharpening,
};
pub use step::{
    Choice, Input, MOST_BIASES, MOST_LIKELIEST, Readback, Row, Sampling, Shaping, Signature, Span, StateSlots, Step,
    StepOutput, StepSize,
};
pub use weight::{Vector, Weight};
