//! One operand times one or more matrices.

use std::sync::Arc;

use castiron_graph::{
    Gating, Limits, Op, Result,
    fusion::{self, MatmulStage, Products},
};

use super::{Task, prepare::Prepare};
use crate::{
    Gate, Launch, MatmulKernels, MatmulShape,
    args::{MatmulArgs, Part},
    launches::Launches,
    program::{BufferId, Lowering, Placed},
};

struct Matmul {
    kernels: Arc<dyn MatmulKernels>,
    prepare: Option<Prepare>,
    operand: BufferId,
    parts: Vec<PartRef>,
}

struct PartRef {
    matrix: Placed,
    kind: usize,
    bias: Option<usize>,
    residual: Option<BufferId>,
    output: BufferId,
}

impl Lowering<'_> {
    /// The stage's operand, and what makes it unless an earlier task has.
    fn operand(&mut self, stage: &MatmulStage) -> (BufferId, Option<Prepare>) {
        if self.buffers[self.values[&stage.input]].is_operand {
            return (self.read(stage.input), None);
        }
        let gated = matches!(stage.products, Products::Gated { .. });
        let is_input = matches!(self.graph.node(stage.input).op, Op::Input);
        if gated || stage.norm.is_some() || !is_input || self.loan.is_some() {
            let prepare = self.prepare(stage.input, stage.norm.as_ref());
            return (prepare.operand, Some(prepare));
        }
        let operand = self.input_operand.unwrap_or_else(|| {
            let prepare = self.prepare(stage.input, None);
            self.push(prepare.operand, prepare);
            prepare.operand
        });
        self.input_operand = Some(operand);
        (operand, None)
    }

    pub(crate) fn matmul(&mut self, stage: &MatmulStage) -> Result<()> {
        let (operand, mut prepare) = self.operand(stage);
        match &stage.products {
            Products::Gated { gate, up, activation, output } => {
                let to_operand = self.only_multiplied(*output);
                let (matrix, output) = (self.matrix(&[gate, up])?, self.write(*output, to_operand));
                let part = PartRef { matrix, kind: 0, bias: None, residual: None, output };
                prepare.iter_mut().for_each(|prepare| prepare.gate = Some(matrix));
                self.push_matmul(
                    operand,
                    prepare,
                    vec![part],
                    Some(Gate::new(Gating::Plain(*activation), false, to_operand)),
                    true,
                );
            }
            Products::Separate(products) => {
                // Merging pays where it shares a norm. Other products stay apart, so that each can be timed.
                let together = if stage.norm.is_some() { products.len() } else { 1 };
                for group in products.chunks(together) {
                    let part = |product: &fusion::Product| {
                        Ok(PartRef {
                            matrix: self.matrix(&[&product.weight])?,
                            kind: 0,
                            bias: product.bias.as_ref().map(|bias| self.cargo.constants.vector(bias)),
                            residual: product.residual.map(|residual| self.read(residual)),
                            output: self.write(product.output, false),
                        })
                    };
                    let parts = group.iter().map(part).collect::<Result<_>>()?;
                    self.push_matmul(operand, prepare.take(), parts, None, together == products.len());
                }
            }
        }
        Ok(())
    }

    pub(crate) fn matmul_kernels(&mut self, shape: MatmulShape) -> Arc<dyn MatmulKernels> {
        self.matmuls
            .entry(shape)
            .or_insert_with_key(|shape| self.chooser.matmul(shape, &mut self.kernels).into())
            .clone()
    }

    fn push_matmul(
        &mut self,
        operand: BufferId,
        prepare: Option<Prepare>,
        mut parts: Vec<PartRef>,
        gate: Option<Gate>,
        sole_reader: bool,
    ) {
        self.keep(operand);
        let tilings = parts.iter().map(|part| part.matrix.tiling).collect();
        let shape = MatmulShape { parts: tilings, gate, routing: None, may_prepare: sole_reader && prepare.is_some() };
        parts.iter_mut().for_each(|part| part.kind = shape.kind_of(&part.matrix.tiling));
        let task = Matmul { kernels: self.matmul_kernels(shape), prepare, operand, parts };
        self.push(operand, task);
    }
}

impl Task for Matmul {
    fn launches(&self, step: &Launches, index: usize) -> Vec<Launch> {
        let mut args = MatmulArgs { x: step.activations(self.operand), ..MatmulArgs::default() };
        args.parts.iter_mut().zip(&self.parts).for_each(|(to, part)| *to = part.at(step));
        match &self.prepare {
            Some(prepare) if self.kernels.prepares(args.x.rows as usize) => {
                args.x = step.activations(prepare.input);
                vec![self.kernels.launch(args, Some(prepare.how(step)), &step.context(index))]
            }
            Some(prepare) => vec![prepare.launch(step), self.kernels.launch(args, None, &step.context(index + 1))],
            None => vec![self.kernels.launch(args, None, &step.context(index))],
        }
    }

    fn scratch_bytes(&self, _: &Limits, multiprocessors: usize) -> usize {
        self.kernels.scratch_bytes(multiprocessors)
    }
}

impl PartRef {
    fn at(&self, step: &Launches) -> Part {
        Part {
            matrix: step.matrix(&self.matrix),
            bias: self.bias.map(|bias| step.constant(bias)).unwrap_or_default(),
            residual: self.residual.map(|residual| step.values(residual)).unwrap_or_default(),
            output: step.activations(self.output),
            kind: self.kind as i32,
            ..Part::default()
        }
    }
}
