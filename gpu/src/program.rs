//! A graph lowered to tasks over buffers. It needs no device, and knows no address.

mod constants;
mod lower;

use std::sync::Arc;

use castiron_graph::{CacheType, Graph, Result, Rows, Signature, Weight};

pub(crate) use constants::Constants;

use crate::{AttentionKernels, AttentionShape, Kernel, KernelSet, Kernels, MatmulKernels, Tiling, kernels::Fixed};

/// Every buffer starts at a multiple of this.
pub(crate) const ALIGNMENT: usize = 256;

/// What a graph runs on a GPU.
pub struct Program {
    pub(crate) signature: Signature,
    pub(crate) kernels: KernelSet,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) tasks: Vec<Task>,
    pub(crate) attentions: Vec<(AttentionShape, Box<dyn AttentionKernels>)>,
    /// The output rows of the last value.
    pub(crate) result: BufferId,
    pub(crate) copy: Fixed,
    pub(crate) choose: Fixed,
    /// The size of one page over all attention tasks.
    pub(crate) page_bytes: usize,
}

/// What a program needs on the device before it runs. It holds the graph's weights, and is dropped once they are there.
#[derive(Default)]
pub(crate) struct Cargo {
    pub(crate) kernels: KernelSet,
    pub(crate) matrices: Vec<Shipment>,
    pub(crate) matrix_bytes: usize,
    pub(crate) constants: Constants,
}

/// A matrix, or a gate and its up matrix, each with the kernel that repacks it.
pub(crate) struct Shipment {
    pub(crate) weights: Vec<(Arc<Weight>, Fixed)>,
    pub(crate) placed: Placed,
}

/// A tiled matrix and its offset among the matrices.
#[derive(Clone, Copy)]
pub(crate) struct Placed {
    pub(crate) tiling: Tiling,
    pub(crate) offset: usize,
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

/// A rotary embedding, by the offset of its turns among the constants.
#[derive(Clone, Copy)]
pub(crate) struct RopeRef {
    pub(crate) turns: usize,
    pub(crate) halves: bool,
    pub(crate) head_dim: usize,
}

/// Makes an operand of f32 rows.
#[derive(Clone, Copy)]
pub(crate) struct Prepare {
    pub(crate) kernel: Fixed,
    pub(crate) input: BufferId,
    pub(crate) norm: Option<NormRef>,
    /// The gate that reads the operand.
    pub(crate) gate: Option<Placed>,
    pub(crate) operand: BufferId,
}

pub(crate) struct PartRef {
    pub(crate) matrix: Placed,
    pub(crate) kind: usize,
    pub(crate) bias: Option<usize>,
    pub(crate) residual: Option<BufferId>,
    pub(crate) output: BufferId,
}

pub(crate) enum Task {
    /// Converts the step's own rows, which is no part of the graph's time.
    PrepareInput(Prepare),
    Embed {
        kernel: Fixed,
        table: Placed,
        output: BufferId,
    },
    Matmul {
        kernels: Arc<dyn MatmulKernels>,
        prepare: Option<Prepare>,
        operand: BufferId,
        parts: Vec<PartRef>,
    },
    Attention {
        /// Its index among the program's shapes of attention.
        shape: usize,
        /// Queries, keys and values.
        inputs: [BufferId; 3],
        rope: Option<RopeRef>,
        scale: f32,
        /// The bytes of a page that earlier tasks hold.
        page_offset: usize,
        output: BufferId,
    },
    Rowwise {
        kernel: Fixed,
        inputs: Vec<BufferId>,
        /// A norm's gains, or a bias.
        vector: Option<NormRef>,
        rope: Option<RopeRef>,
        output: BufferId,
    },
}

impl Program {
    /// Every kernel that the graph needs, whatever the limits and the device's size.
    pub fn kernels_of(graph: &Graph, cache_type: CacheType, kernels: &dyn Kernels) -> Result<Vec<Kernel>> {
        let (program, cargo) = Self::lower(graph, cache_type, kernels)?;
        Ok([cargo.kernels.kernels(), program.kernels.kernels()].concat())
    }
}
