//! NCCL, or RCCL, which has the same functions, as a [`Collective`].

mod library;

use std::{
    ffi::c_int,
    fmt, mem, slice,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock, mpsc},
    thread,
    time::{Duration, Instant},
};

use castiron_graph::{Collective, Error, Result};
use library::{FLOAT32, IN_PROGRESS, Raw, SUM, UINT8};
pub use library::{Nccl, UniqueId};

use crate::{DeviceMemory, Driver, Event, Handle, HostMemory, Stream};

/// What each rank sends first in a gather: its message's length, and enough of it for a usual step of decoding.
const FIRST_BYTES: usize = 1 << 10;
/// The most that it sends in each further round.
const ROUND_BYTES: usize = 128 << 10;
/// Sizes of sums, in values, that between them use the algorithms that NCCL chooses among.
const WARM_UP_COUNTS: [usize; 4] = [1 << 10, 1 << 14, 1 << 18, 1 << 22];
const POLL: Duration = Duration::from_millis(10);
/// How long an abort lets a call that is under way return. One that takes longer is waiting for the lost rank.
const PATIENCE_FOR_CALLS: Duration = Duration::from_secs(1);
/// How long dropping waits for the library to let go of the communicator.
const PATIENCE_FOR_RELEASE: Duration = Duration::from_secs(5);
const NOT_DROPPED: &str = "only dropping takes the staging away";

/// One GPU's place among the ranks. Drop it after the plans that use it: NCCL waits for their recordings to be gone.
pub struct Communicator {
    nccl: Nccl,
    raw: Raw,
    rank: usize,
    size: usize,
    driver: Arc<dyn Driver>,
    state: Arc<State>,
    /// Tells the thread that made the communicator to end it.
    end: mpsc::Sender<()>,
    /// Disconnects when that thread has done so.
    ended: Mutex<mpsc::Receiver<Result<Raw>>>,
    /// Absent only during the drop.
    staging: Mutex<Option<Staging>>,
}

#[derive(Default)]
struct State {
    failure: OnceLock<String>,
    /// Shared by every call on the communicator, since aborting frees it.
    calls: RwLock<()>,
}

/// Room for a round of a gather.
struct Staging {
    // First, so that it is waited for before the memory is freed.
    stream: Handle<Stream>,
    done: Handle<Event>,
    host: Handle<HostMemory>,
    device: Handle<DeviceMemory>,
}

impl Communicator {
    /// Joins the other ranks that have this id. Gives up as soon as `go_on`, which is asked often, fails.
    pub fn join(
        nccl: Nccl,
        driver: Arc<dyn Driver>,
        id: UniqueId,
        (rank, size): (usize, usize),
        go_on: impl Fn() -> Result<()>,
    ) -> Result<Self> {
        let (host, device) = (driver.allocate_host(size * ROUND_BYTES)?, driver.allocate(size * ROUND_BYTES)?);
        let staging = Mutex::new(Some(Staging { stream: driver.stream()?, done: driver.event()?, host, device }));
        let (state, (end, told_to_end), (made, ended)) = (Arc::<State>::default(), mpsc::channel(), mpsc::channel());
        // Making and ending a communicator can both block for good, so a thread that nobody joins does them.
        let keeper = {
            let (driver, state) = (driver.clone(), state.clone());
            move || {
                // NCCL takes the thread's current GPU, which any call of the driver sets.
                let raw = driver.memory().and_then(|_| nccl.communicator(id, rank, size));
                let is_awaited = made.send(raw.clone()).is_ok();
                let _ = told_to_end.recv();
                raw.map(|raw| state.release(nccl, raw, is_awaited))
            }
        };
        let thread = thread::Builder::new().name("castiron-nccl".into()).spawn(keeper);
        thread.map_err(|cause| Error::Ranks(format!("cannot start a thread: {cause}")))?;
        let raw = loop {
            match ended.recv_timeout(POLL) {
                Ok(raw) => break raw?,
                Err(_) => go_on()?,
            }
        };
        Ok(Self { nccl, raw, rank, size, driver, state, end, ended: Mutex::new(ended), staging })
    }

    /// NCCL connects and allocates when it first uses an algorithm. This has it do so now, and not in a step.
    pub fn warm_up(&self) -> Result<()> {
        let bytes = WARM_UP_COUNTS[WARM_UP_COUNTS.len() - 1] * size_of::<f32>();
        let (memory, staging) = (self.driver.allocate(bytes)?, self.staging());
        let stream = &staging.as_ref().expect(NOT_DROPPED).stream;
        self.driver.fill(stream, &memory, bytes, 0)?;
        // SAFETY: the memory holds the largest count, and is kept until the stream has finished.
        let sum = |count| unsafe { self.sum_on_device(stream.raw(), memory.raw(), memory.raw(), count) };
        WARM_UP_COUNTS.into_iter().try_for_each(sum).and(self.driver.finish(stream))
    }

