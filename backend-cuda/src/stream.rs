//! Lays out launches of `matmul_stream.cu`, which takes up to [`EXACT_ROWS`] rows.

use castiron_gpu::{
    Context, Kernel, KernelId, KernelSet, Launch, MatmulShape, Routing, TILE_COLUMNS,
    args::{Address, MatmulArgs, Preparation},
};
use castiron_graph::EXACT_ROWS;

use crate::{
    args::{RING_SLOTS, StreamArgs},
    kernels::{COPYING_WARPS, DECLARED_SHARED_BYTES},
    target::Target,
};

/// Warps that multiply. Two blocks with more would not have the registers.
const WARPS: usize = 8;
/// One row needs fewer registers, and on Hopper the warps that copy give theirs away.
const ONE_ROW_WARPS: usize = 12;
/// The longest row of f32 that a block can hold in registers while it makes the operand.
const MOST_PREPARED_TILES: usize = 32;
/// Enough weights on their way to each SM to keep memory busy.
const BYTES_IN_FLIGHT: usize = 36 << 10;
const OPERAND_TILE_BYTES: usize = TILE_COLUMNS * size_of::<u16>();
/// A warp's sums for 8 rows.
const SUMS_BYTES: usize = 16 * 8 * size_of::<f32>();

/// The grid of warps.
#[derive(Clone, Copy, Debug)]
struct Lanes {
    strips: usize,
    tiles: usize,
}

impl Lanes {
    fn warps(self) -> usize {
        self.strips * self.tiles
    }

    fn sums_bytes(self, rows: usize) -> usize {
        (self.tiles - 1) * self.strips * rows.div_ceil(8) * SUMS_BYTES
    }

    /// The clocks that a block needs to decode its share. Less leaves more to catch up with after each wait.
    fn clocks(self, strips: usize, tiles: usize, streams_operand: bool) -> usize {
        // An SM has four schedulers. Each tile lane brings more operand, and joining them takes a barrier.
        let round = 170 + self.warps().div_ceil(4) * 290 + if streams_operand { self.tiles * 40 } else { 0 };
        strips.div_ceil(self.strips) * (tiles.div_ceil(self.tiles) * round + if self.tiles > 1 { 500 } else { 100 })
    }
}

pub(crate) struct StreamMatmul {
    shape: MatmulShape,
    /// For up to 8 rows, and for up to 16 unless they come in groups.
    kernels: [KernelId; 2],
    /// For one row of f32, with its warps.
    preparing: Option<(KernelId, usize)>,
    /// Dynamic shared memory for a block that has its SM to itself, and for one that leaves room for the next launch.
    whole_bytes: usize,
    half_bytes: usize,
}

impl StreamMatmul {
    pub(crate) fn new(target: Target, shape: &MatmulShape, set: &mut KernelSet) -> Self {
        let mut add = |warps: usize, groups: usize, held: usize| {
            let kernel = shape.skeleton(Kernel::new("matmul_stream")).label(if held > 0 { 1 } else { groups * 8 });
            set.add(kernel.constant("WARPS", warps).constant("ROW_GROUPS", groups).constant("HELD", held))
        };
        let warps = if target.has_wgmma { ONE_ROW_WARPS } else { WARPS };
        let (tiles, declared) = (shape.tiles(), DECLARED_SHARED_BYTES + shape.table_bytes());
        let half =
            if target.starts_early() { target.half_shared_bytes(shape.may_prepare) } else { target.shared_bytes };
        Self {
            shape: shape.clone(),
            kernels: [add(WARPS, 1, 0), add(WARPS, if shape.routing.is_some() { 1 } else { 2 }, 0)],
            preparing: (shape.may_prepare && tiles <= MOST_PREPARED_TILES)
                .then(|| (add(warps, 1, tiles.div_ceil(warps)), warps)),
            whole_bytes: target.shared_bytes - declared,
            half_bytes: half - declared,
        }
    }

    pub(crate) fn prepares(&self) -> bool {
        self.preparing.is_some()
    }

    /// The clocks of one multiprocessor for a group, which memory bounds.
    pub(crate) fn group_clocks(&self) -> usize {
        let part = &self.shape.parts[0];
        part.strips * part.tiles() * (part.tile_bytes() / 12).max(130)
    }

    /// Shares the SMs among the parts, so that the block with the most bytes has as few as it can.
    fn blocks(&self, multiprocessors: usize) -> Vec<usize> {
        let parts = &self.shape.parts;
        let mut blocks = vec![1; parts.len()];
        for _ in parts.len()..multiprocessors {
            let open = parts.iter().zip(&mut blocks).filter(|(part, blocks)| **blocks < part.strips);
            let Some((_, blocks)) =
                open.max_by_key(|(part, blocks)| part.strips.div_ceil(**blocks) * part.tile_bytes())
            else {
                break;
            };
            *blocks += 1;
        }
        blocks
    }

