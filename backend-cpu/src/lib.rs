//! The CPU backend: threaded kernels, with the instruction set chosen at run time.
//!
//! Quantized weights are multiplied in int8 and float weights in f32, except that AMX multiplies quantized weights in
//! bf16 for spans of more than 16 rows. A row's result has the same bits whatever other sequences are beside it and
//! however many threads there are. Without AMX, it does not depend on how its own sequence is cut into spans either.
//!
//! ```
//! use castiron_cpu::{CpuBackend, Options};
//! use castiron_graph::{Backend, Graph, Limits, Step};
//!
//! let mut graph = Graph::new();
//! let x = graph.input(2)?;
//! graph.softmax(x)?;
//!
//! let backend = CpuBackend::new(&Options::default())?;
//! let mut plan = backend.compile(&graph, &Limits::for_rows(1), &|_, _| ())?;
//! assert_eq!(plan.run(&Step::from_rows(vec![7.0, 7.0], 2))?.values, [0.5, 0.5]);
//! # Ok::<(), castiron_graph::Error>(())
//! ```

mod attention;
mod backend;
mod buffer;
mod ceilings;
mod cores;
mod delta_net;
mod experts;
mod machine;
mod math;
mod matmul;
mod plan;
mod product;
mod rope;
mod simd;
mod single;
mod team;
mod workspace;

pub use backend::{CpuBackend, InstructionSet, Options};
