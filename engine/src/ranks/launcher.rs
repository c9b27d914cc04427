//! The variables with which torchrun and Slurm scripts tell a process its rank.

use std::str::FromStr;

use super::Ranks;
use crate::{Error, Result};

/// `variable` reads one from the environment.
pub(super) fn ranks(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Ranks>> {
    let first = |names: &[&'static str]| {
        names.iter().find_map(|&name| Some((name, variable(name).filter(|value| !value.is_empty())?)))
    };
    let Some(size) = first(&["WORLD_SIZE"]).map(number).transpose()?.filter(|&size| size != 1) else { return Ok(None) };
    let required = |names: &[&'static str]| {
        first(names).ok_or_else(|| Error::Option(format!("WORLD_SIZE is {size}, but {} is not set", names[0])))
    };
    let rank = number(required(&["RANK", "SLURM_PROCID"])?)?;
    let ((_, host), mut port) = (required(&["MASTER_ADDR"])?, number::<u16>(required(&["MASTER_PORT"])?)?);
    // torchrun's agent is then listening at that port itself.
    if variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True") {
        port = port.wrapping_add(1);
    }
    if port == 0 {
        return Err(Error::Option("MASTER_PORT must be between 1 and 65535, or 65534 under torchrun".into()));
    }
    let local_rank = first(&["LOCAL_RANK", "SLURM_LOCALID"]).map_or(Ok(rank), number)?;
    let ranks = Ranks { local_rank, ..Ranks::new(rank, size, host.trim_matches(['[', ']']), port) };
    ranks.check().map(|()| Some(ranks))
}

fn number<T: FromStr>((name, value): (&str, String)) -> Result<T> {
    value.trim().parse().map_err(|_| Error::Option(format!("{name} is `{value}`, which is not a usable number")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Option<String>, String> {
        let variable = |name: &str| variables.split(' ').find_map(|pair| pair.strip_prefix(&format!("{name}=")));
        let describe = |Ranks { rank, size, local_rank, link, .. }| format!("{rank}/{size} on {local_rank}, {link:?}");
        ranks(|name| variable(name).map(Into::into)).map(|ranks| ranks.map(describe)).map_err(|error| error.to_string())
    }

    const JOB: &str = "WORLD_SIZE=16 MASTER_ADDR=first MASTER_PORT=29500";

    #[test]
    fn only_a_world_size_asks_for_ranks() {
        for variables in ["", "WORLD_SIZE=", "WORLD_SIZE=1 RANK=0", "SLURM_NTASKS=4 SLURM_PROCID=2 RANK=2"] {
            assert_eq!(read(variables), Ok(None));
        }
    }

    #[test]
    fn torchrun_and_slurm_are_both_understood() {
        for (variables, wanted) in [
            ("RANK=9 LOCAL_RANK=1 SLURM_PROCID=1 SLURM_LOCALID=0", r#"9/16 on 1, Address("first", 29500)"#),
            ("SLURM_PROCID=9 SLURM_LOCALID=1", r#"9/16 on 1, Address("first", 29500)"#),
            ("RANK=3 TORCHELASTIC_USE_AGENT_STORE=True", r#"3/16 on 3, Address("first", 29501)"#),
            ("RANK=3 TORCHELASTIC_USE_AGENT_STORE=False MASTER_ADDR=[::1]", r#"3/16 on 3, Address("::1", 29500)"#),
        ] {
            assert_eq!(read(&format!("{variables} {JOB}")), Ok(Some(wanted.into())));
        }
    }

    #[test]
    fn a_missing_or_bad_variable_is_named() {
        for (variables, reason) in [
            ("", "RANK is not set"),
            ("RANK=16", "rank 16 of 16"),
            ("RANK=-1", "RANK is `-1`"),
            ("RANK=1 MASTER_ADDR=", "MASTER_ADDR is not set"),
            ("RANK=1 MASTER_PORT=70000", "MASTER_PORT is `70000`"),
            ("RANK=1 MASTER_PORT=0", "MASTER_PORT must be"),
            ("RANK=0 WORLD_SIZE=0", "rank 0 of 0"),
        ] {
            assert!(read(&format!("{variables} {JOB}")).unwrap_err().contains(reason), "{variables}");
        }
    }
}
