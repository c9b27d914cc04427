//! Tensor parallelism from the command: which rank this process is, and starting the others.
//!
//! Every rank has the same command line. Rank 0 runs the command, and the others only follow it.

use std::{
    env,
    io::{self, BufRead, BufReader},
    iter::successors,
    num::NonZeroU16,
    path::PathBuf,
    process::{self, Child, Command, Stdio},
    sync::OnceLock,
    thread,
    time::Duration,
};

use castiron::{DeviceChoice, Options, Ranks};
use clap::{ArgMatches, FromArgMatches};

use crate::{Result, loading::LoadArgs};

/// Set for the ranks that `--tensor-parallel` starts, whose standard input closes when rank 0 ends.
const STARTED_BY_RANK_0: &str = "CASTIRON_LOCAL_RANKS";
/// How long such a rank has to end by itself after that.
const GRACE: Duration = Duration::from_secs(3);

/// What this process is, once [`lead_or_follow`] has found out.
static RANKS: OnceLock<Ranks> = OnceLock::new();

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct RankArgs {
    /// Cut every layer among N of this machine's GPUs, with a process for each [default: as WORLD_SIZE and RANK say]
    #[arg(long, value_name = "N")]
    tensor_parallel: Option<NonZeroU16>,
    /// End the job when a rank is silent for this long, or for ten times as long while loading
    #[arg(long, value_name = "SECONDS", default_value_t = Ranks::DEFAULT_TIMEOUT.as_secs())]
    rank_timeout: u64,
}

/// For [`Options::ranks`].
pub fn of_this_process() -> Option<Ranks> {
    RANKS.get().cloned()
}

/// Runs `command` as rank 0 or alone, or else follows rank 0 to its end.
///
/// # Safety
/// No other thread may be running, as this may change the environment.
pub unsafe fn lead_or_follow(matches: &ArgMatches, command: impl FnOnce() -> Result) -> Result {
    let Some((model, args)) = model_to_load(matches)? else { return command() };
    let (asked, mut started) = (args.ranks.tensor_parallel.map(|size| usize::from(size.get())), Started::default());
    let given = if asked == Some(1) { None } else { Ranks::from_environment()? };
    let mut ranks = match (given, asked) {
        (None, None | Some(1)) => return command(),
        // SAFETY: the caller's promise.
        (None, Some(size)) => unsafe { started.launch(size, &args) }?,
        (Some(ranks), Some(size)) if size != ranks.size() => {
            return Err(format!("--tensor-parallel is {size}, but WORLD_SIZE is {}", ranks.size()).into());
        }
        (Some(ranks), _) => ranks,
    };
    ranks.timeout = Duration::from_secs(args.ranks.rank_timeout);
    let ranks = RANKS.get_or_init(|| ranks);
    if ranks.rank() == 0 {
        return command();
    }
    if env::var_os(STARTED_BY_RANK_0).is_some() {
        thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            ranks.abort("rank 0 has ended");
            thread::sleep(GRACE);
            process::exit(1)
        });
    }
    Ok(castiron::follow(model, &args.options(), |_| {})?)
}

/// Nothing unless the command loads a model.
fn model_to_load(matches: &ArgMatches) -> Result<Option<(&PathBuf, LoadArgs)>> {
    let (name, matches) = successors(matches.subcommand(), |(_, outer)| outer.subcommand()).last().unzip();
    let Some(matches) = matches.filter(|matches| matches.ids().any(|id| id == "rank_timeout")) else { return Ok(None) };
    let args = LoadArgs::from_arg_matches(matches)?;
    if name != Some("inspect") {
        return Ok(matches.get_one("model").map(|model| (model, args)));
    }
    match args.ranks.tensor_parallel {
        Some(_) => Err("inspect describes a model without ranks; leave out --tensor-parallel".into()),
        None => Ok(None),
    }
}

/// The ranks that this process has started. Dropping this ends them.
#[derive(Default)]
struct Started(Vec<Child>);

impl Started {
    /// Starts the ranks after 0, and gives rank 0.
    ///
    /// # Safety
    /// As for [`lead_or_follow`].
    unsafe fn launch(&mut self, size: usize, args: &LoadArgs) -> Result<Ranks> {
        // SAFETY: the caller's promise. NCCL takes its interface from nowhere else.
        unsafe { env::set_var("NCCL_SOCKET_IFNAME", "lo") };
        let Options { device, more_devices, .. } = args.options();
        let listed = [vec![device], more_devices].concat();
        // NCCL refuses two ranks on one GPU unless it takes them for different machines.
        let is_shared = listed.iter().enumerate().any(|(index, device)| listed[..index].contains(device));
        let host = |rank: usize| is_shared.then(|| ("NCCL_HOSTID", format!("castiron-rank-{rank}")));
        // SAFETY: as above.
        host(0).into_iter().for_each(|(name, value)| unsafe { env::set_var(name, value) });
        check_gpus(size, &listed)?;

        let (ranks, port) = Ranks::on_loopback(size)?;
        for rank in 1..size {
            let mut command = Command::new(env::current_exe()?);
            let numbers = [("WORLD_SIZE", size), ("RANK", rank), ("LOCAL_RANK", rank), ("MASTER_PORT", port.into())];
            command.args(env::args_os().skip(1)).envs(numbers.map(|(name, number)| (name, number.to_string())));
            command.envs([("MASTER_ADDR", "127.0.0.1"), (STARTED_BY_RANK_0, "1")]).envs(host(rank));
            command.env_remove("TORCHELASTIC_USE_AGENT_STORE");
            // Ctrl-C in a chat is for rank 0 alone.
            #[cfg(unix)]
            std::os::unix::process::CommandExt::process_group(&mut command, 0);
            let child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
            let mut child = child.map_err(|cause| format!("cannot start rank {rank}: {cause}"))?;
            let (errors, ranks) = (child.stderr.take(), ranks.clone());
            thread::spawn(move || {
                let last = errors.and_then(|errors| BufReader::new(errors).lines().map_while(io::Result::ok).last());
                ranks.abort(match last {
                    Some(line) => format!("rank {rank} has ended: {}", line.trim_start_matches("error: ")),
                    None => format!("rank {rank} has ended without a word; it may have been killed for lack of memory"),
                });
            });
            self.0.push(child);
        }
        Ok(ranks)
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn check_gpus(size: usize, listed: &[DeviceChoice]) -> Result {
    let (count, holder) = match listed {
        [DeviceChoice::Cpu] => (0, "--device names"),
        [_] => {
            (castiron::devices()?.iter().filter(|device| device.id != DeviceChoice::Cpu).count(), "this machine has")
        }
        _ => (listed.len(), "--device names"),
    };
    if count < size || (listed.len() > 1 && count > size) {
        return Err(format!("--tensor-parallel {size} needs {size} GPUs, but {holder} {count}").into());
    }
    Ok(())
}
