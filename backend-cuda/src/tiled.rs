//! Chooses the patches of `matmul_tiled.cu`, and how blocks share them, by a model of their time.

use castiron_gpu::{Context, KernelId, KernelSet, Launch, MatmulShape, args::MatmulArgs};

use crate::{
    args::{RING_SLOTS, TiledArgs},
    kernels::DECLARED_SHARED_BYTES,
    target::Target,
    tune,
};

const SLAB_ROW_BYTES: usize = 128;
const SLABS_IN_TILE: usize = 4;
/// Warps beside those that multiply. Registers move between whole warpgroups.
const COPYING_WARPS: usize = 4;
/// The most blocks on one patch: a warp watches the flags of the others, one for each lane.
const MOST_SHARERS: usize = 16;

/// The shape of a block's share of the result.
#[derive(Clone, Copy, Debug)]
struct Patch {
    warps: usize,
    /// For each warp.
    strips: usize,
    rows: usize,
}

const fn patch(warps: usize, strips: usize, rows: usize) -> Patch {
    Patch { warps, strips, rows }
}

const WGMMA_PATCHES: &[Patch] =
    &[patch(8, 1, 32), patch(8, 1, 64), patch(8, 1, 128), patch(8, 1, 192), patch(8, 1, 256), patch(8, 2, 32)];
const MMA_PATCHES: &[Patch] = &[patch(8, 1, 32), patch(8, 1, 64), patch(8, 2, 64)];
/// For wide formats in little shared memory.
const SMALLEST_PATCH: Patch = patch(4, 1, 64);

impl Patch {
    fn all_strips(self) -> usize {
        self.warps * self.strips
    }

    fn slot_slabs(self) -> usize {
        if self.rows <= 128 { 2 } else { 1 }
    }

    fn operand_slot_bytes(self) -> usize {
        self.slot_slabs() * self.rows * SLAB_ROW_BYTES
    }
}

/// A patch whose rings fit in shared memory.
struct Variant {
    patch: Patch,
    kernel: KernelId,
    operand_slots: usize,
    weight_slots: usize,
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

/// The slots of the operand's ring and of the weights', which look about as far ahead as each other.
fn rings(target: Target, shape: &MatmulShape, patch: Patch) -> Option<(usize, usize)> {
    let room = target.shared_bytes - DECLARED_SHARED_BYTES - shape.table_bytes().next_multiple_of(1 << 10);
    let fits = |&(operands, weights): &(usize, usize)| {
        operands.max(weights) <= RING_SLOTS
            && operands * patch.operand_slot_bytes() + weights * patch.all_strips() * shape.tile_bytes() <= room
    };
    // wgmma frees a slot of the operand only after it has begun on the next.
    let fewest = Some(if target.has_wgmma { (3, 2) } else { (2, 1) }).filter(fits);
    let grow = |&(operands, weights): &(usize, usize)| {
        let mut choices = [(operands + 1, weights), (operands, weights + 1)];
        if operands * patch.slot_slabs() >= weights * SLABS_IN_TILE {
            choices.reverse();
        }
        choices.into_iter().find(fits)
    };
    std::iter::successors(fewest, grow).last()
}

impl TiledMatmul {
    pub(crate) fn new(target: Target, shape: &MatmulShape, set: &mut KernelSet) -> Self {
        let mut variant = |&patch: &Patch| {
            let (operand_slots, weight_slots) = rings(target, shape, patch)?;
            let kernel = shape
                .skeleton("matmul_tiled")
                .label(format_args!("{}x{}", patch.all_strips() * 16, patch.rows))
                .constant("WARPS", patch.warps)
                .constant("STRIPS", patch.strips)
                .constant("ROWS", patch.rows)
                .constant("SLOT_SLABS", patch.slot_slabs());
            Some(Variant { patch, kernel: set.add(kernel), operand_slots, weight_slots })
        };
        let patches = if target.has_wgmma { WGMMA_PATCHES } else { MMA_PATCHES };
        let mut variants: Vec<_> = patches.iter().filter_map(&mut variant).collect();
        if variants.is_empty() {
            variants.extend(variant(&SMALLEST_PATCH));
        }
        Self { shape: shape.clone(), has_wgmma: target.has_wgmma, variants }
    }

