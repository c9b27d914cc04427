//! The threads, and how they share work.
//!
//! A decode step forks some hundreds of times, for as little as a few microseconds each, so members stay awake between
//! jobs. Each starts on its own stretch of a job's tasks, which keeps its reads in one stream, and then takes what the
//! others have left. A job ends when its tasks are done, not when every member has turned up, so one that the system has
//! put aside holds nobody back unless it is within a task. Whoever waits for long gives up the processor.

use std::{
    any::Any,
    hint, io,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// How long a member waits before it offers its processor to other threads.
const SPIN: Duration = Duration::from_micros(50);
/// How long a member waits for a job before it sleeps.
const WAKEFUL: Duration = Duration::from_millis(4);

/// Takes the index of a task, and that of the member that runs it.
type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// The calling thread, which is member zero, and some workers.
pub struct Team {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    /// Held through a job, as plans on several threads may share the team.
    turn: Mutex<()>,
}

/// Kept from its neighbours' cache lines, which processors fetch in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Board {
    /// Counts the jobs.
    round: Apart<AtomicUsize>,
    job: Apart<AtomicPtr<Job<'static>>>,
    /// For each member, the tasks that nobody has claimed: the first in the low half, and their end in the high.
    stretches: Vec<Apart<AtomicU64>>,
    unfinished: Apart<AtomicUsize>,
    sleepers: AtomicUsize,
    dismissed: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Team {
    pub fn new(members: usize) -> io::Result<Self> {
        let board = Arc::new(Board { stretches: (0..members).map(|_| Apart::default()).collect(), ..Board::default() });
        let mut team = Self { board, workers: Vec::new(), turn: Mutex::new(()) };
        for member in 1..members {
            let board = team.board.clone();
            team.workers
                .push(thread::Builder::new().name(format!("castiron-{member}")).spawn(move || board.serve(member))?);
        }
        Ok(team)
    }

    pub fn members(&self) -> usize {
        self.board.stretches.len()
    }

    /// Runs each of the tasks once, and returns when all are done. A task must not start a job of its own.
    pub fn run(&self, tasks: usize, job: Job) {
        if tasks <= 1 || self.workers.is_empty() || u32::try_from(tasks).is_err() {
            return (0..tasks).for_each(|task| job(task, 0));
        }
        let (_turn, board) = (lock(&self.turn), &*self.board);
        board.job.0.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        board.unfinished.0.store(tasks, Relaxed);
        let start = |member: usize| (member as u64 * tasks as u64).div_ceil(self.members() as u64);
        for (member, stretch) in board.stretches.iter().enumerate() {
            stretch.0.store(start(member) | start(member + 1) << 32, Release);
        }
        self.announce();
        board.work(0);
        wait(Duration::MAX, || board.unfinished.0.load(Acquire) == 0);
        if let Some(cause) = lock(&board.panic).take() {
            panic::resume_unwind(cause);
        }
    }

    fn announce(&self) {
        self.board.round.0.fetch_add(1, SeqCst);
        if self.board.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.board.dismissed.store(true, SeqCst);
        self.announce();
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

impl Board {
    fn serve(&self, member: usize) {
        loop {
            let round = self.round.0.load(SeqCst);
            if self.dismissed.load(SeqCst) {
                return;
            }
            self.work(member);
            let called = || self.round.0.load(SeqCst) != round;
            if !wait(WAKEFUL, called) {
                self.sleepers.fetch_add(1, SeqCst);
                while !called() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }

    fn work(&self, member: usize) {
        let mut done = 0;
        for owner in (member..self.stretches.len()).chain(0..member) {
            while let Some(task) = self.claim(owner, owner == member) {
                // SAFETY: the job was posted before its tasks, and `run` keeps it alive until this one is counted.
                let job = unsafe { *self.job.0.load(Relaxed) };
                if let Err(cause) = panic::catch_unwind(AssertUnwindSafe(|| job(task, member))) {
                    *lock(&self.panic) = Some(cause);
                }
                done += 1;
            }
        }
        if done > 0 {
            self.unfinished.0.fetch_sub(done, Release);
        }
    }

    /// The owner takes the first of a stretch, and others the last.
    fn claim(&self, owner: usize, first: bool) -> Option<usize> {
        let (stretch, bounds) = (&self.stretches[owner].0, |bits: u64| (bits as u32, (bits >> 32) as u32));
        let shorten = |bits| (bounds(bits).0 < bounds(bits).1).then(|| if first { bits + 1 } else { bits - (1 << 32) });
        let (start, end) = bounds(stretch.fetch_update(Acquire, Relaxed, shorten).ok()?);
        Some(if first { start } else { end - 1 } as usize)
    }
}

/// Says whether the condition came to hold in time.
fn wait(patience: Duration, condition: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..32 {
            if condition() {
                return true;
            }
            hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > patience => return false,
            waited if waited > SPIN => thread::yield_now(),
            _ => (),
        }
    }
}

/// For data that a panic cannot leave unsound.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_each_runs_once(team: &Team, tasks: usize) {
        let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        team.run(tasks, &|task, _| _ = counts[task].fetch_add(1, Relaxed));
        assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
    }

    #[test]
    fn callers_on_several_threads_share_a_team() {
        let team = Team::new(5).unwrap();
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..3000).for_each(|round| assert_each_runs_once(&team, round % 40)));
            }
        });
    }

    #[test]
    fn sleeping_members_wake() {
        let team = Team::new(3).unwrap();
        while team.board.sleepers.load(SeqCst) < 2 {
            thread::sleep(WAKEFUL);
        }
        let meeting = std::sync::Barrier::new(3);
        team.run(3, &|_, _| _ = meeting.wait());
        assert_each_runs_once(&team, 7);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_team_goes_on() {
        let team = Team::new(3).unwrap();
        assert!(panic::catch_unwind(AssertUnwindSafe(|| team.run(9, &|task, _| assert_ne!(task, 8)))).is_err());
        assert_each_runs_once(&team, 9);
    }
}
