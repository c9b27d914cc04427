//! The thread that owns a model's plan and feeds it the scheduler's steps.

use std::{
    sync::{
        atomic::{AtomicU64, Ordering},
        mpsc::{self, Receiver, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use castiron_graph::{Limits, Plan};

use crate::{
    Error, Result,
    scheduler::{Command, Layers, Scheduler},
};

/// How long a step of decoding waits for the masks of constrained requests before it goes on without them.
const PATIENCE_FOR_MASKS: Duration = Duration::from_millis(1);

/// The way to the thread, which `None` tells to end.
#[derive(Clone, Debug)]
pub(crate) struct Commands(Sender<Option<Command>>);

/// Dropping it ends the thread and frees the device's memory before it returns.
pub(crate) struct Worker {
    commands: Commands,
    thread: Option<JoinHandle<()>>,
    next_id: AtomicU64,
}

impl Worker {
    pub fn start(plan: Box<dyn Plan>, limits: Limits, layers: Layers) -> Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("castiron".into())
            .spawn(move || serve(plan, Scheduler::new(limits, layers), &inbox))
            .map_err(|cause| Error::Io { action: "start a thread".into(), cause })?;
        Ok(Self { commands: Commands(commands), thread: Some(thread), next_id: AtomicU64::new(0) })
    }

    /// A name for a sequence or a job, greater than those before it.
    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    pub fn commands(&self) -> &Commands {
        &self.commands
    }
}

impl Commands {
    /// If the thread is gone, a job is dropped with its command, which its owner hears as [`Error::Stopped`].
    pub fn send(&self, command: Command) {
        let _ = self.0.send(Some(command));
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.commands.0.send(None);
        // Waking a stream's task on that very thread may drop the task, and the model with it.
        let other = self.thread.take().filter(|handle| handle.thread().id() != thread::current().id());
        let _ = other.map(JoinHandle::join);
    }
}

fn serve(mut plan: Box<dyn Plan>, mut scheduler: Scheduler, inbox: &Receiver<Option<Command>>) {
    let (mut idle, mut finished) = (true, Instant::now());
    loop {
        let awaited = if scheduler.expects_mask() {
            let patience = PATIENCE_FOR_MASKS.saturating_sub(finished.elapsed());
            inbox.recv_timeout(patience).inspect_err(|_| scheduler.go_on_without_masks()).ok()
        } else {
            idle.then(|| inbox.recv().ok().flatten())
        };
        for command in awaited.into_iter().chain(inbox.try_iter()) {
            let Some(command) = command else {
                while scheduler.is_busy() {
                    scheduler.finish(plan.wait());
                }
                return;
            };
            scheduler.handle(command);
        }
        idle = false;
        if scheduler.expects_mask() {
            continue;
        }
        match scheduler.next_step() {
            Some(step) => plan.submit(&step).unwrap_or_else(|error| scheduler.refuse(&error)),
            None if scheduler.is_busy() => {
                scheduler.finish(plan.wait());
                finished = Instant::now();
            }
            None => idle = true,
        }
    }
}
