//! The structs that the host and the kernels share. Kernels get them from the generated header `args.cuh`.

mod declare;

pub use declare::{Address, DeviceType, Pair};

/// The most matrices in one matmul launch.
pub const MOST_PARTS: usize = 4;

crate::device_structs! {
    /// What a row of an operand stands for.
    #[repr(align(8))]
    struct RowScale {
        /// The true row is the operand's times this.
        factor: f32,
        /// If a gate reads the operand, a power of two under which f16 holds all its results for this row.
        gate_gain: f32,
    }

    /// A value of the graph, as f32 rows or as a matmul's operand: see `operand.cuh`. What it lacks is null.
    struct Activations {
        values: Address<f32>,
        operand: Address<u8>,
        scales: Address<RowScale>,
        rows: i32,
        width: i32,
    }

    /// How f32 rows become an operand.
    struct Preparation {
        /// The `longest_rows` of the gate that reads it, if one does.
        gate_rows: Address<Pair>,
        /// Those of an RMS norm, if there is one.
        gains: Address<f32>,
        epsilon: f32,
    }

    /// A rotary embedding, or none if the turns are null.
    struct Rope {
        /// For each pair, its turns per position times 2^64.
        turns: Address<u64>,
        /// Whether a pair's elements are half a head apart.
        halves: i32,
    }

    /// A tiled matrix: see `tile.cuh`.
    struct Matrix {
        tiles: Address<u8>,
        /// For each line of each strip, what its upper and lower decoded weights are to be multiplied by.
        factors: Address<Pair>,
        /// The greatest Euclidean length among the upper rows, and among the lower.
        longest_rows: Address<Pair>,
        strips: i32,
        tile_bytes: u32,
        last_tile: i32,
        last_tile_bytes: u32,
    }

    /// One matrix of a launch, with its epilogue.
    struct Part {
        matrix: Matrix,
        bias: Address<f32>,
        residual: Address<f32>,
        output: Activations,
        /// Its index in the kernel's `Kinds`.
        kind: i32,
        /// Its range among the units into which the skeleton divides the launch.
        first_unit: i32,
        units: i32,
    }

    /// What every matmul skeleton takes.
    struct MatmulArgs {
        x: Activations,
        parts: [Part; MOST_PARTS],
    }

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
    }

    /// One output of a step.
    struct OutputInfo {
        seed: u64,
        temperature: f32,
        position: u32,
        row: i32,
    }

    /// Some of the positions that a span of one row attends to.
    struct Split {
        row: i32,
        position: i32,
        first_page: i32,
        start: i32,
        end: i32,
        /// Its place among the row's splits, their number, and the place of the first among the step's.
        index: i32,
        count: i32,
        first_of_row: i32,
    }

    /// Some queries of a longer span. They count a key head's query heads within each of the span's rows.
    struct QueryBlock {
        /// The span's first row, and that row's position.
        row: i32,
        position: i32,
        first_page: i32,
        first_query: i32,
        end_query: i32,
    }

    /// A chosen token.
    struct Choice {
        token: u32,
        logprob: f32,
    }

    /// A step. There is one for each shape of attention, and they differ in their splits and query blocks alone.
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

    /// For every attention kernel.
    struct AttentionArgs {
        step: Address<StepInfo>,
        queries: Address<f32>,
        keys: Address<f32>,
        values: Address<f32>,
        cache: Address<u8>,
        partials: Address<u8>,
        counters: Address<u32>,
        output: Activations,
        rope: Rope,
        scale: f32,
    }

    /// For `repack.cu`.
    struct RepackArgs {
        /// `rows` rows of the file, the first of which belongs to `first_strip`.
        source: Address<u8>,
        matrix: Matrix,
        first_strip: i32,
        rows: i32,
        columns: i32,
        /// If set, the rows all go to one `half` of the strips.
        gated: i32,
        half: i32,
        scale: f32,
    }

    /// For `embed.cu`.
    struct EmbedArgs {
        step: Address<StepInfo>,
        chosen: Address<u32>,
        table: Matrix,
        output: Activations,
    }

    /// For `prepare.cu`.
    struct PrepareArgs {
        x: Activations,
        how: Preparation,
    }

    /// For `rowwise.cu`. Each op reads the fields that it needs.
    struct RowwiseArgs {
        step: Address<StepInfo>,
        a: Address<f32>,
        b: Address<f32>,
        vector: Address<f32>,
        output: Address<f32>,
        rope: Rope,
        width: i32,
        head_dim: i32,
        epsilon: f32,
    }

    /// The best token of some logits, and their softmax's denominator as `total * exp(peak)`.
    struct Candidate {
        score: f32,
        token: u32,
        logit: f32,
        peak: f32,
        total: f32,
    }

    /// For `choose.cu`.
    struct ChooseArgs {
        step: Address<StepInfo>,
        logits: Address<f32>,
        candidates: Address<Candidate>,
        counters: Address<u32>,
        chosen: Address<u32>,
        width: i32,
    }

    /// For `copy.cu`.
    struct CopyArgs {
        to: Address<u8>,
        from: Address<u8>,
        /// Of 16 bytes.
        chunks: u64,
        only_read: i32,
    }
}
