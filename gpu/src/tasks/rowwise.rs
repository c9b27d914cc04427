//! The ops that fusion left on their own, each of which works a row at a time.

use castiron_graph::{Error, Op, Result, Value};

use super::{THREADS, Task};
use crate::{
    Kernel, Launch,
    args::RowwiseArgs,
    kernels::Fixed,
    launches::Launches,
    program::{BufferId, Lowering, RopeRef, RopeShape},
};

/// The columns that a block takes at a time, where they do not depend on each other.
const BLOCK_COLUMNS: usize = 4 * THREADS;
/// The most blocks that share a row.
const MOST_SHARES: usize = 1024;

struct Rowwise {
    kernel: Fixed,
    /// Blocks for each row.
    shares: usize,
    inputs: Vec<BufferId>,
    parameters: Parameters,
    output: BufferId,
}

/// See [`RowwiseArgs`].
#[derive(Default)]
struct Parameters {
    vector: Option<usize>,
    rope: Option<RopeRef>,
    run: usize,
    number: f32,
}

impl Lowering<'_> {
    pub(crate) fn rowwise(&mut self, value: Value) -> Result<()> {
        let (node, constants, none) = (self.graph.node(value), &mut self.cargo.constants, Parameters::default());
        let mut shares = node.width.div_ceil(BLOCK_COLUMNS);
        let (op, parameters): (String, _) = match &node.op {
            Op::RmsNorm(_, norm) => {
                let (run, vector) = (norm.gains.len(), Some(constants.vector(&norm.gains)));
                let lanes = if run <= BLOCK_COLUMNS { 32 } else { THREADS };
                shares = (node.width / run).div_ceil(THREADS / lanes);
                (format!("RmsNorm<{lanes}>"), Parameters { vector, run, number: norm.epsilon, ..none })
            }
            Op::Softmax(_) => {
                shares = 1;
                ("Softmax".into(), none)
            }
            Op::Bias(_, bias) => ("Bias".into(), Parameters { vector: Some(constants.vector(bias)), ..none }),
            Op::Add(..) => ("Add".into(), none),
            Op::Mul(..) => ("Mul".into(), none),
            Op::Activate(_, activation) => (format!("Activate<{activation:?}>"), none),
            &Op::Scale(_, number) => ("Scale".into(), Parameters { number, ..none }),
            &Op::SoftCap(_, number) => ("SoftCap".into(), Parameters { number, ..none }),
            Op::Columns(_, columns) => {
                let vector = Some(constants.place(columns.as_ptr().addr(), columns));
                ("Columns".into(), Parameters { vector, ..none })
            }
            Op::Rope(_, rope) => {
                let parameters = Parameters { rope: Some(constants.rope(rope)), run: rope.head_dim, ..none };
                (format!("Rotate<{}>", RopeShape::of(rope)), parameters)
            }
            Op::SelectOutputs(_) => ("SelectOutputs".into(), none),
            _ => return Err(Error::Unsupported("a GPU lacks one of the graph's ops".into())),
        };
        let label = op.replace(|letter: char| !letter.is_alphanumeric(), "");
        let kernel = Kernel::new("rowwise").label(label).line(format_args!("#define OP {op}"));
        let kernel = Fixed::new(kernel, THREADS, &mut self.kernels);
        let inputs: Vec<_> = node.op.inputs().into_iter().map(|input| self.read(input)).collect();
        let output = self.write(value, false);
        self.buffers[output].selected_from = matches!(node.op, Op::SelectOutputs(_)).then(|| inputs[0]);
        self.push(output, Rowwise { kernel, shares: shares.min(MOST_SHARES), inputs, parameters, output });
        Ok(())
    }
}

impl Task for Rowwise {
    fn launches(&self, step: &Launches, _: usize) -> Vec<Launch> {
        if step.resolve(self.output) != self.output {
            return vec![];
        }
        let (input, output) = (step.activations(self.inputs[0]), step.activations(self.output));
        let Parameters { vector, rope, run, number } = self.parameters;
        let args = RowwiseArgs {
            step: step.info(0),
            a: input.values,
            b: step.values(self.inputs[self.inputs.len() - 1]),
            vector: vector.map(|vector| step.constant(vector)).unwrap_or_default(),
            output: output.values,
            rope: rope.map(|rope| rope.at(step)).unwrap_or_default(),
            width: output.width,
            input_width: input.width,
            run: run as i32,
            number,
        };
        vec![self.kernel.launch([output.rows as usize, self.shares], args)]
    }
}
