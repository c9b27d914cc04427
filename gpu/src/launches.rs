//! Gives a program's tasks their addresses and their number of rows.

use castiron_graph::{Readback, Result, StepSize};

use crate::{
    AttentionWork, Context, Launch, Program,
    args::{
        Activations, Address, AttentionArgs, ChooseArgs, EmbedArgs, MatmulArgs, Matrix, Part, Preparation, PrepareArgs,
        Rope, RowwiseArgs, StepInfo,
    },
    program::{BufferId, PartRef, Placed, Prepare, RopeRef, Task},
    workspace::{CHOICE_SHARES, Workspace},
};

/// The launches of one size of step.
pub(crate) struct Launches<'a> {
    pub(crate) program: &'a Program,
    pub(crate) workspace: &'a Workspace,
    pub(crate) pages: usize,
    pub(crate) size: StepSize,
    pub(crate) work: &'a [AttentionWork],
}

/// Takes each launch, with its index in the step.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(usize, Launch) -> Result<()>;

impl Launches<'_> {
    /// Those of a whole step.
    pub(crate) fn of_step(&self, readback: Readback, sink: Sink) -> Result<()> {
        let count = self.of_tasks(self.program.tasks.iter(), sink)?;
        if readback == Readback::Choices && self.size.outputs > 0 { sink(count, self.choose()) } else { Ok(()) }
    }

    /// Those of the graph's own ops, `repeats` times over.
    pub(crate) fn of_ops(&self, repeats: usize, sink: Sink) -> Result<()> {
        let appended_selection = usize::from(self.program.signature.result_rows == castiron_graph::Rows::All);
        let tasks = &self.program.tasks[..self.program.tasks.len() - appended_selection];
        let ops = tasks.iter().filter(|task| !matches!(task, Task::PrepareInput(_)));
        self.of_tasks(std::iter::repeat_n(ops, repeats).flatten(), sink).map(drop)
    }

    fn of_tasks<'t>(&self, tasks: impl Iterator<Item = &'t Task>, sink: Sink) -> Result<usize> {
        let mut count = 0;
        for task in tasks {
            for launch in self.of_task(task, count) {
                sink(count, launch)?;
                count += 1;
            }
        }
        Ok(count)
    }

    fn of_task(&self, task: &Task, index: usize) -> Vec<Launch> {
        let rows = self.rows(match task {
            Task::PrepareInput(prepare) => prepare.operand,
            Task::Matmul { operand, .. } => *operand,
            Task::Embed { output, .. } | Task::Attention { output, .. } | Task::Rowwise { output, .. } => *output,
        });
        match task {
            _ if rows == 0 => vec![],
            Task::PrepareInput(prepare) => vec![self.prepare(prepare)],
            Task::Embed { kernel, table, output } => {
                let (table, output) = (self.matrix(table), self.activations(*output));
                vec![kernel.launch(
                    [rows, 1],
                    EmbedArgs { step: self.step(0), chosen: self.workspace.chosen(), table, output },
                )]
            }
            Task::Matmul { kernels, prepare, operand, parts } => {
                let mut args = MatmulArgs { x: self.activations(*operand), ..MatmulArgs::default() };
                args.parts.iter_mut().zip(parts).for_each(|(to, part)| *to = self.part(part));
                match prepare {
                    Some(prepare) if kernels.prepares(rows) => {
                        args.x = self.activations(prepare.input);
                        vec![kernels.launch(args, Some(self.preparation(prepare)), &self.context(index))]
                    }
                    Some(prepare) => vec![self.prepare(prepare), kernels.launch(args, None, &self.context(index + 1))],
                    None => vec![kernels.launch(args, None, &self.context(index))],
                }
            }
            Task::Attention { shape, inputs, rope, scale, page_offset, output } => {
                let (context, [queries, keys, values]) = (self.context(index), inputs.map(|input| self.values(input)));
                let args = AttentionArgs {
                    step: self.step(*shape),
                    queries,
                    keys,
                    values,
                    cache: self.workspace.cache.memory.at(page_offset * self.pages),
                    partials: context.scratch,
                    counters: context.counters,
                    output: self.activations(*output),
                    rope: self.rope(*rope),
                    scale: *scale,
                };
                self.program.attentions[*shape].1.launches(args, &self.work[*shape], &context)
            }
            Task::Rowwise { output, .. } if self.resolve(*output) != *output => vec![],
            Task::Rowwise { kernel, inputs, vector, rope, output } => {
                let args = RowwiseArgs {
                    step: self.step(0),
                    a: self.values(inputs[0]),
                    b: self.values(inputs[inputs.len() - 1]),
                    vector: vector.map(|vector| self.constant(vector.gains)).unwrap_or_default(),
                    output: self.values(*output),
                    rope: self.rope(*rope),
                    width: self.program.buffers[*output].width as i32,
                    head_dim: rope.map_or(0, |rope| rope.head_dim as i32),
                    epsilon: vector.map_or(0.0, |vector| vector.epsilon),
                };
                vec![kernel.launch([rows, 1], args)]
            }
        }
    }

    fn prepare(&self, prepare: &Prepare) -> Launch {
        let x = Activations { values: self.values(prepare.input), ..self.activations(prepare.operand) };
        prepare.kernel.launch([x.rows as usize, 1], PrepareArgs { x, how: self.preparation(prepare) })
    }

    fn choose(&self) -> Launch {
        let (kernel, context, logits) = (self.program.choose, self.context(0), self.activations(self.program.result));
        let args = ChooseArgs {
            step: self.step(0),
            logits: logits.values,
            candidates: context.scratch.offset(0),
            counters: context.counters,
            chosen: self.workspace.chosen(),
            width: logits.width,
        };
        // The shares depend on the width alone, so that a log-probability has the same bits among any number of rows.
        let shares = (logits.width as usize).div_ceil(kernel.threads() * 8).min(CHOICE_SHARES);
        kernel.launch([self.size.outputs, shares], args)
    }

    fn part(&self, part: &PartRef) -> Part {
        Part {
            matrix: self.matrix(&part.matrix),
            bias: part.bias.map(|bias| self.constant(bias)).unwrap_or_default(),
            residual: part.residual.map(|residual| self.values(residual)).unwrap_or_default(),
            output: self.activations(part.output),
            kind: part.kind as i32,
            ..Part::default()
        }
    }

    fn rows(&self, buffer: BufferId) -> usize {
        self.size.of(self.program.buffers[buffer].rows)
    }

    fn resolve(&self, buffer: BufferId) -> BufferId {
        self.program.buffers[buffer].selected_from.filter(|_| self.size.outputs == self.size.rows).unwrap_or(buffer)
    }

    pub(crate) fn values(&self, buffer: BufferId) -> Address<f32> {
        self.workspace.buffer(self.resolve(buffer))
    }

    fn activations(&self, id: BufferId) -> Activations {
        let (buffer, rows) = (&self.program.buffers[id], self.rows(id));
        let empty = Activations { rows: rows as i32, width: buffer.width as i32, ..Activations::default() };
        if buffer.is_operand {
            let operand = self.workspace.buffer(id);
            Activations { operand, scales: operand.offset(buffer.operand_bytes(rows)), ..empty }
        } else {
            Activations { values: self.values(id), ..empty }
        }
    }

    fn matrix(&self, placed: &Placed) -> Matrix {
        placed.tiling.at(self.workspace.matrices.memory.at(placed.offset))
    }

    fn constant<T>(&self, offset: usize) -> Address<T> {
        self.workspace.lasting.memory.at(offset)
    }

    fn preparation(&self, Prepare { norm, gate, .. }: &Prepare) -> Preparation {
        Preparation {
            gate_rows: gate.map(|gate| self.matrix(&gate).longest_rows).unwrap_or_default(),
            gains: norm.map(|norm| self.constant(norm.gains)).unwrap_or_default(),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        }
    }

    fn rope(&self, rope: Option<RopeRef>) -> Rope {
        rope.map(|rope| Rope { turns: self.constant(rope.turns), halves: rope.halves.into() }).unwrap_or_default()
    }

    fn step(&self, attention: usize) -> Address<StepInfo> {
        self.workspace.step().offset(attention * size_of::<StepInfo>())
    }

    fn context(&self, launch: usize) -> Context {
        self.workspace.context(launch)
    }
}
