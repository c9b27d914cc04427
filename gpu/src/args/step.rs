//! The description of a step.

use super::{Address, QueryBlock, Split};

crate::device_structs! {
    /// One row of a step. Rows that only fill up a recorded step are all zeros.
    struct RowInfo {
        /// A token, or if `chosen` an index among the last step's choices.
        token: u32,
        chosen: u32,
        position: i32,
        /// Where its sequence's pages start in the step's list.
        first_page: i32,
        /// The rows of its span.
        span_rows: i32,
        /// Whether RoPE takes its long frequencies.
        is_long: i32,
        /// Its span's slots of recurrent state.
        read_state: u32,
        write_state: u32,
        /// The rows from this one on that a delta net takes in turn, as in decoding. Zero for any but the first of them.
        chain: i32,
    }

    /// One output of a step.
    struct OutputInfo {
        seed: u64,
        temperature: f32,
        position: u32,
        row: i32,
    }

    /// A chosen token.
    struct Choice {
        token: u32,
        logprob: f32,
    }

    /// A step. There is one for each shape of attention, and they differ in their pages, splits and query blocks.
    struct StepInfo {
        rows: Address<RowInfo>,
        outputs: Address<OutputInfo>,
        pages: Address<u32>,
        splits: Address<Split>,
        query_blocks: Address<QueryBlock>,
        /// In host memory.
        choices: Address<Choice>,
        /// In host memory: set if the cache cannot hold a value.
        out_of_range: Address<u32>,
        split_count: i32,
    }
}
