//! `castiron bench`

use std::{num::NonZeroUsize, path::PathBuf};

use castiron::{CacheType, Device, Options, Settings, WeightType};
use castiron_bench::{Meter, attention, matmul, text, throughput};

use crate::{
    Result,
    loading::{self, DeviceArgs, LoadArgs, MODEL_HELP},
    sampling::SamplingArgs,
    terminal, text_file,
};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    op: Option<Op>,
    #[arg(required = true, help = MODEL_HELP)]
    model: Option<PathBuf>,
    /// Lengths of prompts to read; 0 leaves them out
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "512,4096")]
    prompt: Vec<usize>,
    /// Tokens for each sequence to generate; 0 leaves that out
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "128")]
    generate: Vec<usize>,
    /// Tokens in the cache before each test
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "0")]
    depth: Vec<usize>,
    /// Sequences that generate together
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1")]
    sequences: Vec<usize>,
    /// The most prompt tokens in a step [default: 2048 on a GPU, or 4096 with experts; 512 on the CPU, or 192 for a small model]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    #[command(flatten)]
    timing: TimingArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    load: LoadArgs,
}

#[derive(clap::Subcommand)]
enum Op {
    /// Time real requests, each streaming its text to a thread of its own
    Text {
        #[arg(help = MODEL_HELP)]
        model: PathBuf,
        /// Threads that ask at once
        #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1,8,32,128")]
        readers: Vec<usize>,
        /// The most tokens in each reply
        #[arg(long, value_name = "N", default_value = "128")]
        generate: NonZeroUsize,
        /// Ask for a passage to be edited, and not for an essay
        #[arg(long)]
        edit: bool,
        /// Ask what this file says
        #[arg(long, value_name = "FILE", conflicts_with = "edit")]
        prompt_file: Option<PathBuf>,
        /// Whether to speculate; off,on times both
        #[arg(long, value_name = "off|on,..", value_delimiter = ',', default_value = "off")]
        #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
        speculate: Vec<bool>,
        #[command(flatten)]
        timing: TimingArgs,
        #[command(flatten)]
        sampling: SamplingArgs,
        #[command(flatten)]
        load: Box<LoadArgs>,
    },
    /// Time a quantized matmul alone, with its weights out of cache
    Matmul {
        /// Weight types
        #[arg(long = "type", value_name = "TYPE,..", value_delimiter = ',')]
        #[arg(default_values_t = matmul::Suite::default().types)]
        types: Vec<WeightType>,
        /// Matrices [default: the four products of a Llama-8B layer, and their sum]
        #[arg(long = "shape", value_name = "OUTPUTSxINPUTS,..", value_delimiter = ',')]
        shapes: Vec<matmul::Shape>,
        /// Rows of input
        #[arg(long, value_name = "N,..", value_delimiter = ',', default_values_t = matmul::Suite::default().rows)]
        rows: Vec<usize>,
        #[command(flatten)]
        timing: TimingArgs,
        #[command(flatten)]
        device: DeviceArgs,
    },
    /// Time attention alone, with its keys and values out of cache
    Attention {
        /// Cache types
        #[arg(long = "type", alias = "cache-type", value_name = "TYPE,..", value_delimiter = ',')]
        #[arg(default_values_t = attention::Suite::default().types)]
        types: Vec<CacheType>,
        /// Heads
        #[arg(long = "shape", value_name = "HEADSxKV_HEADSxHEAD_DIM,..", value_delimiter = ',')]
        #[arg(default_values_t = attention::Suite::default().shapes)]
        shapes: Vec<attention::Shape>,
        /// New rows of each sequence
        #[arg(long, value_name = "N,..", value_delimiter = ',', default_values_t = attention::Suite::default().rows)]
        rows: Vec<usize>,
        /// Positions already in the cache
        #[arg(long = "depth", value_name = "N,..", value_delimiter = ',')]
        #[arg(default_values_t = attention::Suite::default().depths)]
        depths: Vec<usize>,
        /// Sequences in a step of one row each
        #[arg(long, value_name = "N,..", value_delimiter = ',')]
        #[arg(default_values_t = attention::Suite::default().sequences)]
        sequences: Vec<usize>,
        #[command(flatten)]
        timing: TimingArgs,
        #[command(flatten)]
        device: DeviceArgs,
    },
}

#[derive(clap::Args)]
struct TimingArgs {
    /// Timed runs of each test
    #[arg(short, long, value_name = "N", default_value = "3")]
    repeats: NonZeroUsize,
    /// Leave out the share of the device's limits, which take a second to measure
    #[arg(long)]
    no_share: bool,
    /// Print one JSON object for each test
    #[arg(long)]
    json: bool,
}

impl TimingArgs {
    fn meter(&self, device: &Device) -> Result<Meter> {
        let ceilings = (!self.no_share).then(|| device.backend().measure_ceilings()).transpose()?;
        let limits = ceilings.map_or(String::new(), |ceilings| {
            let (reads, multiplies) = (ceilings.bytes_per_second / 1e9, ceilings.operations_per_second / 1e12);
            format!(": reads {reads:.0} GB/s, multiplies at {multiplies:.2} TOP/s")
        });
        terminal::note(format_args!("{device}{limits}"));
        Ok(Meter { repeats: self.repeats.get(), ceilings })
    }
}

/// Greedy, with none of the model's own settings, so that only those that are given are timed.
fn plain(tokens: usize) -> Settings {
    Settings { top_k: Some(0), top_p: Some(1.0), min_p: Some(0.0), ..Settings::greedy(tokens) }
}

pub fn main(args: Args) -> Result {
    match args.op {
        Some(Op::Text { model, readers, generate, edit, prompt_file, speculate, timing, sampling, load }) => {
            let task = match prompt_file {
                Some(path) => text::Task::Given(text_file::read(&path)?),
                None if edit => text::Task::Edit,
                None => text::Task::Write,
            };
            let suite = text::Suite { readers, task, settings: sampling.over(plain(generate.get())), speculate };
            let model = loading::load(&model, &suite.options(load.options()))?;
            let meter = TimingArgs { no_share: true, ..timing }.meter(model.device())?;
            text::run(&model, &suite, &meter, &mut terminal::rows(timing.json))?;
        }
        Some(Op::Matmul { types, shapes, rows, timing, device }) => {
            let (device, suite) = (device.open()?, matmul::Suite { types, shapes, rows });
            matmul::run(&device, &suite, &timing.meter(&device)?, &mut terminal::rows(timing.json))?;
        }
        Some(Op::Attention { types, shapes, rows, depths, sequences, timing, device }) => {
            let (device, suite) = (device.open()?, attention::Suite { types, shapes, rows, depths, sequences });
            attention::run(&device, &suite, &timing.meter(&device)?, &mut terminal::rows(timing.json))?;
        }
        None => {
            let Args { prompt: prompts, generate, depth: depths, sequences, timing, .. } = args;
            let suite =
                throughput::Suite { prompts, generate, depths, sequences, sampling: args.sampling.over(plain(1)) };
            let options = suite.options(Options { batch: args.batch_size, ..args.load.options() });
            let model = loading::load(&args.model.unwrap_or_default(), &options)?;
            throughput::run(&model, &suite, &timing.meter(model.device())?, &mut terminal::rows(timing.json))?;
        }
    }
    Ok(())
}
