//! Chooses the kernels of a delta net.

use castiron_gpu::{
    KernelSet,
    delta_net::{self, DeltaKernels},
};
use castiron_graph::{DeltaShape, Result};

use crate::target::Target;

pub(crate) fn kernels(_target: Target, shape: DeltaShape, set: &mut KernelSet) -> Result<Box<dyn DeltaKernels>> {
    delta_net::portable(shape, set)
}
