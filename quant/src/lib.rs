//! Block formats: their layout, reference decoders and encoders.

mod weight_type;

pub use weight_type::WeightType;