    /// The quickest grid with these tile lanes that fits, for blocks of up to `strips` strips, and its clocks.
    fn best_lanes(&self, strips: usize, tile_lanes: usize, prepares: bool) -> Option<(usize, Lanes)> {
        let (tile_bytes, tiles) = (self.shape.tile_bytes(), self.shape.tiles());
        let warps = self.preparing.filter(|_| prepares).map_or(WARPS, |(_, warps)| warps);
        let fits = |lanes: &Lanes| {
            let weights = lanes.warps() * tile_bytes;
            if prepares {
                // Fewer slots do if they hold most of a block's weights.
                let slots = if strips * tiles <= 4 * lanes.warps() { 2 } else { 3 };
                return lanes.sums_bytes(1) + tiles * OPERAND_TILE_BYTES + slots * weights <= self.half_bytes;
            }
            let widest = lanes.sums_bytes(EXACT_ROWS) + 2 * (weights + lanes.tiles * EXACT_ROWS * OPERAND_TILE_BYTES);
            3 * weights <= self.half_bytes && widest <= self.whole_bytes
        };
        let all = (1..=warps / tile_lanes).map(|strips| Lanes { strips, tiles: tile_lanes });
        all.filter(fits).map(|lanes| (lanes.clocks(strips, tiles, !prepares), lanes)).min_by_key(|(clocks, _)| *clocks)
    }

    /// The tile lanes set the order of each sum, so one number of them serves all rows. One row counts double.
    fn lanes(&self, [strips_of_one, strips_of_several]: [usize; 2], alone: bool, prepares: bool) -> Lanes {
        let choices = (1..=WARPS).filter_map(|tile_lanes| {
            let one = self.best_lanes(strips_of_one, tile_lanes, self.prepares())?;
            let several = self.best_lanes(strips_of_several, tile_lanes, false)?;
            let clocks = 2 * one.0 + several.0 * strips_of_one / strips_of_several;
            Some((clocks, if prepares || (alone && !self.prepares()) { one.1 } else { several.1 }))
        });
        choices.min_by_key(|(clocks, _)| *clocks).map_or(Lanes { strips: 1, tiles: 1 }, |(_, lanes)| lanes)
    }

    /// The blocks of a launch, and their grid of warps.
    fn divide(&self, matmul: &mut MatmulArgs, prepares: bool, multiprocessors: usize) -> (usize, Lanes) {
        let alone = matmul.x.rows == 1;
        if let Some(slots) = self.shape.routing.map(Routing::slots) {
            let strips = matmul.groups.most_strips as usize;
            let of_one = strips.div_ceil((multiprocessors / slots).max(1));
            return (multiprocessors, self.lanes([of_one, strips], alone, prepares));
        }
        let blocks = self.blocks(multiprocessors);
        let strips = self.shape.parts.iter().zip(&blocks).map(|(part, blocks)| part.strips.div_ceil(*blocks));
        let lanes = self.lanes([strips.max().unwrap_or(1); 2], alone, prepares);
        (matmul.assign_units(blocks), lanes)
    }

    pub(crate) fn launch(&self, mut matmul: MatmulArgs, prepare: Option<Preparation>, context: &Context) -> Launch {
        let (rows, preparing) = (matmul.problem_rows(), self.preparing.filter(|_| prepare.is_some()));
        let (blocks, lanes) = self.divide(&mut matmul, preparing.is_some(), context.multiprocessors);
        // Once it has had to wait for the previous launch, that one's signal is stale.
        let waits = self.shape.routing.is_some() && matmul.groups.known_early == 0;

        let (resident_bytes, operand_slot_bytes) = match preparing {
            Some(_) => (self.shape.tiles() * OPERAND_TILE_BYTES, 0),
            None => (0, lanes.tiles * rows * OPERAND_TILE_BYTES),
        };
        let (operand_offset, weight_slot_bytes) = (lanes.sums_bytes(rows), lanes.warps() * self.shape.tile_bytes());
        let slots_in =
            |bytes: usize| (bytes - operand_offset - resident_bytes) / (weight_slot_bytes + operand_slot_bytes);
        let shared_bytes = if slots_in(self.half_bytes) >= 2 { self.half_bytes } else { self.whole_bytes };
        let slots = slots_in(shared_bytes).min(RING_SLOTS);

        let args = StreamArgs {
            matmul,
            how: prepare.unwrap_or_default(),
            loading: context.signals,
            previous_loading: if waits { Address::default() } else { context.previous_signals },
            group_passes: (matmul.groups.most_strips as usize).div_ceil(lanes.strips) as i32,
            strip_lanes: lanes.strips as i32,
            tile_lanes: lanes.tiles as i32,
            slots: slots as i32,
            slots_in_flight: BYTES_IN_FLIGHT.div_ceil(weight_slot_bytes).max(2).min(slots) as i32,
            ring_offset: (operand_offset + resident_bytes) as i32,
            slot_bytes: (weight_slot_bytes + operand_slot_bytes) as i32,
            operand_offset: if preparing.is_some() { operand_offset } else { weight_slot_bytes } as i32,
        };
        let (kernel, warps) = preparing.unwrap_or((self.kernels[(rows - 1) / 8], WARPS));
        Launch { shared_bytes, ..Launch::new(kernel, [blocks, 1], (warps + COPYING_WARPS) * 32, args) }
    }
}
