//! The launches that end a step by choosing its tokens. `choose.cuh` says how.

pub(crate) mod args;
pub(crate) mod rules;

use args::{BINS, Candidate, ChooseArgs, Histogram, Tally, TileSummary};
use castiron_graph::Limits;

use crate::{Kernel, KernelSet, Launch, SPAN_COLUMNS, kernels::Fixed, launches::Launches, offsets::Offsets};

const THREADS: usize = 256;
/// The logits that a block takes at a time.
const TILE_TOKENS: usize = THREADS * 8;
/// The most blocks whose candidates one block joins.
const MOST_SHARES: usize = 128;
/// One to count, one to split a bin for top-k, and one for top-p.
const NARROWING_PASSES: usize = 3;

/// The kernels that choose.
pub(crate) struct Chooser {
    choose: Fixed,
    adjust: Fixed,
    narrow: Fixed,
    draw: Fixed,
}

impl Chooser {
    pub(crate) fn new(set: &mut KernelSet) -> Self {
        let [choose, adjust, narrow, draw] = ["choose", "choose_adjust", "choose_narrow", "choose_draw"].map(|file| {
            Fixed::new(Kernel::new(file).constant("TILE_TOKENS", TILE_TOKENS).constant("BINS", BINS), THREADS, set)
        });
        Self { choose, adjust, narrow, draw }
    }

    /// What the launches need of the scratch memory, for rows of this width.
    pub(crate) fn scratch_bytes(limits: &Limits, width: usize) -> usize {
        Layout::new(limits, width).bytes
    }

    /// The first will have this `index` in the step.
    pub(crate) fn launches(&self, step: &Launches, index: usize, is_shaped: bool) -> Vec<Launch> {
        let (context, logits) = (step.context(index), step.activations(step.program.result));
        let at = Layout::new(step.limits, logits.width as usize);
        let plain = ChooseArgs {
            step: step.info(0),
            logits: logits.values,
            candidates: context.scratch.offset(at.candidates),
            counters: context.counters,
            chosen: step.workspace.chosen(),
            width: logits.width,
            ..ChooseArgs::default()
        };
        let (rows, tiles) = (step.size.outputs, (logits.width as usize).div_ceil(TILE_TOKENS));
        // The shares depend on the width alone, so that a log-probability has the same bits among any number of rows.
        let shares = tiles.min(MOST_SHARES);
        if !is_shaped {
            return vec![self.choose.launch([rows, shares], plain)];
        }
        let args = ChooseArgs {
            rules: step.workspace.rules().offset(0),
            adjusted: context.scratch.offset(at.adjusted),
            summaries: context.scratch.offset(at.summaries),
            tallies: context.scratch.offset(at.tallies),
            histograms: context.scratch.offset(at.histograms),
            ..plain
        };
        // Each block brings a histogram to merge, so there are no more than fill the device. Their number changes no bit.
        let few = [rows, shares.min((4 * context.multiprocessors).div_ceil(rows))];
        // The penalties read the last step's tokens, which choosing overwrites.
        let first = [self.adjust.launch([rows, tiles], args), self.choose.launch([rows, shares], args)];
        let narrowing = (0..NARROWING_PASSES).map(|_| self.narrow.launch(few, args));
        first.into_iter().chain(narrowing).chain([self.draw.launch(few, args)]).collect()
    }
}

/// Offsets in the scratch memory.
struct Layout {
    candidates: usize,
    adjusted: usize,
    summaries: usize,
    tallies: usize,
    histograms: usize,
    bytes: usize,
}

impl Layout {
    fn new(limits: &Limits, width: usize) -> Self {
        let (shaped, mut offsets) = (limits.shaped_outputs(), Offsets::after(0));
        Self {
            candidates: offsets.place(limits.outputs * MOST_SHARES * size_of::<Candidate>()),
            adjusted: offsets.place(shaped * width.next_multiple_of(SPAN_COLUMNS) * size_of::<f32>()),
            summaries: offsets.place(shaped * width.div_ceil(TILE_TOKENS) * size_of::<TileSummary>()),
            tallies: offsets.place(shaped * size_of::<Tally>()),
            histograms: offsets.place(shaped * size_of::<Histogram>()),
            bytes: offsets.end(),
        }
    }
}
