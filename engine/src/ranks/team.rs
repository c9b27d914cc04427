//! The other ranks, with a deadline on every wait for them.

use std::{
    ops::ControlFlow,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use castiron_graph::{Collective, Error, Plan, Result};
use serde::{Serialize, de::DeserializeOwned};

use super::{Ranks, periodic::Periodic};

/// How often the watchdog looks.
const POLL: Duration = Duration::from_millis(20);

/// A rank that is ready for steps.
pub(super) struct Member {
    // First, since NCCL does not let go while a plan's recordings exist.
    pub plan: Box<dyn Plan>,
    pub team: Team,
}

/// Any failure ends the job: ranks that have fallen out of step cannot find each other again. So does dropping this
/// before it is dismissed.
pub(super) struct Team {
    pub collective: Arc<dyn Collective>,
    /// For each wait.
    pub timeout: Duration,
    /// When the wait in hand began, and how long it may take.
    waiting: Arc<Mutex<Option<(Instant, Duration)>>>,
    /// Absent once the team is dismissed.
    watchdog: Option<Periodic>,
}

impl Team {
    /// Its timeout is that of loading.
    pub fn watch(collective: Arc<dyn Collective>, ranks: &Ranks) -> crate::Result<Self> {
        let waiting = Arc::new(Mutex::new(None));
        let (watched, wait, own) = (collective.clone(), waiting.clone(), ranks.clone());
        let watchdog = Periodic::start("castiron-watch", POLL, move || {
            let wait = *wait.lock().unwrap_or_else(PoisonError::into_inner);
            let broken = || watched.check().err().map(|error| error.to_string());
            match wait.and_then(|(start, limit)| own.reason_to_give_up(start, limit).or_else(broken)) {
                Some(reason) => {
                    watched.abort(&reason);
                    ControlFlow::Break(())
                }
                None => ControlFlow::Continue(()),
            }
        })?;
        Ok(Self { collective, timeout: ranks.loading_timeout(), waiting, watchdog: Some(watchdog) })
    }

    /// Does work that makes sums. Those that an abort cut short look complete, so its result is then thrown away.
    pub fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.ending_on_failure(self.within_deadline(work).and_then(|done| self.collective.check().map(|()| done)))
    }

    /// Every rank's message, in order.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, message: &T) -> Result<Vec<T>> {
        let garbled = |rank| Error::Ranks(format!("rank {rank} is out of step, or runs another build of castiron"));
        let own = postcard::to_allocvec(message).map_err(|_| garbled(self.collective.rank()))?;
        let decode = |(rank, bytes): (usize, &Vec<u8>)| postcard::from_bytes(bytes).map_err(|_| garbled(rank));
        let gathered = self.within_deadline(|| self.collective.gather(&own));
        self.ending_on_failure(gathered.and_then(|all| all.iter().enumerate().map(decode).collect()))
    }

    /// A failure of this work leaves the job as it is.
    pub fn within_deadline<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.ending_on_failure(self.collective.check())?;
        let set = |wait| *self.waiting.lock().unwrap_or_else(PoisonError::into_inner) = wait;
        set(Some((Instant::now(), self.timeout)));
        let result = work();
        set(None);
        // A broken sum causes errors of its own further on, such as a NaN in the cache.
        result.or_else(|error| self.collective.check().and(Err(error)))
    }

    /// Ends the job in good order, once every rank knows.
    pub fn dismiss(&mut self) {
        self.watchdog = None;
    }

    /// For work that fails alike on every rank, or else ends the job. Aborting could lose the message that says why.
    pub fn dismissing_on_refusal<T>(&mut self, work: impl FnOnce(&Self) -> crate::Result<T>) -> crate::Result<T> {
        work(self).inspect_err(|_| self.dismiss())
    }

    fn ending_on_failure<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.collective.abort(&error.to_string()))
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if self.watchdog.is_some() {
            self.collective.abort(&format!("rank {} has left the job", self.collective.rank()));
        }
    }
}
