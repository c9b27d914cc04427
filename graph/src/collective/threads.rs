//! Ranks that are threads of one process.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::{Collective, Error, Result};

/// So many ranks in this process, for backends that compute on the host. Each needs a thread of its own.
pub fn ranks_on_threads(size: usize) -> Vec<Arc<dyn Collective>> {
    let board = Mutex::new(Board { posted: vec![None; size], ..Board::default() });
    let shared = Arc::new((board, Condvar::new()));
    (0..size).map(|rank| Arc::new(OnThread { rank, size, shared: shared.clone() }) as _).collect()
}

#[derive(Debug)]
struct OnThread {
    rank: usize,
    size: usize,
    shared: Arc<(Mutex<Board>, Condvar)>,
}

#[derive(Debug, Default)]
struct Board {
    /// The messages of the round that is open.
    posted: Vec<Option<Vec<u8>>>,
    /// Those of the round before, which every rank reads before it posts again.
    complete: Vec<Vec<u8>>,
    rounds: u64,
    failure: Option<String>,
}

impl Board {
    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), |reason| Err(Error::Ranks(reason)))
    }
}

impl OnThread {
    fn board(&self) -> MutexGuard<'_, Board> {
        self.shared.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Collective for OnThread {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn sum_on_host(&self, values: &mut [f32]) -> Result<()> {
        let terms = self.gather(&values.iter().flat_map(|value| value.to_ne_bytes()).collect::<Vec<_>>())?;
        if terms.iter().any(|term| term.len() != size_of_val(values)) {
            return Err(Error::Ranks("the ranks sum values of different sizes".into()));
        }
        values.fill(0.0);
        for term in &terms {
            values.iter_mut().zip(term.as_chunks().0).for_each(|(sum, &bytes)| *sum += f32::from_ne_bytes(bytes));
        }
        Ok(())
    }

    unsafe fn sum_on_device(&self, _: u64, _: u64, _: u64, _: usize) -> Result<()> {
        Err(Error::Unsupported("ranks on threads run only on the CPU".into()))
    }

    fn gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (mut board, changed) = (self.board(), &self.shared.1);
        board.check()?;
        let round = board.rounds;
        board.posted[self.rank] = Some(message.to_vec());
        if board.posted.iter().all(Option::is_some) {
            board.complete = board.posted.iter_mut().filter_map(Option::take).collect();
            board.rounds += 1;
            changed.notify_all();
        }
        let is_open = |board: &mut Board| board.rounds == round && board.failure.is_none();
        let board = changed.wait_while(board, is_open).unwrap_or_else(PoisonError::into_inner);
        if board.rounds == round {
            board.check()?;
        }
        Ok(board.complete.clone())
    }

    fn abort(&self, reason: &str) {
        self.board().failure.get_or_insert_with(|| reason.into());
        self.shared.1.notify_all();
    }

    fn check(&self) -> Result<()> {
        self.board().check()
    }
}
