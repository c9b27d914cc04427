//! Rank 0 hands NCCL's id to the others. It is the only use that castiron itself makes of a socket.
//!
//! A rank sends one line, `castiron RANK SIZE`. The answer is a zero byte and the id, or else why it is turned away.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::{Duration, Instant},
};

use castiron_gpu::nccl::UniqueId;
use castiron_graph::{Error, Result};

use super::{Link, Ranks};

const GREETING: &str = "castiron";
const POLL: Duration = Duration::from_millis(20);
/// For a connection to open, and for a caller to say who it is.
const PATIENCE: Duration = Duration::from_secs(3);
const LONGEST_MESSAGE: u64 = 512;

/// The id that rank 0 makes.
pub(super) fn share_id(ranks: &Ranks, deadline: Instant, make: impl FnOnce() -> Result<UniqueId>) -> Result<UniqueId> {
    match &ranks.link {
        Link::Address(host, port) if ranks.rank > 0 => fetch(ranks, (host, *port), deadline),
        Link::Address(host, port) => {
            let refused = |cause| Error::Ranks(format!("rank 0 cannot listen on {host}:{port}: {cause}"));
            hand_out(ranks, &TcpListener::bind((&**host, *port)).map_err(refused)?, make()?, deadline)
        }
        Link::Listener(listener) => hand_out(ranks, listener, make()?, deadline),
        Link::Given(_) => make(),
    }
}

fn hand_out(ranks: &Ranks, listener: &TcpListener, id: UniqueId, deadline: Instant) -> Result<UniqueId> {
    let broken = |cause| Error::Ranks(format!("rank 0 cannot listen: {cause}"));
    let address = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).map_err(broken)?;
    let mut absent: BTreeSet<_> = (1..ranks.size).collect();
    while !absent.is_empty() {
        pause(ranks, deadline, || format!("ranks {absent:?} did not arrive at {address}"))?;
        // Whatever else calls at the port is ignored.
        let Some((mut stream, (rank, size))) = listener.accept().ok().and_then(|(stream, _)| greeted(stream)) else {
            continue;
        };
        let mismatch = if size != ranks.size {
            format!("rank {rank} is one of {size} ranks, but rank 0 is one of {}", ranks.size)
        } else if !absent.remove(&rank) {
            format!("two processes are rank {rank}")
        } else {
            stream
                .write_all(&[&[0], &id.0[..]].concat())
                .map_err(|cause| Error::Ranks(format!("rank {rank}: {cause}")))?;
            continue;
        };
        let _ = stream.write_all(mismatch.as_bytes());
        return Err(Error::Ranks(mismatch));
    }
    Ok(id)
}

/// The caller's rank, and how many it thinks there are.
fn greeted(stream: TcpStream) -> Option<(TcpStream, (usize, usize))> {
    let mut line = String::new();
    stream.set_nonblocking(false).and_then(|()| stream.set_read_timeout(Some(PATIENCE))).ok()?;
    BufReader::new((&stream).take(LONGEST_MESSAGE)).read_line(&mut line).ok()?;
    let (rank, size) = line.strip_prefix(GREETING)?.trim().split_once(' ')?;
    Some((stream, (rank.parse().ok()?, size.parse().ok()?)))
}

fn fetch(ranks: &Ranks, (host, port): (&str, u16), deadline: Instant) -> Result<UniqueId> {
    let absent = |cause: &io::Error| format!("rank 0 did not answer at {host}:{port} ({cause})");
    // Rank 0 may start last, and its name may be unknown until then.
    let mut stream = loop {
        match connect((host, port)) {
            Ok(stream) => break stream,
            Err(cause) => pause(ranks, deadline, || absent(&cause))?,
        }
    };
    let (mut answer, greeting) = (Vec::new(), format!("{GREETING} {} {}\n", ranks.rank, ranks.size));
    let sent = stream.write_all(greeting.as_bytes()).and_then(|()| stream.set_read_timeout(Some(POLL)));
    sent.map_err(|cause| Error::Ranks(absent(&cause)))?;
    let mut stream = stream.take(LONGEST_MESSAGE);
    while let Err(cause) = stream.read_to_end(&mut answer) {
        if !matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) {
            return Err(Error::Ranks(absent(&cause)));
        }
        pause(ranks, deadline, || absent(&ErrorKind::TimedOut.into()))?;
    }
    match answer.strip_prefix(&[0]).and_then(|id| id.try_into().ok()) {
        Some(id) => Ok(UniqueId(id)),
        None => {
            let words = String::from_utf8_lossy(&answer);
            let why = words.lines().next().unwrap_or("it gave no reason");
            Err(Error::Ranks(format!("{host}:{port} turned rank {} away: {why}", ranks.rank)))
        }
    }
}

