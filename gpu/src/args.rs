//! The structs that the host and the kernels share. Kernels get them from the generated header `args.cuh`.

mod attention;
mod declare;
mod step;

pub use attention::*;
pub use declare::{Address, DeviceType, Pair};
pub use step::*;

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

/// Every shared struct as C++.
pub(crate) fn all_declarations() -> String {
    let own = [declarations(), attention::declarations(), step::declarations(), crate::delta_net::args::declarations()];
    format!("struct StepInfo;\n{}", own.concat())
}
