//! What GPU backends share: kernels, weight tiling, the compile cache and the launch plan.
//!
//! A backend supplies a [`Driver`], a [`Compiler`], and [`Kernels`] for matmul and attention. [`Program`] lowers a graph
//! to tasks with no device, which is enough to compile its kernels. [`GpuBackend`] places a program on a device.

pub mod args;
mod attention;
mod backend;
mod ceilings;
mod choice;
mod compile;
pub mod delta_net;
mod driver;
pub mod format;
mod kernels;
mod launches;
mod matmul;
pub mod nccl;
mod offsets;
mod plan;
mod portable;
mod program;
mod repack;
pub mod rtc;
mod source;
mod step_info;
mod streaming;
mod tasks;
mod tiling;
mod upload;
mod workspace;

pub use attention::*;
pub use backend::GpuBackend;
pub use compile::{Compiler, KernelCache, Loaded};
pub use driver::{DeviceInfo, DeviceMemory, Driver, Event, Function, Handle, HostMemory, Launch, Recording, Stream};
pub use kernels::{Context, Kernels, MatrixRate};
pub use matmul::{Gate, MatmulKernels, MatmulShape, Routing};
pub use portable::Portable;
pub use program::Program;
pub use source::{Kernel, KernelId, KernelSet, Sources};
pub use step_info::SpanInfo;
pub use tiling::{SPAN_COLUMNS, TILE_COLUMNS, Tiling};
