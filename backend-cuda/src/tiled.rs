//! Chooses the patches of `matmul_tiled.cu`, and how blocks share them, by a model of their time.

use castiron_gpu::{Context, Kernel, KernelId, KernelSet, Launch, MatmulShape, args::MatmulArgs, format::Format};
use castiron_graph::WeightType;

use crate::{
    args::{RING_SLOTS, TiledArgs},
    kernels::{COPYING_WARPS, DECLARED_SHARED_BYTES},
    target::Target,
};

const SLAB_ROW_BYTES: usize = 128;
const SLABS_IN_TILE: usize = 4;
/// The most blocks on one patch: a warp watches the flags of the others, one for each lane.
const MOST_SHARERS: usize = 16;

/// The operand that stays in the L2 cache beside the weights and the results.
const BAND_BYTES: usize = 16 << 20;
/// A band with fewer patches of rows would read the weights too often.
const FEWEST_BAND_ROWS: usize = 4;

/// The shape of a worker's share of the result.
#[derive(Clone, Copy, Debug)]
struct Patch {
    /// In a cluster.
    blocks: usize,
    /// For each block.
    warps: usize,
    /// For each warp.
    strips: usize,
    rows: usize,
    /// Of warps. Two take patches in turn.
    teams: usize,
}

const fn patch(warps: usize, strips: usize, rows: usize) -> Patch {
    Patch { blocks: 1, warps, strips, rows, teams: 1 }
}

const fn paired(patch: Patch) -> Patch {
    Patch { blocks: 2, ..patch }
}

const WGMMA_PATCHES: &[Patch] = &[
    patch(8, 1, 32),
    patch(8, 2, 32),
    patch(8, 1, 64),
    paired(patch(8, 1, 128)),
    paired(patch(8, 1, 192)),
    paired(patch(8, 1, 256)),
];
/// Groups of experts come in fewer sizes.
const GROUPED_WGMMA_PATCHES: &[Patch] =
    &[patch(8, 2, 32), patch(8, 2, 64), paired(patch(8, 1, 128)), paired(patch(8, 1, 256))];
const MMA_PATCHES: &[Patch] = &[patch(8, 1, 32), patch(8, 1, 64), patch(8, 2, 64)];
/// One team writes its results while the other multiplies. But a lone team leaves gaps between its products, which cost
/// more than that saves in rows of over [`MOST_TILES_IN_TURNS`].
const PATCH_IN_TURNS: Patch = Patch { teams: 2, ..paired(patch(8, 2, 128)) };
const MOST_TILES_IN_TURNS: usize = 4;
/// Its sums leave no registers for a format whose slots have more bytes.
const WIDEST_SLOT_IN_TURNS: usize = 44;
/// For wide formats in little shared memory.
const SMALLEST_PATCH: Patch = patch(4, 1, 32);

impl Patch {
    fn block_strips(self) -> usize {
        self.warps / self.teams * self.strips
    }

    /// The measure of its work: strips times rows for each warp, if all the teams shared it.
    fn sums(self) -> usize {
        self.strips * self.rows / self.teams
    }

    fn workers(self, multiprocessors: usize) -> usize {
        (multiprocessors / self.blocks).max(1)
    }

    fn slot_slabs(self) -> usize {
        if self.rows <= 128 && self.teams == 1 { 2 } else { 1 }
    }

    fn operand_slot_bytes(self) -> usize {
        self.slot_slabs() * self.rows * SLAB_ROW_BYTES
    }
}

/// A patch whose rings fit in shared memory.
struct Variant {
    patch: Patch,
    kernel: KernelId,
    rings: Rings,
}

#[derive(Clone, Copy)]
struct Rings {
    operand_slots: usize,
    weight_slots: usize,
    weight_slot_bytes: usize,
}

/// How blocks share the patches.
#[derive(Clone, Copy, Debug)]
struct Schedule {
    whole: usize,
    cut: usize,
    sharers: usize,
}

pub(crate) struct TiledMatmul {
    shape: MatmulShape,
    has_wgmma: bool,
    variants: Vec<Variant>,
}

/// Experts gain nothing from turns, and a gate writes only a quarter of the bytes.
fn suits_turns(shape: &MatmulShape) -> bool {
    let is_narrow = shape.kinds().concat().iter().all(|format| format.own <= WIDEST_SLOT_IN_TURNS);
    shape.routing.is_none() && shape.gate.is_none() && shape.tiles() <= MOST_TILES_IN_TURNS && is_narrow
}

/// The spans in a slot of the weights' ring. Whole tiles of f16 are so large that the operand's copies would wait behind
/// them.
fn slot_spans(target: Target, shape: &MatmulShape, patch: Patch) -> usize {
    let is_f16 = shape.kinds() == [[Format::of(WeightType::F16); 2]];
    if is_f16 && target.has_wgmma && patch.rows > 128 { 1 } else { 2 }
}

