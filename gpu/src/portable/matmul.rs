//! Lays out launches of `matmul_portable_rows.cu` and `matmul_portable_tiled.cu`.

use castiron_graph::EXACT_ROWS;

use super::Portable;
use crate::{
    Context, Kernel, KernelSet, Launch, MatmulKernels, MatmulShape, Routing,
    args::{MatmulArgs, Preparation},
    kernels::Fixed,
};

/// Strips in a patch of the tiled kernel.
const TILED_STRIPS: usize = 8;

/// A kernel, and the rows and strips of each of its blocks.
#[derive(Clone, Copy)]
struct Variant {
    kernel: Fixed,
    rows: usize,
    strips: usize,
}

struct Matmul {
    one_row: Variant,
    few_rows: Variant,
    short: Variant,
    tall: Variant,
    strips: usize,
}

impl Portable {
    /// See [`Kernels::matmul`](crate::Kernels::matmul).
    pub fn matmul(shape: &MatmulShape, set: &mut KernelSet) -> Box<dyn MatmulKernels> {
        let mut variant = |file, rows: usize, strips, groups: usize| {
            let kernel = shape.skeleton(Kernel::new(file)).label(rows).constant("ROWS", rows);
            Variant { kernel: Fixed::new(kernel, groups * 32, set), rows, strips }
        };
        // With several decoders' tables, the largest blocks would pass 48 KB of shared memory.
        let (most_groups, most_rows) = if shape.table_bytes() > 8 << 10 { (4, 64) } else { (8, 128) };
        let groups = shape.tiles().next_power_of_two().clamp(2, most_groups);
        let [one_row, few_rows] = [1, 4].map(|rows| variant("matmul_portable_rows", rows, 1, groups));
        let [short, tall] =
            [32, most_rows].map(|rows| variant("matmul_portable_tiled", rows, TILED_STRIPS, TILED_STRIPS));
        Box::new(Matmul { one_row, few_rows, short, tall, strips: shape.parts.iter().map(|part| part.strips).sum() })
    }
}

impl MatmulKernels for Matmul {
    /// In proportion to decoding a tile, which costs about as much as 32 rows on a matrix unit.
    fn group_clocks(&self, rows: usize) -> Option<usize> {
        let fits = rows <= self.tall.rows;
        fits.then(|| if rows <= Routing::FEWEST_GROUP_ROWS { 48 } else { 48 + self.tiled(rows, usize::MAX).rows })
    }

    fn launch(&self, mut args: MatmulArgs, _: Option<Preparation>, context: &Context) -> Launch {
        let (rows, groups) = (args.problem_rows(), args.groups.most as usize);
        let variant = match rows {
            1 => self.one_row,
            ..=EXACT_ROWS => self.few_rows,
            _ => {
                let patches = groups.max(1) * self.strips.div_ceil(TILED_STRIPS) * rows.div_ceil(self.tall.rows);
                self.tiled(rows, 2 * patches / context.multiprocessors)
            }
        };
        let units = args.parts.map(|part| (part.matrix.strips as usize).div_ceil(variant.strips));
        let (total, row_patches) = (args.assign_units(units), rows.div_ceil(variant.rows));
        let most_units = units.into_iter().max().unwrap_or(0);
        variant
            .kernel
            .launch(if groups > 0 { [groups * row_patches, most_units] } else { [total * row_patches, 1] }, args)
    }
}

impl Matmul {
    /// Tall patches need rows, and enough of them for half of the device.
    fn tiled(&self, rows: usize, halves_filled: usize) -> Variant {
        if rows > 2 * self.short.rows && halves_filled > 0 { self.tall } else { self.short }
    }
}
