//! Tensor parallelism: a model cut among ranks, each with a GPU.
//!
//! Rank 0 loads a [`Model`](crate::Model) as usual, and the others [`follow`]. Rank 0 alone schedules and chooses tokens.
//! Before each step it tells the others what to run, through the same collective that sums their results.

mod identity;
mod launcher;
mod leader;
mod loading;
mod meeting;
mod orders;
mod periodic;
mod team;

use std::{
    net::{Ipv4Addr, TcpListener},
    path::Path,
    sync::{Arc, OnceLock},
    thread,
    time::{Duration, Instant},
};

use castiron_graph::{Collective, Graph, Plan};
use castiron_model::ModelFile;
use leader::Leader;
use orders::{Order, REST};

use crate::{
    Device, DeviceChoice, Error, Options, Progress, Result, Stage, cuda, gpus::Gpus, hip, placement::Placed, source,
};

/// This process's place in a tensor-parallel job, for [`Options::ranks`].
///
/// ```no_run
/// use castiron::{Model, Options, Ranks};
///
/// let options = Options { ranks: Ranks::from_environment()?, ..Options::default() };
/// if options.ranks.as_ref().is_some_and(|ranks| ranks.rank() > 0) {
///     return castiron::follow("model.gguf", &options, |_| {});
/// }
/// let model = Model::load("model.gguf", &options)?;
/// # Ok::<(), castiron::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ranks {
    /// Which of this machine's GPUs is this rank's, counted from [`Options::device`]. At first, the rank itself.
    pub local_rank: usize,
    /// The longest wait for another rank, after which the job ends with an error. Arriving and loading may each take
    /// [ten times](Self::LOADING_FACTOR) as long.
    pub timeout: Duration,
    rank: usize,
    size: usize,
    link: Link,
    /// Why the job was aborted from outside.
    alarm: Arc<OnceLock<String>>,
}

#[derive(Clone, Debug)]
enum Link {
    /// NCCL, whose id rank 0 hands out at this host and port.
    Address(String, u16),
    /// The same, where rank 0 is listening already.
    Listener(Arc<TcpListener>),
    Given(Arc<dyn Collective>),
}

impl Ranks {
    /// The [`timeout`](Self::timeout) at first.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
    /// How many timeouts the ranks wait for each other to arrive, and to load.
    pub const LOADING_FACTOR: u32 = 10;
    /// More than any model can be cut into.
    const MOST: usize = 1024;

    /// One of `size` ranks that meet at rank 0's host and port, and then use NCCL or RCCL.
    pub fn new(rank: usize, size: usize, host: &str, port: u16) -> Self {
        Self::linked(rank, size, Link::Address(host.into(), port))
    }

    /// Rank 0 of `size` on this machine, listening on a free port of the loopback address, which it gives too.
    pub fn on_loopback(size: usize) -> Result<(Self, u16)> {
        let refused = |cause| Error::Io { action: "listen on the loopback address".into(), cause };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(refused)?;
        let port = listener.local_addr().map_err(refused)?.port();
        Ok((Self::linked(0, size, Link::Listener(listener.into())), port))
    }

    /// A rank that is joined to the others already, such as one of [`ranks_on_threads`](crate::graph::ranks_on_threads).
    pub fn over(collective: Arc<dyn Collective>) -> Self {
        Self::linked(collective.rank(), collective.size(), Link::Given(collective))
    }

    /// As torchrun and Slurm scripts set `WORLD_SIZE`, `RANK`, `LOCAL_RANK`, `MASTER_ADDR` and `MASTER_PORT`. Nothing if
    /// `WORLD_SIZE` is unset or 1.
    pub fn from_environment() -> Result<Option<Self>> {
        launcher::ranks(|name| std::env::var(name).ok())
    }

    /// This rank, counted from zero.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Ends the job for this rank and its clones without waiting for the timeout, as when another rank's process is
    /// seen to end. What waits for other ranks then fails with this reason.
    pub fn abort(&self, reason: impl Into<String>) {
        self.alarm.get_or_init(|| reason.into());
    }

    fn linked(rank: usize, size: usize, link: Link) -> Self {
        Self { local_rank: rank, timeout: Self::DEFAULT_TIMEOUT, rank, size, link, alarm: Arc::default() }
    }

    fn check(&self) -> Result<()> {
        let (Self { rank, size, timeout, .. }, most) = (self, Self::MOST);
        if !(1..=most).contains(size) || rank >= size {
            return Err(Error::Option(format!("cannot be rank {rank} of {size}; 1 to {most} ranks count from 0")));
        }
        if !(1..=86_400).contains(&timeout.as_secs()) {
            return Err(Error::Option(format!("the ranks' timeout is {timeout:?}; use 1 to 86400 seconds")));
        }
        Ok(())
    }