/// The slots of the operand's ring and of the weights', which look about as far ahead as each other.
fn rings(target: Target, shape: &MatmulShape, patch: Patch) -> Option<Rings> {
    let spans = slot_spans(target, shape, patch);
    let weight_slot_bytes = patch.block_strips() * shape.tile_bytes() / 2 * spans;
    let room = target.shared_bytes - DECLARED_SHARED_BYTES - shape.table_bytes().next_multiple_of(1 << 10);
    let fits = |&(operands, weights): &(usize, usize)| {
        operands.max(weights) <= RING_SLOTS
            && operands * patch.operand_slot_bytes() + weights * weight_slot_bytes <= room
    };
    // wgmma frees a slot of the operand only after it has begun on the next.
    let fewest = Some(if target.has_wgmma { (3, 2) } else { (2, 1) }).filter(fits);
    let grow = |&(operands, weights): &(usize, usize)| {
        let mut choices = [(operands + 1, weights), (operands, weights + 1)];
        if operands * patch.slot_slabs() >= weights * spans * SLABS_IN_TILE / 2 {
            choices.reverse();
        }
        choices.into_iter().find(fits)
    };
    let (operand_slots, weight_slots) = std::iter::successors(fewest, grow).last()?;
    Some(Rings { operand_slots, weight_slots, weight_slot_bytes })
}

impl TiledMatmul {
    pub(crate) fn new(target: Target, shape: &MatmulShape, set: &mut KernelSet) -> Self {
        let mut variant = |&patch: &Patch| {
            let rings = rings(target, shape, patch)?;
            let cluster = if patch.blocks > 1 { "__cluster_dims__(BLOCKS, 1, 1)" } else { "" };
            let kernel = shape
                .skeleton(Kernel::new("matmul_tiled").line(format_args!("#define KERNEL_ATTRIBUTES {cluster}")))
                .label(format_args!("{}x{}", patch.blocks * patch.block_strips() * 16, patch.rows))
                .constant("TEAMS", patch.teams)
                .constant("BLOCKS", patch.blocks)
                .constant("WARPS", patch.warps)
                .constant("STRIPS", patch.strips)
                .constant("ROWS", patch.rows)
                .constant("SLOT_SLABS", patch.slot_slabs())
                .constant("SLOT_SPANS", slot_spans(target, shape, patch));
            let kernel = if patch.teams > 1 { kernel.label("turns") } else { kernel };
            Some(Variant { patch, kernel: set.add(kernel), rings })
        };
        let patches = match (target.has_wgmma, shape.routing) {
            (true, None) => WGMMA_PATCHES,
            (true, Some(_)) => GROUPED_WGMMA_PATCHES,
            (false, _) => MMA_PATCHES,
        };
        let in_turns = (target.has_wgmma && suits_turns(shape)).then_some(&PATCH_IN_TURNS);
        let mut variants: Vec<_> = patches.iter().chain(in_turns).filter_map(&mut variant).collect();
        if variants.is_empty() {
            variants.extend(variant(&SMALLEST_PATCH));
        }
        Self { shape: shape.clone(), has_wgmma: target.has_wgmma, variants }
    }

    pub(crate) fn scratch_bytes(&self, multiprocessors: usize) -> usize {
        let sums = self.variants.iter().map(|variant| variant.patch.block_strips() * 16 * variant.patch.rows);
        multiprocessors * sums.max().unwrap_or(0) * size_of::<f32>()
    }

    fn units(&self, patch: Patch) -> impl Iterator<Item = usize> {
        self.shape.parts.iter().map(move |part| part.strips.div_ceil(patch.blocks * patch.block_strips()))
    }

    fn schedules(&self, patch: Patch, rows: usize, multiprocessors: usize) -> Vec<Schedule> {
        let patches = self.units(patch).sum::<usize>() * rows.div_ceil(patch.rows);
        let workers = patch.workers(multiprocessors);
        let cut = patches % workers;
        let most = workers.min(cut * self.shape.parts[0].tiles().min(MOST_SHARERS));
        let cuts = (2..=MOST_SHARERS)
            .map(|each| each * cut)
            .chain([most])
            .filter(|sharers| (cut + 1..=most).contains(sharers));
        let uncut = Schedule { whole: patches, cut: 0, sharers: 1 };
        [uncut].into_iter().chain(cuts.map(|sharers| Schedule { whole: patches - cut, cut, sharers })).collect()
    }

