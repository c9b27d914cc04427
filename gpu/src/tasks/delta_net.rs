//! A gated delta net.

use castiron_graph::{self as graph, Limits, Result, Value};

use super::Task;
use crate::{
    Launch,
    delta_net::{Launcher, args::DeltaArgs},
    launches::Launches,
    program::{BufferId, Lowering, NormRef},
};

struct DeltaNet {
    launcher: Launcher,
    /// The mixed rows, the gate, the decay and the strength.
    inputs: [BufferId; 4],
    /// The offsets of the convolution, the rates of decay and their biases.
    constants: [usize; 3],
    norm: NormRef,
    /// The bytes of a slot that earlier tasks hold.
    state_offset: u64,
    output: BufferId,
}

impl Lowering<'_> {
    pub(crate) fn delta_net(&mut self, inputs: [Value; 4], net: &graph::DeltaNet, output: Value) -> Result<()> {
        let constants = &mut self.cargo.constants;
        let task = DeltaNet {
            launcher: Launcher::new(net.shape, self.chooser, &mut self.kernels)?,
            constants: [&net.convolution, &net.decay_rates, &net.decay_biases].map(|vector| constants.vector(vector)),
            norm: constants.norm(&net.norm),
            inputs: inputs.map(|input| self.read(input)),
            state_offset: self.footprint.state,
            // No head knows the range of the whole row, which an operand's guard needs.
            output: self.write(output, false),
        };
        self.footprint.state += (net.shape.state_len() * size_of::<f32>()) as u64;
        self.push(task.output, task);
        Ok(())
    }
}

impl Task for DeltaNet {
    fn launches(&self, step: &Launches, index: usize) -> Vec<Launch> {
        let [mixed, gate, decay, strength] = self.inputs.map(|input| step.values(input));
        let [convolution, decay_rates, decay_biases] = self.constants.map(|offset| step.constant(offset));
        let context = step.context(index);
        let args = DeltaArgs {
            step: step.info(0),
            mixed,
            gate,
            decay,
            strength,
            output: step.values(self.output),
            states: step.states(self.state_offset),
            convolution,
            decay_rates,
            decay_biases,
            gains: step.constant(self.norm.gains),
            counters: context.counters,
            scratch: context.scratch,
            epsilon: self.norm.epsilon,
            first_row: 0,
        };
        self.launcher.launches(args, step.size.rows, step.long_spans)
    }

    fn scratch_bytes(&self, limits: &Limits, _: usize) -> usize {
        self.launcher.scratch_bytes(limits)
    }

    fn counters(&self, limits: &Limits) -> usize {
        self.launcher.counters(limits)
    }
}
