//! The block formats of GGUF weights: their layouts, reference decoders and encoders.
//!
//! ```
//! use castiron_quant::WeightType;
//!
//! let weight_type: WeightType = "q8_0".parse()?;
//! let weights: Vec<f32> = (0..64).map(|i| (i as f32).sin()).collect();
//!
//! let mut blocks = vec![0; weight_type.row_bytes(weights.len()).unwrap()];
//! weight_type.encode(&weights, &mut blocks)?;
//!
//! let mut decoded = [0.0; 64];
//! weight_type.decode(&blocks, &mut decoded);
//! assert!(weights.iter().zip(decoded).all(|(weight, decoded)| (weight - decoded).abs() < 0.005));
//! # Ok::<(), castiron_quant::Error>(())
//! ```

mod assemble;
pub mod codebook;
mod decode;
mod encode;
mod error;
mod formats;
mod random;
mod weight_type;

pub use assemble::Scaling;
pub use encode::Columns;
pub use error::{Error, Result};
pub use weight_type::WeightType;
