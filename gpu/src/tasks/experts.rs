//! A mixture of experts.

use castiron_graph::{Error, Experts, Result, Value};

use crate::program::Lowering;

impl Lowering<'_> {
    pub(crate) fn experts(&mut self, _input: Value, _experts: &Experts, _output: Value) -> Result<()> {
        Err(Error::Unsupported("a GPU has no experts".into()))
    }
}
