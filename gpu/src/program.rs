//! A graph lowered to tasks over buffers. It needs no device, and knows no address.

mod constants;
mod lower;
mod rope;

use std::{collections::HashMap, sync::Arc};

use castiron_graph::{CacheType, Footprint, Graph, Result, Rows, Signature, Weight};

pub(crate) use constants::Constants;
pub(crate) use lower::{Lowering, decoding_kernel};
pub(crate) use rope::{RopeRef, RopeShape};

use crate::{
    AttentionKernels, AttentionShape, Kernel, KernelSet, Kernels, Tiling, choice::Chooser, kernels::Fixed, tasks::Task,
};

/// Every buffer starts at a multiple of this.
pub(crate) const ALIGNMENT: usize = 256;

/// What a graph runs on a GPU.
pub struct Program {
    pub(crate) signature: Signature,
    pub(crate) kernels: KernelSet,
    pub(crate) buffers: Vec<Buffer>,
    /// Each with the rows that it works on.
    pub(crate) tasks: Vec<(Rows, Box<dyn Task>)>,
    pub(crate) attentions: Vec<(AttentionShape, Arc<dyn AttentionKernels>)>,
    /// The output rows of the last value.
    pub(crate) result: BufferId,
    pub(crate) copy: Fixed,
    pub(crate) choose: Chooser,
    pub(crate) footprint: Footprint,
}

/// What a program needs on the device before it runs. It holds the graph's weights, and is dropped once they are there.
#[derive(Default)]
pub(crate) struct Cargo {
    pub(crate) kernels: KernelSet,
    pub(crate) matrices: Vec<Shipment>,
    pub(crate) matrix_bytes: usize,
    pub(crate) constants: Constants,
    pub(crate) loans: Vec<Loan>,
}

/// The matrices that a guest lends for steps of `fewest_rows` or more. All loans start at the slot's first byte.
pub(crate) struct Loan {
    pub(crate) guest: usize,
    pub(crate) fewest_rows: usize,
    /// By address, the guest's weights, each with the routed expert that it belongs to.
    pub(crate) weights: HashMap<usize, Option<usize>>,
    pub(crate) matrices: Vec<Shipment>,
    pub(crate) bytes: usize,
}

/// A matrix, or a gate and its up matrix, each with the kernel that repacks it.
pub(crate) struct Shipment {
    pub(crate) weights: Vec<(Arc<Weight>, Fixed)>,
    pub(crate) placed: Placed,
    /// The matrix that keeps the length of the longest rows, for all of a layer's experts.
    pub(crate) family: Placed,
}

/// A tiled matrix and its offset among the matrices.
#[derive(Clone, Copy)]
pub(crate) struct Placed {
    pub(crate) tiling: Tiling,
    pub(crate) offset: usize,
    /// Whether the offset is in the slot for loans.
    pub(crate) is_lent: bool,
}

pub(crate) type BufferId = usize;

/// The buffer of the graph's first value, its input or embedding.
pub(crate) const SOURCE: BufferId = 0;

/// Working memory for one value, from the task that writes it to the last that reads it.
pub(crate) struct Buffer {
    pub(crate) rows: Rows,
    pub(crate) width: usize,
    pub(crate) is_operand: bool,
    pub(crate) first_task: usize,
    pub(crate) last_task: usize,
    /// The buffer whose output rows it holds. A step all of whose rows are outputs uses that one instead.
    pub(crate) selected_from: Option<BufferId>,
}

/// An RMS norm, by the offset of its gains among the constants.
#[derive(Clone, Copy)]
pub(crate) struct NormRef {
    pub(crate) gains: usize,
    pub(crate) epsilon: f32,
}

impl Program {
    /// Every kernel that the graph needs, whatever the limits and the device's size.
    pub fn kernels_of(graph: &Graph, cache_type: CacheType, kernels: &dyn Kernels) -> Result<Vec<Kernel>> {
        let (program, cargo) = Self::lower(graph, cache_type, kernels)?;
        Ok([cargo.kernels.kernels(), program.kernels.kernels()].concat())
    }
}