    fn loading_timeout(&self) -> Duration {
        self.timeout * Self::LOADING_FACTOR
    }

    /// Why a wait of at most `limit`, begun at `start`, must be given up now, if it must.
    fn reason_to_give_up(&self, start: Instant, limit: Duration) -> Option<String> {
        let (rank, advice) = (self.rank, "see their errors, or allow a longer timeout");
        let late = || format!("a rank is lost: rank {rank} waited {limit:?} for the others; {advice}");
        self.alarm.get().cloned().or_else(|| (start.elapsed() > limit).then(late))
    }

    /// The local rank's entry in a list of devices. A lone device is the first of a row, unless its driver sees no other,
    /// as when a launcher shows each rank only its own.
    fn device(&self, options: &Options) -> Result<DeviceChoice> {
        let local = self.local_rank;
        if !options.more_devices.is_empty() {
            let mut listed = [&options.device].into_iter().chain(&options.more_devices);
            let short = || Error::Option(format!("the list of devices has no entry for local rank {local}"));
            return listed.nth(local).copied().ok_or_else(short);
        }
        let count = |gpus: Option<Gpus>| gpus.and_then(|gpus| gpus.found.ok()).map_or(0, |found| found.len());
        let own = |first: usize, gpus| if count(gpus) == 1 { first } else { first.saturating_add(local) };
        Ok(match options.device {
            DeviceChoice::Cuda(first) => DeviceChoice::Cuda(own(first, cuda::gpus())),
            DeviceChoice::Hip(first) => DeviceChoice::Hip(own(first, hip::gpus())),
            DeviceChoice::Auto if matches!(self.link, Link::Given(_)) => DeviceChoice::Cpu,
            DeviceChoice::Auto if count(cuda::gpus()) > 0 => DeviceChoice::Cuda(own(0, cuda::gpus())),
            DeviceChoice::Auto if count(hip::gpus()) > 0 => DeviceChoice::Hip(own(0, hip::gpus())),
            DeviceChoice::Auto | DeviceChoice::Cpu => DeviceChoice::Cpu,
        })
    }
}

/// Loads a rank's part of a model, and runs rank 0's steps until its [`Model`](crate::Model) is dropped.
///
/// `options.ranks` must be a rank other than 0. The context, the cache and the sizes of steps are as rank 0's options say.
pub fn follow(
    model: impl AsRef<Path>,
    options: &Options,
    report: impl Fn(Progress) + Send + Sync + 'static,
) -> Result<()> {
    let leads = || Error::Option("only a rank other than 0 can follow; rank 0 loads the model".into());
    let ranks = options.ranks.as_ref().filter(|ranks| ranks.rank > 0).ok_or_else(leads)?;
    let report: source::Report = Arc::new(report);
    let file = source::open(model.as_ref(), report.clone())?;
    let progress = |done, total| report(Progress { stage: Stage::Load, done, total });
    let (graph, device) = (source::graph_of(&file, options)?, Device::open(&own_options(options)?)?);
    let (_, mut member) = loading::load(ranks, &file, &graph, &device, options, &progress)?;
    file.release();
    loop {
        match member.team.exchange::<Option<Order>>(&None)?.swap_remove(0) {
            Some(Order::Run(step)) => _ = member.team.run(|| member.plan.run(&step.into()))?,
            Some(Order::Rest) => thread::sleep(REST),
            Some(Order::Confirm) => (),
            Some(Order::End) | None => break,
        }
    }
    member.team.dismiss();
    Ok(())
}

/// The options with this rank's device alone, if there are ranks.
pub(crate) fn own_options(options: &Options) -> Result<Options> {
    let Some(ranks) = &options.ranks else { return Ok(options.clone()) };
    ranks.check()?;
    Ok(Options { device: ranks.device(options)?, more_devices: Vec::new(), ..options.clone() })
}

/// Rank 0's part of a model, and a plan whose steps all the ranks run.
pub(crate) fn lead(
    ranks: &Ranks,
    file: &ModelFile,
    graph: &Graph,
    device: &Device,
    options: &Options,
    progress: castiron_graph::Progress,
) -> Result<(Placed, Box<dyn Plan>)> {
    if ranks.rank > 0 {
        return Err(Error::Option(format!("rank {} cannot load a model of its own; it must `follow`", ranks.rank)));
    }
    let (placed, member) = loading::load(ranks, file, graph, device, options, progress)?;
    let leader = Leader::start(member, graph, &placed.limits)?;
    Ok((placed, Box::new(leader)))
}
