//! Makes a matmul's operand of f32 rows.

use castiron_graph::{Norm, Value};

use super::Task;
use crate::{
    Kernel, KernelSet, Launch, TILE_COLUMNS,
    args::{Activations, Preparation, PrepareArgs},
    kernels::Fixed,
    launches::Launches,
    program::{BufferId, Lowering, NormRef, Placed},
};

#[derive(Clone, Copy)]
pub(crate) struct Prepare {
    kernel: Fixed,
    pub(crate) input: BufferId,
    norm: Option<NormRef>,
    /// The gate that reads the operand.
    pub(crate) gate: Option<Placed>,
    pub(crate) operand: BufferId,
}

/// Gives a kernel that holds a row of `width` in a `RowPreparer` its `THREADS` and `HELD`.
pub(crate) fn row_kernel(kernel: Kernel, width: usize, set: &mut KernelSet) -> Fixed {
    let tiles = width.div_ceil(TILE_COLUMNS).next_power_of_two();
    let groups = if tiles > 32 { 32 } else { tiles.clamp(4, 8) };
    Fixed::new(kernel.constant("HELD", tiles.div_ceil(groups)), groups * 32, set)
}

/// `prepare.cu`. If it `splits`, each row becomes two: itself as f16, and what that rounding lost.
pub(crate) fn prepare_kernel(width: usize, splits: bool, set: &mut KernelSet) -> Fixed {
    row_kernel(Kernel::new("prepare").constant("SPLITS", splits.into()), width, set)
}

impl Lowering<'_> {
    pub(crate) fn prepare(&mut self, value: Value, norm: Option<&Norm>) -> Prepare {
        Prepare {
            kernel: prepare_kernel(self.graph.node(value).width, false, &mut self.kernels),
            input: self.read(value),
            norm: norm.map(|norm| self.cargo.constants.norm(norm)),
            gate: None,
            operand: self.buffer(value, true),
        }
    }
}

impl Prepare {
    pub(crate) fn how(&self, step: &Launches) -> Preparation {
        Preparation {
            gate_rows: self.gate.map(|gate| step.matrix(&gate).longest_rows).unwrap_or_default(),
            gate_offsets: [0.0; 2],
            gains: self.norm.map(|norm| step.constant(norm.gains)).unwrap_or_default(),
            epsilon: self.norm.map_or(0.0, |norm| norm.epsilon),
        }
    }

    pub(crate) fn launch(&self, step: &Launches) -> Launch {
        let x = Activations { values: step.values(self.input), ..step.activations(self.operand) };
        self.kernel.launch([x.rows as usize, 1], PrepareArgs { x, how: self.how(step) })
    }
}

/// On its own it converts the step's rows, which is no part of the graph's time.
impl Task for Prepare {
    fn launches(&self, step: &Launches, _: usize) -> Vec<Launch> {
        vec![self.launch(step)]
    }

    fn is_timed(&self) -> bool {
        false
    }
}
