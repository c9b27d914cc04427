//! What the kernels that choose a token take. See `choose.cuh`.

use castiron_graph::MOST_LIKELIEST;

use crate::args::{Address, Choice, DeviceType, StepInfo};

/// The values of a digit of a depth.
pub(super) const BINS: usize = 2048;

/// A count for each of [`BINS`]. The host only sizes it.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Bins([u32; BINS]);

impl Default for Bins {
    fn default() -> Self {
        Self([0; BINS])
    }
}

impl DeviceType for Bins {
    fn name() -> String {
        u32::name()
    }

    fn field(name: &str) -> String {
        <[u32; BINS]>::field(name)
    }
}

crate::device_structs! {
    /// A token with its score, logit or bias.
    #[repr(align(8))]
    struct Scored {
        score: f32,
        token: u32,
    }

    /// A token that is penalized, and the times that it was generated.
    #[repr(align(8))]
    struct Seen {
        token: u32,
        times: i32,
    }

    /// The best token of some logits, and their softmax's denominator as `total * exp(peak)`.
    struct Candidate {
        best: Scored,
        logit: f32,
        peak: f32,
        total: f32,
    }

    /// The `Shaping` of one output, or all zeros.
    struct Rules {
        /// Null if every token is allowed.
        mask: Address<u32>,
        biases: Address<Scored>,
        seen: Address<Seen>,
        /// In host memory.
        likeliest: Address<Choice>,
        is_shaped: i32,
        bias_count: i32,
        seen_count: i32,
        /// The rows, from this output's back, whose tokens count as generated once more.
        fresh_rows: i32,
        repetition: f32,
        presence: f32,
        frequency: f32,
        top_k: f32,
        top_p: f32,
        /// `-ln(min_p)`.
        min_p_nats: f32,
        likeliest_count: i32,
    }

    /// What one block of `choose_adjust.cu` found.
    struct TileSummary {
        likeliest: [Scored; MOST_LIKELIEST],
        peak: f32,
    }

    /// What the kernels pass on about a shaped row.
    struct Tally {
        unshaped: Candidate,
        likeliest: [Scored; MOST_LIKELIEST],
        /// The largest adjusted logit.
        peak: f32,
        /// The greatest depth that is kept so far.
        deepest: u32,
        stage: i32,
        /// The bin to split, and how many of its tokens or how much of its probability is wanted.
        split_bin: u32,
        lacking: f32,
    }

    /// A row's tokens by their depth.
    struct Histogram {
        /// By the first digit, with the sums of their second.
        counts: Bins,
        digit_sums: Bins,
        /// Those of one bin, by the second digit.
        split: Bins,
    }

    /// For every `choose*.cu`. From `rules` on, all is null in a step with no shaping.
    struct ChooseArgs {
        step: Address<StepInfo>,
        logits: Address<f32>,
        candidates: Address<Candidate>,
        counters: Address<u32>,
        chosen: Address<u32>,
        width: i32,
        rules: Address<Rules>,
        adjusted: Address<f32>,
        summaries: Address<TileSummary>,
        tallies: Address<Tally>,
        histograms: Address<Histogram>,
    }
}