fn connect(address: (&str, u16)) -> io::Result<TcpStream> {
    let mut attempts = address.to_socket_addrs()?.map(|address| TcpStream::connect_timeout(&address, PATIENCE));
    let first = attempts.next().unwrap_or_else(|| Err(ErrorKind::NotFound.into()));
    first.or_else(|cause| attempts.find_map(io::Result::ok).ok_or(cause))
}

/// Sleeps for a moment, unless it is time to give up.
fn pause(ranks: &Ranks, deadline: Instant, missing: impl FnOnce() -> String) -> Result<()> {
    let late = || (Instant::now() > deadline).then(|| format!("{} within {:?}", missing(), ranks.loading_timeout()));
    ranks.alarm.get().cloned().or_else(late).map_or(Ok(()), |reason| Err(Error::Ranks(reason)))?;
    thread::sleep(POLL);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: UniqueId = UniqueId([7; _]);

    fn meet(ranks: &Ranks, patience: Duration) -> Result<UniqueId, String> {
        share_id(ranks, Instant::now() + patience, || Ok(ID)).map_err(|error| error.to_string())
    }

    /// What becomes of rank 0 of `size`, and of callers with these ranks and sizes, who come one after another.
    fn meeting(size: usize, callers: &[(usize, usize)]) -> Vec<Result<UniqueId, String>> {
        let ((first, port), long) = (Ranks::on_loopback(size).unwrap(), Duration::from_secs(600));
        TcpStream::connect(("127.0.0.1", port)).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        let first = thread::spawn(move || meet(&first, long));
        let call = |&(rank, size): &(usize, usize)| meet(&Ranks::new(rank, size, "127.0.0.1", port), long);
        let others: Vec<_> = callers.iter().map(call).collect();
        [vec![first.join().unwrap()], others].concat()
    }

    #[test]
    fn every_rank_gets_the_id_whatever_else_calls() {
        assert_eq!(meeting(3, &[(2, 3), (1, 3)]), [Ok(ID), Ok(ID), Ok(ID)]);
    }

    #[test]
    fn both_sides_hear_of_a_mismatch() {
        for (callers, reason) in [
            (&[(1, 4)][..], "rank 1 is one of 4 ranks, but rank 0 is one of 3"),
            (&[(1, 3), (1, 3)], "two processes are rank 1"),
        ] {
            let results = meeting(3, callers);
            assert_eq!(results[0], Err(reason.into()));
            assert!(results[callers.len()].as_ref().unwrap_err().ends_with(reason));
        }
    }

    #[test]
    fn a_rank_that_stays_away_is_named() {
        let (first, port) = Ranks::on_loopback(3).unwrap();
        assert!(meet(&first, Duration::ZERO).unwrap_err().starts_with("ranks {1, 2} did not arrive at 127.0.0.1:"));
        let second = Ranks::new(1, 3, "127.0.0.1", port);
        assert!(meet(&second, Duration::ZERO).unwrap_err().starts_with("rank 0 did not answer at 127.0.0.1:"));
        let taken = meet(&Ranks::new(0, 3, "127.0.0.1", port), Duration::ZERO).unwrap_err();
        assert!(taken.starts_with("rank 0 cannot listen on 127.0.0.1:"), "{taken}");
    }
}