    pub(crate) fn scratch_bytes(&self, multiprocessors: usize) -> usize {
        let sums = self.variants.iter().map(|variant| variant.patch.all_strips() * 16 * variant.patch.rows);
        multiprocessors * sums.max().unwrap_or(0) * size_of::<f32>()
    }

    fn units(&self, patch: Patch) -> impl Iterator<Item = usize> {
        self.shape.parts.iter().map(move |part| part.strips.div_ceil(patch.all_strips()))
    }

    fn schedules(&self, patch: Patch, rows: usize, multiprocessors: usize) -> Vec<Schedule> {
        let patches = self.units(patch).sum::<usize>() * rows.div_ceil(patch.rows);
        let cut = patches % multiprocessors;
        let most = multiprocessors.min(cut * self.shape.parts[0].tiles().min(MOST_SHARERS));
        let cuts = (2..=MOST_SHARERS)
            .map(|each| each * cut)
            .chain([most])
            .filter(|sharers| (cut + 1..=most).contains(sharers));
        let uncut = Schedule { whole: patches, cut: 0, sharers: 1 };
        [uncut].into_iter().chain(cuts.map(|sharers| Schedule { whole: patches - cut, cut, sharers })).collect()
    }

    /// The clocks of the slowest block, with constants fitted on Hopper.
    fn clocks(&self, patch: Patch, schedule: Schedule, multiprocessors: usize) -> usize {
        let (tiles, sums) = (self.shape.parts[0].tiles(), patch.strips * patch.rows);
        // wgmma takes operand A from registers no faster for fewer than 64 rows.
        let tile = match patch.rows {
            rows if !self.has_wgmma => patch.strips * (rows * 26 + 500) + rows * 6,
            ..=32 => patch.strips * 900 + 350,
            rows @ ..=64 => patch.strips * rows * 16 + 420,
            rows => patch.strips * rows * 16 + 200,
        };
        let epilogue = 2300 + sums * 27;
        let mut clocks = schedule.whole.div_ceil(multiprocessors) * (tiles * tile + epilogue);
        if schedule.cut > 0 {
            let unaligned = usize::from(!schedule.sharers.is_multiple_of(schedule.cut));
            let others = schedule.sharers / schedule.cut - 1 + unaligned;
            let join = 3800 + sums * (20 + others * 12) + unaligned * 800;
            clocks += (schedule.cut * tiles).div_ceil(schedule.sharers) * tile + epilogue + join;
        }
        clocks
    }

    pub(crate) fn launch(&self, mut matmul: MatmulArgs, context: &Context) -> Launch {
        let (rows, multiprocessors) = (matmul.x.rows as usize, context.multiprocessors);
        let (forced, sharing) = (tune("TUNE_PATCH", 99), tune("TUNE_SHARE", 0));
        let choices =
            self.variants.iter().enumerate().filter(|(i, _)| forced == 99 || *i == forced).flat_map(|(_, variant)| {
                let mut all = self.schedules(variant.patch, rows, multiprocessors);
                match sharing {
                    1 => all.truncate(1),
                    2 => all = vec![all[all.len() - 1]],
                    3 => all = vec![all[all.len().saturating_sub(2)]],
                    _ => {}
                }
                all.into_iter().map(move |schedule| (variant, schedule))
            });
        let (variant, schedule) = choices
            .min_by_key(|(variant, schedule)| self.clocks(variant.patch, *schedule, multiprocessors))
            .expect("the smallest patch fits in any target's shared memory");
        let patch = variant.patch;
        matmul.assign_units(self.units(patch));
        let weight_slot_bytes = patch.all_strips() * self.shape.tile_bytes();
        let args = TiledArgs {
            matmul,
            partial_sums: context.scratch.offset(0),
            flags: context.counters,
            row_patches: rows.div_ceil(patch.rows) as i32,
            whole_patches: schedule.whole as i32,
            cut_patches: schedule.cut as i32,
            sharers: schedule.sharers as i32,
            operand_slots: variant.operand_slots as i32,
            weight_slots: variant.weight_slots as i32,
            weight_slot_bytes: weight_slot_bytes as i32,
        };
        let blocks = schedule.whole.min(multiprocessors).max(schedule.sharers);
        Launch {
            shared_bytes: variant.operand_slots * patch.operand_slot_bytes() + variant.weight_slots * weight_slot_bytes,
            ..Launch::new(variant.kernel, [blocks, 1], (patch.warps + COPYING_WARPS) * 32, args)
        }
    }
}
