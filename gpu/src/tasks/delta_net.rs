//! A gated delta net.

use castiron_graph::{DeltaNet, Error, Result, Value};

use crate::program::Lowering;

impl Lowering<'_> {
    pub(crate) fn delta_net(&mut self, _inputs: [Value; 4], net: &DeltaNet, _output: Value) -> Result<()> {
        self.chooser.delta_net(net.shape, &mut self.kernels)?;
        Err(Error::Unsupported("a GPU has no delta net".into()))
    }
}
