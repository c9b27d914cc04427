//! The arguments of the kernels around the experts' matmuls.

use super::{Activations, Address, Group, Preparation};

crate::device_structs! {
    /// One of a row's experts.
    struct Pick {
        expert: i32,
        /// The row's place among that expert's rows, and once they are gathered, among all.
        place: i32,
        weight: f32,
    }

    /// For every `experts_*.cu`.
    struct ExpertsArgs {
        /// The rows as f32, and the operand that they are gathered into.
        x: Activations,
        how: Preparation,
        /// The router's rows and the shared expert's, times the norm's gains.
        router: Address<f32>,
        router_bias: Address<f32>,
        expert_scales: Address<f32>,
        scores: Address<f32>,
        /// Null if there is one row, and each kernel picks for itself.
        picks: Address<Pick>,
        /// Each expert's rows.
        counts: Address<u32>,
        groups: Address<Group>,
        group_count: Address<i32>,
        /// What the experts made of the gathered rows.
        products: Address<f32>,
        residual: Address<f32>,
        output: Address<f32>,
        /// Whether each score is four partial sums with no bias yet: see `prepare.cu`.
        split: i32,
        group_rows: i32,
    }
}