    fn staging(&self) -> MutexGuard<'_, Option<Staging>> {
        self.staging.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn call(&self, function: &str, call: impl FnOnce() -> c_int) -> Result<()> {
        let _calling = self.state.calls.read().unwrap_or_else(PoisonError::into_inner);
        self.state.check()?;
        let result = self.nccl.checked(function, call());
        self.state.check().and(result)
    }

    /// Appends `bytes` from each rank to its message. This rank's are `own`, and then padding.
    fn gather_round(&self, own: &[u8], bytes: usize, messages: &mut [Vec<u8>]) -> Result<()> {
        let staging = self.staging();
        let Staging { stream, done, host, device } = staging.as_ref().expect(NOT_DROPPED);
        let (place, all) = (self.rank * bytes, self.size * bytes);
        // SAFETY: both buffers have room for `ROUND_BYTES` of each rank, and the last round has been waited for. NCCL
        // gathers in place when a rank's part lies where it belongs in the result.
        unsafe {
            host.at::<u8>(place).on_host().copy_from(own.as_ptr(), own.len().min(bytes));
            self.driver.copy(stream, device.at(place), host.at(place), bytes)?;
            let from = device.raw() + place as u64;
            self.call("ncclAllGather", || {
                (self.nccl.all_gather)(from, device.raw(), bytes, UINT8, self.raw, stream.raw())
            })?;
            self.driver.copy(stream, host.at(0), device.at(0), all)?;
        }
        self.driver.mark(stream, done)?;
        self.driver.wait(done)?;
        self.state.check()?;
        // SAFETY: the copy has written that many.
        let parts = unsafe { slice::from_raw_parts(host.at::<u8>(0).on_host(), all) }.chunks(bytes);
        messages.iter_mut().zip(parts).for_each(|(message, part)| message.extend_from_slice(part));
        Ok(())
    }
}

impl State {
    fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |reason| Err(Error::Ranks(reason.clone())))
    }

    /// Destroying lets what was sent arrive. Aborting ends the kernels that wait for other ranks.
    fn release(&self, nccl: Nccl, raw: Raw, is_in_use: bool) {
        let start = Instant::now();
        while self.calls.try_write().is_err() && start.elapsed() < PATIENCE_FOR_CALLS {
            thread::sleep(POLL);
        }
        let release = if is_in_use && self.check().is_ok() { nccl.destroy } else { nccl.abort };
        // SAFETY: it is released once, and no call starts after a failure or a drop.
        unsafe { release(raw) };
    }
}

impl Collective for Communicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn sum_on_host(&self, _: &mut [f32]) -> Result<()> {
        Err(Error::Unsupported(format!("{} sums only on GPUs", self.nccl.name)))
    }

    unsafe fn sum_on_device(&self, stream: u64, from: u64, to: u64, count: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory and the stream.
        self.call("ncclAllReduce", || unsafe {
            (self.nccl.all_reduce)(from, to, count, FLOAT32, SUM, self.raw, stream)
        })
    }

    fn gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let own = [&(message.len() as u32).to_le_bytes(), message].concat();
        let mut messages = vec![Vec::new(); self.size];
        self.gather_round(&own, FIRST_BYTES, &mut messages)?;
        let end =
            |framed: &[u8]| size_of::<u32>() + framed.first_chunk().map_or(0, |n| u32::from_le_bytes(*n)) as usize;
        let longest = messages.iter().map(|framed| end(framed)).max().unwrap_or(0);
        for start in (FIRST_BYTES..longest).step_by(ROUND_BYTES) {
            let bytes = (longest - start).next_multiple_of(FIRST_BYTES).min(ROUND_BYTES);
            self.gather_round(own.get(start..).unwrap_or_default(), bytes, &mut messages)?;
        }
        Ok(messages.iter().map(|framed| framed[size_of::<u32>()..end(framed)].to_vec()).collect())
    }

    fn abort(&self, reason: &str) {
        self.state.failure.get_or_init(|| reason.into());
        let _ = self.end.send(());
    }

    fn check(&self) -> Result<()> {
        let mut status = 0;
        // SAFETY: it writes the status.
        self.call("ncclCommGetAsyncError", || unsafe { (self.nccl.async_error)(self.raw, &raw mut status) })?;
        let status = if status == IN_PROGRESS { 0 } else { status };
        self.nccl.checked("a transfer, so a rank is probably lost", status)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let _ = self.end.send(());
        let ended = self.ended.get_mut().unwrap_or_else(PoisonError::into_inner).recv_timeout(PATIENCE_FOR_RELEASE);
        if matches!(ended, Err(mpsc::RecvTimeoutError::Timeout)) {
            // Freeing would wait for whatever holds the library up.
            mem::forget(mem::take(&mut self.staging));
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {} over {}", self.rank, self.size, self.nccl.name)
    }
}
