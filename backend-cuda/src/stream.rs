//! Lays out launches of `matmul_stream.cu`.

use castiron_gpu::{
    Context, Kernel, KernelId, KernelSet, Launch, MatmulShape, TILE_COLUMNS,
    args::{MatmulArgs, Preparation},
};

use crate::{
    args::{RING_SLOTS, StreamArgs},
    kernels::DECLARED_SHARED_BYTES,
    target::Target,
};

/// The most rows that it takes.
pub(crate) const MOST_ROWS: usize = 16;
/// Warps that multiply. Two blocks with more would not have the registers.
const WARPS: usize = 8;
/// The most tiles of an f32 row that a warp holds while it makes the operand.
const MOST_HELD: usize = 4;
/// Enough weights on their way to each SM to keep memory busy.
const BYTES_IN_FLIGHT: usize = 28 << 10;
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
    fn clocks(self, strips: usize, tiles: usize) -> usize {
        // An SM has four schedulers, and one warp alone cannot keep its own busy. Each tile lane brings more operand.
        let round = (self.warps().div_ceil(4) * 230).max(350) + self.tiles * 40;
        strips.div_ceil(self.strips) * (tiles.div_ceil(self.tiles) * round + if self.tiles > 1 { 500 } else { 100 })
    }
}

pub(crate) struct StreamMatmul {
    shape: MatmulShape,
    /// For up to 8 rows, and for up to 16.
    kernels: [KernelId; 2],
    preparing: Option<KernelId>,
    /// Dynamic shared memory for a block that has its SM to itself, and for one that leaves room for the next launch.
    whole_bytes: usize,
    half_bytes: usize,
}

impl StreamMatmul {
    pub(crate) fn new(target: Target, shape: &MatmulShape, set: &mut KernelSet) -> Self {
        let mut add = |groups: usize, held: usize| {
            let kernel = shape.skeleton(Kernel::new("matmul_stream")).label(if held > 0 { 1 } else { groups * 8 });
            set.add(kernel.constant("WARPS", WARPS).constant("ROW_GROUPS", groups).constant("HELD", held))
        };
        let (held, declared) = (shape.parts[0].tiles().div_ceil(WARPS), DECLARED_SHARED_BYTES + shape.table_bytes());
        let half =
            if target.starts_early() { target.half_shared_bytes(shape.may_prepare) } else { target.shared_bytes };
        Self {
            shape: shape.clone(),
            kernels: [add(1, 0), add(2, 0)],
            preparing: (shape.may_prepare && held <= MOST_HELD).then(|| add(1, held)),
            whole_bytes: target.shared_bytes - declared,
            half_bytes: half - declared,
        }
    }

    pub(crate) fn prepares(&self) -> bool {
        self.preparing.is_some()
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

    /// The grid for blocks of up to `strips` strips. It sets the order of each sum, so the rows play no part in it.
    fn lanes(&self, strips: usize) -> Lanes {
        let (tile_bytes, tiles) = (self.shape.tile_bytes(), self.shape.parts[0].tiles());
        let fits = |lanes: &Lanes| {
            let weights = lanes.warps() * tile_bytes;
            let widest = lanes.sums_bytes(MOST_ROWS) + 2 * (weights + lanes.tiles * MOST_ROWS * OPERAND_TILE_BYTES);
            3 * weights + tiles.min(WARPS * MOST_HELD) * OPERAND_TILE_BYTES <= self.half_bytes
                && widest <= self.whole_bytes
        };
        let all = (1..=WARPS).flat_map(|strips| (1..=WARPS / strips).map(move |tiles| Lanes { strips, tiles }));
        all.filter(fits)
            .min_by_key(|lanes| (lanes.clocks(strips, tiles), lanes.warps()))
            .unwrap_or(Lanes { strips: 1, tiles: 1 })
    }

    pub(crate) fn launch(&self, mut matmul: MatmulArgs, prepare: Option<Preparation>, context: &Context) -> Launch {
        let (rows, blocks) = (matmul.x.rows as usize, self.blocks(context.multiprocessors));
        let strips = self.shape.parts.iter().zip(&blocks).map(|(part, blocks)| part.strips.div_ceil(*blocks));
        let lanes = self.lanes(strips.max().unwrap_or(1));
        let blocks = matmul.assign_units(blocks);

        let preparing = self.preparing.filter(|_| prepare.is_some());
        let (resident_bytes, operand_slot_bytes) = match preparing {
            Some(_) => (self.shape.parts[0].tiles() * OPERAND_TILE_BYTES, 0),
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
            previous_loading: context.previous_signals,
            strip_lanes: lanes.strips as i32,
            tile_lanes: lanes.tiles as i32,
            slots: slots as i32,
            slots_in_flight: BYTES_IN_FLIGHT.div_ceil(weight_slot_bytes).max(2).min(slots) as i32,
            ring_offset: (operand_offset + resident_bytes) as i32,
            slot_bytes: (weight_slot_bytes + operand_slot_bytes) as i32,
            operand_offset: if preparing.is_some() { operand_offset } else { weight_slot_bytes } as i32,
        };
        let kernel = preparing.unwrap_or(self.kernels[(rows - 1) / 8]);
        Launch { shared_bytes, ..Launch::new(kernel, [blocks, 1], (WARPS + 4) * 32, args) }
    }
}
