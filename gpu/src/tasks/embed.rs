//! Looks up tokens in a tiled matrix.

use std::sync::Arc;

use castiron_graph::{Result, Value, Weight};

use super::Task;
use crate::{
    Launch,
    args::EmbedArgs,
    kernels::Fixed,
    launches::Launches,
    program::{BufferId, Lowering, Placed, decoding_kernel},
};

struct Embed {
    kernel: Fixed,
    table: Placed,
    output: BufferId,
}

impl Lowering<'_> {
    pub(crate) fn embed(&mut self, table: &Arc<Weight>, value: Value) -> Result<()> {
        let table = self.matrix(&[table])?;
        let format = table.tiling.upper;
        let kernel = Fixed::new(decoding_kernel("embed", format, format.decoder), 128, &mut self.kernels);
        let output = self.write(value, false);
        self.push(output, Embed { kernel, table, output });
        Ok(())
    }
}

impl Task for Embed {
    fn launches(&self, step: &Launches, _: usize) -> Vec<Launch> {
        let (table, output) = (step.matrix(&self.table), step.activations(self.output));
        let args = EmbedArgs { step: step.info(0), chosen: step.workspace.chosen(), table, output };
        vec![self.kernel.launch([output.rows as usize, 1], args)]
    }
}
