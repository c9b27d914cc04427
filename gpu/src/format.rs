//! The decoder of each weight type, in `kernels/formats`.

use castiron_graph::WeightType;

/// What the host knows of a decoder. Kernels assert that the sizes are the decoder's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    /// The struct that decodes it. The one that packs it has the weight type's name.
    pub decoder: &'static str,
    /// The header of both, in `kernels/formats`.
    pub file: &'static str,
    /// Runs in a slot.
    pub runs: usize,
    /// A slot's own bytes.
    pub own: usize,
    /// The bytes that four slots share.
    pub shared: usize,
    /// Shared memory for its look-up tables.
    pub table_bytes: usize,
}

impl Format {
    /// The format in which a type lies on the device.
    pub fn of(weight_type: WeightType) -> Option<Self> {
        use WeightType::*;
        let (file, runs, own, shared) = match weight_type {
            F32 | F16 | BF16 => ("float.cuh", 1, 64, 0),
            Q4_0 => ("linear.cuh", 1, 18, 0),
            Q5_0 => ("linear.cuh", 1, 22, 0),
            Q8_0 => ("linear.cuh", 1, 34, 0),
            Q4_K => ("k_quants.cuh", 2, 35, 4),
            Q5_K => ("k_quants.cuh", 2, 43, 4),
            Q6_K => ("k_quants.cuh", 2, 52, 2),
            _ => return None,
        };
        let decoder = if matches!(weight_type, F32 | BF16) { F16 } else { weight_type }.name();
        Some(Self { decoder, file, runs, own, shared, table_bytes: 0 })
    }

    /// The source that makes the decoder available to a kernel.
    pub fn include(self) -> String {
        let Self { decoder, file, runs, own, shared, .. } = self;
        format!(
            "#include \"formats/{file}\"\n\
             static_assert({decoder}::RUNS == {runs} && {decoder}::OWN == {own} && {decoder}::SHARED == {shared});"
        )
    }

    /// The size of 8 rows of a tile that has `runs` runs in each.
    pub fn half_tile_bytes(self, runs: usize) -> usize {
        let packet = |slots: usize| if slots == 0 { 0 } else { (8 * (slots * self.own + self.shared)).next_multiple_of(16) };
        if self.runs == 2 { packet(4) } else { packet(runs.min(4)) + packet(runs.saturating_sub(4)) }
    }
}

/// The generated header `codebooks.cuh`.
pub fn codebooks() -> String {
    "#pragma once\n#include \"scalars.cuh\"\n".into()
}
