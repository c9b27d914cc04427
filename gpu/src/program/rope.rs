//! A rotary embedding as kernels take it.

use std::{f64::consts::TAU, fmt};

use castiron_graph::{Pairing, Rope};

use super::Constants;
use crate::{args, launches::Launches};

/// What a rotary embedding sets of a kernel's text. The default turns nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct RopeShape {
    turned_pairs: usize,
    split_pairs: usize,
    has_gain: bool,
    has_long: bool,
}

impl RopeShape {
    pub(crate) fn of(rope: &Rope) -> Self {
        let turned_pairs = rope.frequencies.len();
        let split_pairs = if rope.pairing == Pairing::Halves { turned_pairs } else { 0 };
        Self { turned_pairs, split_pairs, has_gain: rope.gain != 1.0, has_long: rope.long.is_some() }
    }

    /// One that pairs the same elements, and turns none.
    pub(crate) fn still(self) -> Self {
        Self { split_pairs: self.split_pairs, ..Self::default() }
    }
}

/// Its type in `rope.cuh`.
impl fmt::Display for RopeShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { turned_pairs, split_pairs, has_gain, has_long } = self;
        write!(f, "Rotary<{turned_pairs}, {split_pairs}, {has_gain}, {has_long}>")
    }
}

/// A rotary embedding, by the offsets of its usual and its long turns among the constants.
#[derive(Clone, Copy)]
pub(crate) struct RopeRef {
    turns: [usize; 2],
    gain: f32,
}

impl Constants {
    pub(crate) fn rope(&mut self, rope: &Rope) -> RopeRef {
        let fixed_point = |radians: &f64| ((radians / TAU).rem_euclid(1.0) * 2f64.powi(64)) as u64;
        let turns = [false, true].map(|long| {
            let frequencies = rope.frequencies_for(long);
            self.place(frequencies.as_ptr().addr(), &frequencies.iter().map(fixed_point).collect::<Vec<_>>())
        });
        RopeRef { turns, gain: rope.gain }
    }
}

impl RopeRef {
    pub(crate) fn at(self, step: &Launches) -> args::Rope {
        let [turns, long_turns] = self.turns.map(|offset| step.constant(offset));
        args::Rope { turns, long_turns, gain: self.gain }
    }
}
