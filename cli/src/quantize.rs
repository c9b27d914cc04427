//! `castiron quantize`

use std::{num::NonZeroUsize, path::PathBuf};

use castiron::WeightType;
use indicatif::BinaryBytes;

use crate::{
    Result,
    loading::{self, MODEL_HELP},
    terminal,
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// The GGUF file to write, which must not exist
    out: PathBuf,
    /// Q8_0, Q6_K, Q5_K_M, Q4_K_M, Q4_0 or IQ4_XS
    #[arg(long = "type", value_name = "TYPE", value_parser = castiron::mix_named)]
    mix: WeightType,
    /// CPU threads [default: one for each logical core]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

pub fn main(Args { model, out, mix, threads }: Args) -> Result {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.map_or(0, Into::into)).build()?;
    let bytes = pool.install(|| castiron::quantize(&model, &out, mix, loading::progress()))?;
    terminal::note(format_args!("wrote {}: {}", out.display(), BinaryBytes(bytes)));
    Ok(())
}
