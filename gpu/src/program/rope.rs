//! A rotary embedding as kernels take it.

use std::f64::consts::TAU;

use castiron_graph::{Pairing, Rope};

use super::Constants;
use crate::{args, launches::Launches};

/// A rotary embedding, by the offset of its turns among the constants.
#[derive(Clone, Copy)]
pub(crate) struct RopeRef {
    turns: usize,
    halves: bool,
    pub(crate) head_dim: usize,
}

impl Constants {
    pub(crate) fn rope(&mut self, rope: &Rope) -> RopeRef {
        let fixed_point = |radians: &f64| ((radians / TAU).rem_euclid(1.0) * 2f64.powi(64)) as u64;
        let turns: Vec<u64> = rope.frequencies.iter().map(fixed_point).collect();
        let turns = self.place(rope.frequencies.as_ptr().addr(), &turns);
        RopeRef { turns, halves: rope.pairing == Pairing::Halves, head_dim: rope.head_dim }
    }
}

impl RopeRef {
    pub(crate) fn at(self, step: &Launches) -> args::Rope {
        args::Rope { turns: step.constant(self.turns), halves: self.halves.into() }
    }
}
