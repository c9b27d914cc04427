//! The ops that fusion left on their own, each of which works a row at a time.

use castiron_graph::{Error, Op, Result, Value};

use super::{THREADS, Task};
use crate::{
    Kernel, Launch,
    args::RowwiseArgs,
    kernels::Fixed,
    launches::Launches,
    program::{BufferId, Lowering, NormRef, RopeRef},
};

struct Rowwise {
    kernel: Fixed,
    inputs: Vec<BufferId>,
    /// A norm's gains, or a bias.
    vector: Option<NormRef>,
    rope: Option<RopeRef>,
    output: BufferId,
}

impl Lowering<'_> {
    pub(crate) fn rowwise(&mut self, value: Value) -> Result<()> {
        let (op, constants) = (&self.graph.node(value).op, &mut self.cargo.constants);
        let (name, vector, rope): (String, Option<NormRef>, Option<RopeRef>) = match op {
            Op::RmsNorm(_, norm) => ("RmsNorm".into(), Some(constants.norm(norm)), None),
            Op::Bias(_, bias) => ("Bias".into(), Some(NormRef { gains: constants.vector(bias), epsilon: 0.0 }), None),
            Op::Add(..) => ("Add".into(), None, None),
            Op::Mul(..) => ("Mul".into(), None, None),
            Op::Activate(_, activation) => (format!("Activate<{activation:?}>"), None, None),
            Op::Softmax(_) => ("Softmax".into(), None, None),
            Op::Rope(_, rope) => ("Rotate".into(), None, Some(constants.rope(rope))),
            Op::SelectOutputs(_) => ("SelectOutputs".into(), None, None),
            _ => return Err(Error::Unsupported("a GPU lacks one of the graph's ops".into())),
        };
        let kernel = Kernel::new("rowwise").label(name.replace(['<', '>'], "")).line(format_args!("#define OP {name}"));
        let kernel = Fixed::new(kernel, THREADS, &mut self.kernels);
        let inputs: Vec<_> = op.inputs().into_iter().map(|input| self.read(input)).collect();
        let output = self.write(value, false);
        self.buffers[output].selected_from = matches!(op, Op::SelectOutputs(_)).then(|| inputs[0]);
        self.push(output, Rowwise { kernel, inputs, vector, rope, output });
        Ok(())
    }
}

impl Task for Rowwise {
    fn launches(&self, step: &Launches, _: usize) -> Vec<Launch> {
        if step.resolve(self.output) != self.output {
            return vec![];
        }
        let output = step.activations(self.output);
        let args = RowwiseArgs {
            step: step.info(0),
            a: step.values(self.inputs[0]),
            b: step.values(self.inputs[self.inputs.len() - 1]),
            vector: self.vector.map(|vector| step.constant(vector.gains)).unwrap_or_default(),
            output: output.values,
            rope: self.rope.map(|rope| rope.at(step)).unwrap_or_default(),
            width: output.width,
            head_dim: self.rope.map_or(0, |rope| rope.head_dim as i32),
            epsilon: self.vector.map_or(0.0, |vector| vector.epsilon),
        };
        vec![self.kernel.launch([output.rows as usize, 1], args)]
    }
}
