//! `castiron perplexity`

use std::path::PathBuf;

use castiron_bench::perplexity::{self, Suite};

use crate::{
    Result,
    loading::{self, LoadArgs, MODEL_HELP},
    terminal, text_file,
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// The text, which is read in chunks of one context
    file: PathBuf,
    /// The most chunks to read [default: all]
    #[arg(long, value_name = "N")]
    chunks: Option<usize>,
    /// Rows in a step, with one result for each; up to 16 run on a GPU's decode kernels [default: as for prompts]
    #[arg(long, value_name = "N,..", value_delimiter = ',')]
    batch: Vec<usize>,
    /// Add the KL divergence from exact arithmetic on the same weights, which runs on the CPU and is slow
    #[arg(long)]
    reference: bool,
    /// Print one JSON object for each result
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
}

pub fn main(args: Args) -> Result {
    let text = text_file::read_up_to(&args.file, text_file::MAX_COLLECTION_BYTES)?;
    let context = args.load.context.unwrap_or(512);
    let suite = Suite { context, chunks: args.chunks, batches: args.batch, reference: args.reference };
    let model = loading::load(&args.model, &suite.options(args.load.options()))?;
    let bar = terminal::bar("{pos}/{len} chunks, {eta} left");
    let results =
        perplexity::run(&model, &text, &suite, &|done, total| terminal::advance(&bar, "reading", done, total));
    drop(bar);
    results?.into_iter().for_each(terminal::rows(args.json));
    Ok(())
}
