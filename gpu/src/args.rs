//! The structs that the host and the kernels share. Kernels get them from the generated header `args.cuh`.

mod attention;
mod declare;
mod experts;
mod step;

pub use attention::*;
pub use declare::{Address, DeviceType, Pair};
pub use experts::*;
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
        /// The most that its biases add to the gate's product, and to the up matrix's.
        gate_offsets: [f32; 2],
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
        /// A number for each output, or for a gate a pair: its own and its up matrix's.
        bias: Address<f32>,
        residual: Address<f32>,
        output: Activations,
        /// Its index in the kernel's `Kinds`.
        kind: i32,
        /// Its range among the units into which the skeleton divides the launch.
        first_unit: i32,
        units: i32,
        /// For a stack of experts: the length of its rows, and the distance from one expert's matrix to the next.
        columns: i32,
        expert_bytes: u64,
    }

    /// Rows that meet one expert. They are an operand of their own, which starts at an even row of the launch's.
    #[repr(align(16))]
    struct Group {
        expert: i32,
        first_row: i32,
        rows: i32,
    }

    /// The groups of a launch over experts: see `problem.cuh`.
    struct Groups {
        list: Address<Group>,
        count: Address<i32>,
        /// If set there is no list but one row, whose experts the launch picks by these scores.
        scores: Address<f32>,
        /// Whether all that was final before the previous launch began.
        known_early: i32,
        /// Bounds on the count, on a group's rows and on a part's strips.
        most: i32,
        most_rows: i32,
        most_strips: i32,
        /// The distance between rows of the result.
        output_row_bytes: u32,
    }

    /// What every matmul skeleton takes.
    struct MatmulArgs {
        x: Activations,
        parts: [Part; MOST_PARTS],
        groups: Groups,
    }

    /// Rows of a matrix on their way into tiles.
    struct Piece {
        /// `rows` rows of the file, the first of which belongs to `first_strip`.
        source: Address<u8>,
        /// If set, the rows are first gathered from here, where `lanes` of them are interleaved.
        sets: Address<u8>,
        /// For each byte of a row, its place in a set's first row, under two bits of the logarithm of its unit's size.
        places: Address<u32>,
        matrix: Matrix,
        lanes: i32,
        first_strip: i32,
        rows: i32,
        columns: i32,
        /// If set, the rows all go to one `half` of the strips.
        gated: i32,
        half: i32,
        scale: f32,
    }

    /// For `repack.cu`.
    struct RepackArgs {
        /// One for each row of the grid.
        pieces: Address<Piece>,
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
    let own = [
        declarations(),
        attention::declarations(),
        step::declarations(),
        crate::choice::args::declarations(),
        experts::declarations(),
        crate::delta_net::args::declarations(),
    ];
    format!("struct StepInfo;\n{}", own.concat())
}