    /// The clocks of the slowest block, with constants fitted on Hopper.
    fn clocks(&self, patch: Patch, schedule: Schedule, multiprocessors: usize) -> usize {
        let (tiles, sums) = (self.shape.parts[0].tiles(), patch.sums());
        // wgmma takes operand A from registers no faster for fewer than 64 rows.
        let tile = match patch.rows {
            rows if !self.has_wgmma => patch.strips * (rows * 26 + 500) + rows * 6,
            ..=32 => patch.strips * 900 + 350,
            rows @ ..=64 => patch.strips * rows * 16 + 420,
            _ if patch.teams > 1 => sums * 16 + 400,
            _ => sums * 16 + 200,
        };
        let bytes =
            patch.block_strips() * self.shape.tile_bytes() + SLABS_IN_TILE * patch.rows * SLAB_ROW_BYTES / patch.blocks;
        let tile = tile.max(bytes / 36);
        let epilogue = 2300 + sums * 27;
        // The other team's products hide part of every epilogue but the last.
        let hidden = if patch.teams > 1 { sums * 9 } else { 0 };
        let rounds = schedule.whole.div_ceil(patch.workers(multiprocessors));
        let mut clocks = rounds * (tiles * tile + epilogue - hidden) + if schedule.cut == 0 { hidden } else { 0 };
        if schedule.cut > 0 {
            let unaligned = usize::from(!schedule.sharers.is_multiple_of(schedule.cut));
            let others = schedule.sharers / schedule.cut - 1 + unaligned;
            let join = 3800 + sums * (20 + others * 12) + unaligned * 800;
            clocks += (schedule.cut * tiles).div_ceil(schedule.sharers) * tile + epilogue + join;
        }
        clocks
    }

    /// The quickest variant for a group of `rows` rows, and the clocks that one multiprocessor would take for it.
    fn for_group(&self, rows: usize) -> Option<(&Variant, usize)> {
        let clocks = |patch: Patch| {
            let whole = self.units(patch).next().unwrap_or(1);
            self.clocks(patch, Schedule { whole, cut: 0, sharers: 1 }, patch.blocks) * patch.blocks
        };
        let fitting = self.variants.iter().filter(|variant| variant.patch.rows >= rows);
        fitting.map(|variant| (variant, clocks(variant.patch))).min_by_key(|(_, clocks)| *clocks)
    }

    pub(crate) fn group_clocks(&self, rows: usize) -> Option<usize> {
        // Each group brings weights that are in no cache.
        self.for_group(rows)
            .map(|(_, clocks)| clocks + self.shape.parts[0].strips * self.shape.parts[0].strip_bytes() / 48)
    }

    fn launch_groups(&self, matmul: MatmulArgs, context: &Context) -> Launch {
        let (variant, _) = self.for_group(matmul.problem_rows()).expect("groups have a size that has clocks");
        let units = self.units(variant.patch).max().unwrap_or(1);
        let workers = (units * matmul.groups.most as usize).min(variant.patch.workers(context.multiprocessors));
        self.launch_variant(
            variant,
            workers,
            TiledArgs { matmul, band_patches: units as i32, sharers: 1, ..TiledArgs::default() },
        )
    }

    pub(crate) fn launch(&self, mut matmul: MatmulArgs, context: &Context) -> Launch {
        if self.shape.routing.is_some() {
            return self.launch_groups(matmul, context);
        }
        let (rows, multiprocessors) = (matmul.x.rows as usize, context.multiprocessors);
        let choices = self.variants.iter().flat_map(|variant| {
            self.schedules(variant.patch, rows, multiprocessors).into_iter().map(move |schedule| (variant, schedule))
        });
        let (variant, schedule) = choices
            .min_by_key(|(variant, schedule)| self.clocks(variant.patch, *schedule, multiprocessors))
            .expect("the smallest patch fits in any target's shared memory");
        let patch = variant.patch;
        let (units, row_patches) = (matmul.assign_units(self.units(patch)), rows.div_ceil(patch.rows));
        let patch_bytes = patch.rows * matmul.x.width as usize * size_of::<u16>();
        let bands = row_patches.div_ceil((BAND_BYTES / patch_bytes).max(FEWEST_BAND_ROWS));
        let band_rows = row_patches.div_ceil(bands);
        let args = TiledArgs {
            matmul,
            partial_sums: context.scratch.offset(0),
            flags: context.counters,
            row_patches: row_patches as i32,
            band_rows: band_rows as i32,
            band_patches: (band_rows * units) as i32,
            whole_patches: schedule.whole as i32,
            cut_patches: schedule.cut as i32,
            sharers: schedule.sharers as i32,
            ..TiledArgs::default()
        };
        self.launch_variant(variant, schedule.whole.min(patch.workers(multiprocessors)).max(schedule.sharers), args)
    }

    fn launch_variant(&self, variant: &Variant, workers: usize, args: TiledArgs) -> Launch {
        let (patch, Rings { operand_slots, weight_slots, weight_slot_bytes }) = (variant.patch, variant.rings);
        let args = TiledArgs {
            operand_slots: operand_slots as i32,
            weight_slots: weight_slots as i32,
            weight_slot_bytes: weight_slot_bytes as i32,
            ..args
        };
        Launch {
            shared_bytes: operand_slots * patch.operand_slot_bytes() + weight_slots * weight_slot_bytes,
            ..Launch::new(variant.kernel, [workers * patch.blocks, 1], (patch.warps + COPYING_WARPS) * 32, args)
        }
    }
}
