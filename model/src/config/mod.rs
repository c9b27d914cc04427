//! A model's hyperparameters, in one form for both formats.

mod folder;
mod gguf;
mod rope;

use castiron_graph::Attention;
pub(crate) use rope::RopeConfig;

use crate::{Error, Result, source::Source};

/// Far above any real model's, so that a damaged file cannot ask for a vast table of frequencies.
const MAX_HEAD_DIM: usize = 4096;

pub(crate) struct Config {
    pub layers: usize,
    /// The width of the residual stream.
    pub width: usize,
    pub feed_forward_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub norm_epsilon: f32,
    pub rope: RopeConfig,
    pub trained_context: usize,
    pub vocabulary_size: usize,
    /// Whether the embedding serves as the output head when the model stores none.
    pub tied: bool,
}

impl Config {
    /// Fails on any setting that would change the result and is not implemented.
    pub fn read(source: &Source, architecture: &str) -> Result<Self> {
        let config = match source {
            Source::Gguf(file) => gguf::read(file, architecture)?,
            Source::Folder(folder) => folder::read(&folder.config)?,
        };
        let Self { heads, kv_heads, head_dim, .. } = config;
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::malformed(source.path(), format!("{heads} heads cannot share {kv_heads} key heads")));
        }
        if !(2..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(2) {
            return Err(Error::unsupported(source.path(), format!("a head size of {head_dim}")));
        }
        Ok(config)
    }

    pub fn attention(&self) -> Attention {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        Attention::new(heads, kv_heads, head_dim)
    }
}
