//! The other ranks, with a deadline on every wait for them.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, RecvTimeoutError},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use castiron_graph::{Collective, Error, Plan, Result};
use serde::{Serialize, de::DeserializeOwned};

use super::{Ranks, spawn};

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
    /// Dropping the sender ends the thread.
    watchdog: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Team {
    /// Its timeout is that of loading.
    pub fn watch(collective: Arc<dyn Collective>, ranks: &Ranks) -> crate::Result<Self> {
        let (waiting, (stop, stopped)) = (Arc::<Mutex<Option<(Instant, Duration)>>>::default(), mpsc::channel());
        let (watched, wait, alarm) = (collective.clone(), waiting.clone(), ranks.alarm.clone());
        let thread = spawn("castiron-watch", move || {
            while stopped.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                let Some((start, limit)) = *wait.lock().unwrap_or_else(PoisonError::into_inner) else { continue };
                let broken = || watched.check().err().map(|error| error.to_string());
                let late = || (start.elapsed() > limit).then(|| silence(watched.rank(), limit));
                if let Some(reason) = alarm.get().cloned().or_else(broken).or_else(late) {
                    return watched.abort(&reason);
                }
            }
        })?;
        Ok(Self { collective, timeout: ranks.loading_timeout(), waiting, watchdog: Some((stop, thread)) })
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
        result
    }

    /// Ends the job in good order, once every rank knows.
    pub fn dismiss(&mut self) {
        if let Some((stop, thread)) = self.watchdog.take() {
            drop(stop);
            let _ = thread.join();
        }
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
        self.dismiss();
    }
}

pub(super) fn silence(rank: usize, waited: Duration) -> String {
    format!("a rank is lost: rank {rank} waited {waited:?} for the others; see their errors, or allow a longer timeout")
}
