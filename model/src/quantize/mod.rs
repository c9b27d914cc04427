//! Quantizing float models, at load or to a new file.

mod encoded;
mod file;
mod importance;
mod recipe;

pub(crate) use file::QuantizedFile;
pub(crate) use recipe::Recipe;
pub use recipe::mix_named;
