//! `castiron check`

use std::num::NonZeroUsize;

use castiron_bench::check;

use crate::{Result, loading::DeviceArgs, terminal};

/// Neighbours in the table use the same kernels, so a share takes them in runs of this many.
const RUN_OF_CASES: usize = 4;

#[derive(clap::Args)]
pub struct Selection {
    /// Only the cases with one of these in their names, such as matmul/Q4_K
    #[arg(long, value_name = "SUBSTRING,..", value_delimiter = ',')]
    filter: Vec<String>,
    /// Only one of several shares of the cases, each drawn from the whole table: 2/4 is the second of four
    #[arg(long, value_name = "I/N", value_parser = share)]
    share: Option<(usize, usize)>,
}

impl Selection {
    pub fn cases(&self, large: bool) -> Result<Vec<check::Case>> {
        let (index, shares) = self.share.unwrap_or((1, 1));
        let all = check::cases(&self.filter, large)?.into_iter().enumerate();
        Ok(all.filter(|(place, _)| place / RUN_OF_CASES % shares + 1 == index).map(|(_, case)| case).collect())
    }
}

fn share(text: &str) -> std::result::Result<(usize, usize), &'static str> {
    let numbers = text.split_once('/').and_then(|(index, shares)| index.parse().ok().zip(shares.parse().ok()));
    numbers.filter(|(index, shares)| (1..=*shares).contains(index)).ok_or("write I/N, with I from 1 to N")
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Run the cases whose indices pass 32 bits instead, which need gigabytes of memory
    #[arg(long)]
    large: bool,
    /// Cases to run at once [default: one for each core on a GPU, else 1]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Also print the cases that pass
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn main(args: Args) -> Result {
    let (cases, device) = (args.selection.cases(args.large)?, args.device.open()?);
    let jobs = args.jobs.unwrap_or(if args.large { NonZeroUsize::MIN } else { check::default_jobs(&device) });
    let (bar, total) = (terminal::bar("{pos}/{len} cases"), cases.len() as u64);
    let (mut done, mut passed, mut failed) = (0, 0, 0);
    check::run(&device, cases, jobs, &mut |name, outcome| {
        done += 1;
        passed += u64::from(outcome.passed());
        failed += u64::from(outcome.failed());
        if args.verbose || !outcome.passed() {
            bar.suspend(|| terminal::line(format_args!("{name}: {outcome}")));
        }
        terminal::advance(&bar, "checking", done, total);
    });
    drop(bar);
    let unsupported = total - passed - failed;
    terminal::line(format_args!("{device}: {passed} passed, {failed} failed, {unsupported} unsupported"));
    match (passed, failed) {
        (0, 0) => Err("the device ran none of the cases".into()),
        (_, 0) => Ok(()),
        _ => Err(format!("{failed} of {total} cases failed").into()),
    }
}
