//! What every rank does to load: join the others, agree on the model and the limits, and compile its shard.

use std::{sync::Arc, time::Instant};

use castiron_gpu::nccl::Communicator;
use castiron_graph::{Collective, Graph, Limits, Progress, sharding::Sharding};
use castiron_model::ModelFile;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Link, Ranks,
    identity::Identity,
    meeting,
    team::{Member, Team},
};
use crate::{
    Device, DeviceChoice, Error, Options, Result, cuda, hip,
    placement::{self, Placed},
};

/// The options that size a plan.
#[derive(Serialize, Deserialize)]
struct Wishes {
    context: Option<usize>,
    max_sequences: usize,
    cache_bytes: Option<u64>,
    cache_type: String,
    batch: Option<usize>,
    logit_rows: usize,
}

pub(super) fn load(
    ranks: &Ranks,
    file: &ModelFile,
    graph: &Graph,
    device: &Device,
    options: &Options,
    progress: Progress,
) -> Result<(Placed, Member)> {
    let sharding = Sharding::new(graph, ranks.size)?;
    let (identity, options) = (Identity::of(&file.info().name, graph)?, super::own_options(options)?);
    let mut team = join(ranks, device.id(), &options)?;
    let (placed, plan) = team.dismissing_on_refusal(|team| {
        Identity::compare(&team.exchange(&identity)?)?;
        let options = as_rank_zero_wishes(team, options)?;
        let shard = sharding.shard(&team.collective)?;
        let placed = placement::place(&shard, device, file.info().trained_context, &options).and_then(unspilled);
        let placed = with_least_limits(team, placed)?;
        let plan = team.within_deadline(|| device.backend().compile(&placed.graph, &placed.limits, progress));
        let (plan, _) = agree(team, plan.map_err(Error::from), |_| ())?;
        Ok((placed, plan))
    })?;
    team.timeout = ranks.timeout;
    Ok((placed, Member { plan, team }))
}

fn join(ranks: &Ranks, device: DeviceChoice, options: &Options) -> Result<Team> {
    let (nccl, driver) = match (&ranks.link, device) {
        (Link::Given(collective), _) => return Team::watch(collective.clone(), ranks),
        (_, DeviceChoice::Cuda(index)) => (cuda::nccl()?, cuda::driver(index, options)?),
        (_, DeviceChoice::Hip(index)) => (hip::rccl()?, hip::driver(index, options)?),
        _ => return Err(Error::Option("tensor parallelism needs a GPU for each rank, and this one has none".into())),
    };
    let (start, limit) = (Instant::now(), ranks.loading_timeout());
    let id = meeting::share_id(ranks, start + limit, || nccl.unique_id())?;
    let go_on = || ranks.reason_to_give_up(start, limit).map_or(Ok(()), |why| Err(castiron_graph::Error::Ranks(why)));
    let communicator = Arc::new(Communicator::join(nccl, driver, id, (ranks.rank, ranks.size), go_on)?);
    let team = Team::watch(communicator.clone() as Arc<dyn Collective>, ranks)?;
    team.run(|| communicator.warm_up())?;
    Ok(team)
}

fn as_rank_zero_wishes(team: &Team, options: Options) -> Result<Options> {
    let Options { context, max_sequences, cache_bytes, cache_type, batch, logit_rows, .. } = options;
    let own = Wishes { context, max_sequences, cache_bytes, cache_type: cache_type.to_string(), batch, logit_rows };
    let Wishes { context, max_sequences, cache_bytes, cache_type, batch, logit_rows } = team.exchange(&own)?.remove(0);
    Ok(Options { context, max_sequences, cache_bytes, cache_type: cache_type.parse()?, batch, logit_rows, ..options })
}

/// All ranks would wait for the one that runs a part on the CPU.
fn unspilled(placed: Placed) -> Result<Placed> {
    let advice = "use more ranks or a shorter context, or do without ranks, which lets the CPU take the rest";
    match placed.placement.spills() {
        true => Err(Error::Option(format!("a rank's part of the model does not fit in its GPU's memory; {advice}"))),
        false => Ok(placed),
    }
}

/// What every rank has room for. No count needs more of another when it shrinks, so the least of each go together.
fn with_least_limits(team: &Team, own: Result<Placed>) -> Result<Placed> {
    let counts = |of: &Limits| [of.rows, of.outputs, of.sequences, of.context, of.pages, of.window_pages, of.states];
    let (own, all) = agree(team, own, |own| counts(&own.limits))?;
    let least = |index: usize| all.iter().map(|counts| counts[index]).min().unwrap_or(0);
    let [rows, outputs, sequences, context, pages, window_pages, states] = std::array::from_fn(least);
    Ok(Placed {
        limits: Limits { rows, outputs, sequences, context, pages, window_pages, states, ..own.limits },
        ..own
    })
}

/// This rank's result and a summary of each rank's, unless one of them has failed.
fn agree<T, S: Serialize + DeserializeOwned>(
    team: &Team,
    own: Result<T>,
    summary: impl Fn(&T) -> S,
) -> Result<(T, Vec<S>)> {
    let all = team.exchange(&own.as_ref().map(summary).map_err(ToString::to_string));
    let named = |(rank, result): (usize, Result<S, String>)| {
        result.map_err(|problem| castiron_graph::Error::Ranks(format!("rank {rank}: {problem}")))
    };
    Ok((own?, all?.into_iter().enumerate().map(named).collect::<Result<_, _>>()?))
}
