//! The decoder of each weight type, in `kernels/formats`.

use castiron_quant::{
    WeightType,
    codebook::{self, Grid},
};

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
    /// The bytes that neighbouring slots share.
    pub shared: usize,
    /// The slots that share them.
    pub sharers: usize,
    /// Shared memory for its look-up tables.
    pub table_bytes: usize,
}

impl Format {
    /// The format in which a type lies on the device.
    pub fn of(weight_type: WeightType) -> Self {
        use WeightType::*;
        let (file, runs, own, shared, table_bytes) = match weight_type {
            F32 | F16 | BF16 => ("float.cuh", 1, 64, 0, 0),
            F8_E4M3 => ("small_float.cuh", 1, 32, 0, 0),
            MXFP4 => ("small_float.cuh", 1, 17, 0, 0),
            NVFP4 => ("small_float.cuh", 1, 18, 0, 0),
            Q1_0 => ("linear.cuh", 1, 4, 2, 0),
            Q2_0 => ("linear.cuh", 1, 8, 2, 0),
            Q4_0 => ("linear.cuh", 1, 18, 0, 0),
            Q4_1 => ("linear.cuh", 1, 20, 0, 0),
            Q5_0 => ("linear.cuh", 1, 22, 0, 0),
            Q5_1 => ("linear.cuh", 1, 24, 0, 0),
            Q8_0 => ("linear.cuh", 1, 34, 0, 0),
            TQ2_0 => ("linear.cuh", 2, 16, 2, 0),
            TQ1_0 => ("base_three.cuh", 2, 13, 2, 0),
            Q2_K => ("k_quants.cuh", 2, 20, 4, 0),
            Q3_K => ("k_quants.cuh", 2, 27, 2, 0),
            Q4_K => ("k_quants.cuh", 2, 35, 4, 0),
            Q5_K => ("k_quants.cuh", 2, 43, 4, 0),
            Q6_K => ("k_quants.cuh", 2, 52, 2, 0),
            IQ1_S => ("ternary_grids.cuh", 2, 12, 2, 8192),
            IQ1_M => ("ternary_grids.cuh", 2, 13, 4, 8192),
            IQ2_XXS => ("signed_grids.cuh", 2, 16, 2, 1024),
            IQ2_XS => ("signed_grids.cuh", 2, 18, 2, 2048),
            IQ2_S => ("signed_grids.cuh", 2, 20, 2, 4096),
            IQ3_XXS => ("signed_grids.cuh", 2, 24, 2, 1024),
            IQ3_S => ("signed_grids.cuh", 2, 27, 2, 2048),
            IQ4_NL => ("levels.cuh", 1, 18, 0, 0),
            IQ4_XS => ("levels.cuh", 2, 33, 4, 0),
            U4_G32 => ("grouped.cuh", 1, 20, 0, 0),
            U4_G128 => ("grouped.cuh", 1, 16, 4, 0),
            U8_G32 => ("grouped.cuh", 1, 36, 0, 0),
            U8_G128 => ("grouped.cuh", 1, 32, 4, 0),
            F8_G32 => ("grouped.cuh", 1, 34, 0, 0),
            F8_G128 => ("grouped.cuh", 1, 32, 2, 0),
        };
        let decoder = if matches!(weight_type, F32 | BF16) { F16 } else { weight_type }.name();
        let sharers = if weight_type == Q2_0 { 2 } else { 4 };
        Self { decoder, file, runs, own, shared, sharers, table_bytes }
    }

    /// The source that makes the decoder available to a kernel.
    pub fn include(self) -> String {
        let Self { decoder, file, runs, own, shared, sharers, table_bytes } = self;
        let sizes =
            [("RUNS", runs), ("OWN", own), ("SHARED", shared), ("SHARERS", sharers), ("TABLE_BYTES", table_bytes)];
        let agree = sizes.map(|(name, size)| format!("{decoder}::{name} == {size}")).join(" && ");
        format!("#include \"formats/{file}\"\nstatic_assert({agree});")
    }

    /// The size of 8 rows of a tile that has `runs` runs in each.
    pub fn half_tile_bytes(self, runs: usize) -> usize {
        let packet =
            |slots: usize| (8 * (slots * self.own + slots.div_ceil(self.sharers) * self.shared)).next_multiple_of(16);
        if self.runs == 2 { packet(4) } else { packet(runs.min(4)) + packet(runs.saturating_sub(4)) }
    }
}

/// The generated header `codebooks.cuh`, which has a struct for each code book.
pub fn codebooks() -> String {
    let books = [
        book("IQ4", &codebook::IQ4, ""),
        grid("IQ1", codebook::IQ1),
        grid("IQ2_XXS", codebook::IQ2_XXS),
        grid("IQ2_XS", codebook::IQ2_XS),
        grid("IQ2_S", codebook::IQ2_S),
        grid("IQ3_XXS", codebook::IQ3_XXS),
        grid("IQ3_S", codebook::IQ3_S),
    ];
    format!("#pragma once\n#include \"scalars.cuh\"\nnamespace codebook {{\n{}}}\n", books.concat())
}

fn book(name: &str, levels: &[i8], members: &str) -> String {
    format!(
        "struct {name} {{\n\
         static HOST_DEVICE constexpr int level(int i) {{ constexpr int LEVELS[] = {{{}}}; return LEVELS[i]; }}\n\
         {members}}};\n",
        list(levels)
    )
}

/// The points are local to a function, so that a kernel carries only the grids that it reads.
fn grid<const WIDTH: usize>(name: &str, grid: Grid<WIDTH>) -> String {
    let members = format!(
        "static constexpr int INDEX_BITS = {};\n\
         static DEVICE u32 packed(int i) {{ static const u16 POINTS[] = {{{}}}; return POINTS[i]; }}\n",
        grid.packed.len().ilog2(),
        list(grid.packed)
    );
    book(name, grid.levels, &members)
}

fn list(numbers: &[impl ToString]) -> String {
    numbers.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}
