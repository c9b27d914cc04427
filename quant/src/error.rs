//! Errors of naming a type and of encoding.

use crate::{Scaling, WeightType};

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a type could not be named or weights could not be encoded.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name that no type has.
    #[error("unknown weight type `{0}`; the types are {types}", types = names(|_| true))]
    UnknownType(String),
    /// A type that has no encoder.
    #[error("{0} can be read but not written; use one of {types}", types = names(WeightType::can_encode))]
    NoEncoder(WeightType),
    /// Weights and bytes that are not the same number of whole blocks.
    #[error("{weights} weights do not fill {bytes} bytes with whole {weight_type} blocks")]
    Size {
        /// The type to encode.
        weight_type: WeightType,
        /// The number of weights.
        weights: usize,
        /// The room for their blocks.
        bytes: usize,
    },
    /// A scale or zero point that the type has no place for.
    #[error("{weight_type} cannot hold {scaling}")]
    Scaling {
        /// The type to assemble.
        weight_type: WeightType,
        /// The scale and zero point.
        scaling: Scaling,
    },
    /// A weight that is NaN, infinite or too large for the type.
    #[error("weight {index} is {value:e}, which {weight_type} cannot hold")]
    Range {
        /// The type to encode.
        weight_type: WeightType,
        /// The weight's place.
        index: usize,
        /// The weight.
        value: f32,
    },
}

fn names(wanted: fn(WeightType) -> bool) -> String {
    WeightType::ALL.into_iter().filter(|&each| wanted(each)).map(WeightType::name).collect::<Vec<_>>().join(", ")
}
