//! Sums a value over the ranks.

use std::sync::Arc;

use castiron_graph::{Collective, Result, Value};

use super::{HostWork, Task};
use crate::{
    launches::Launches,
    program::{BufferId, Lowering},
};

struct AllReduce {
    ranks: Arc<dyn Collective>,
    input: BufferId,
    output: BufferId,
}

impl Lowering<'_> {
    pub(crate) fn all_reduce(&mut self, input: Value, ranks: &Arc<dyn Collective>, output: Value) {
        let task = AllReduce { ranks: ranks.clone(), input: self.read(input), output: self.write(output, false) };
        self.push(task.output, task);
    }
}

impl Task for AllReduce {
    fn host_work(&self) -> Option<&dyn HostWork> {
        Some(self)
    }
}

impl HostWork for AllReduce {
    fn run(&self, step: &Launches) -> Result<()> {
        let (from, to) = (step.values(self.input).raw(), step.values(self.output).raw());
        // SAFETY: both buffers hold the step's padded rows.
        unsafe { self.ranks.sum_on_device(step.stream.raw(), from, to, step.padded_len(self.output)) }
    }
}
