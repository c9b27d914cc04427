//! A residual plus a norm.

use castiron_graph::fusion::{Branch, NormSumStage};

use super::{THREADS, Task};
use crate::{
    Kernel, Launch,
    args::{self, NormSumArgs},
    kernels::Fixed,
    launches::Launches,
    program::{BufferId, Lowering, NormRef},
};

/// The widest row that a block holds in registers.
pub(crate) const WIDEST_NORM_SUM: usize = 32 * THREADS;

struct NormSum {
    kernel: Fixed,
    residual: BufferId,
    terms: [BufferId; 2],
    term_norms: Option<[NormRef; 2]>,
    norm: NormRef,
    factor: f32,
    output: BufferId,
}

impl Lowering<'_> {
    pub(crate) fn norm_sum(&mut self, stage: &NormSumStage) {
        let (terms, term_norms) = match &stage.branch {
            Branch::One(value) => ([*value; 2], None),
            Branch::Two([a, b]) => ([a.0, b.0], Some([&a.1, &b.1].map(|norm| self.cargo.constants.norm(norm)))),
        };
        let kernel = Kernel::new("norm_sum")
            .constant("TERMS", 1 + usize::from(term_norms.is_some()))
            .constant("HELD", stage.norm.gains.len().div_ceil(4 * THREADS));
        let task = NormSum {
            kernel: Fixed::new(kernel, THREADS, &mut self.kernels),
            residual: self.read(stage.residual),
            terms: terms.map(|term| self.read(term)),
            term_norms,
            norm: self.cargo.constants.norm(&stage.norm),
            factor: stage.factor,
            output: self.write(stage.output, false),
        };
        self.push(task.output, task);
    }
}

impl Task for NormSum {
    fn launches(&self, step: &Launches, _: usize) -> Vec<Launch> {
        let output = step.activations(self.output);
        let args = NormSumArgs {
            residual: step.values(self.residual),
            terms: self.terms.map(|term| step.values(term)),
            output: output.values,
            term_norms: self.term_norms.map(|norms| norms.map(|norm| norm.at(step))).unwrap_or_default(),
            norm: self.norm.at(step),
            width: output.width,
            factor: self.factor,
        };
        vec![self.kernel.launch([output.rows as usize, 1], args)]
    }
}

impl NormRef {
    pub(crate) fn at(self, step: &Launches) -> args::Norm {
        args::Norm { gains: step.constant(self.gains), epsilon: self.epsilon }
    }
}
