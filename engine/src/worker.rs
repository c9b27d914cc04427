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
            .map_err(Error::no_thread)?;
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
                return drain(&mut *plan, &mut scheduler);
            };
            scheduler.handle(command);
        }
        idle = false;
        if scheduler.expects_mask() {
            continue;
        }
        match scheduler.next_step() {
            Some(step) => {
                if let Err(error) = plan.submit(&step) {
                    scheduler.refuse(&error);
                    // The step may have run in part, so the next must not take its tokens from the device.
                    drain(&mut *plan, &mut scheduler);
                }
            }
            None if scheduler.is_busy() => {
                scheduler.finish(plan.wait());
                finished = Instant::now();
            }
            None => idle = true,
        }
    }
}

fn drain(plan: &mut dyn Plan, scheduler: &mut Scheduler) {
    while scheduler.is_busy() {
        scheduler.finish(plan.wait());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use castiron_graph::{self as graph, Choice, Input, Step, StepOutput};

    use super::*;
    use crate::{
        events::{self, Event, Receiver},
        scheduler::{Generation, Goal, Order, Reuse},
    };

    const REQUESTS: u64 = 40;

    /// A device whose every call first asks `fault`, with the number of steps so far and whether it is to submit one.
    struct Faulty<F> {
        fault: F,
        steps: usize,
        outputs: VecDeque<usize>,
        was_refused: bool,
    }

    impl<F: FnMut(usize, bool) -> graph::Result<()> + Send> Plan for Faulty<F> {
        fn submit(&mut self, step: &Step) -> graph::Result<()> {
            assert!(!self.was_refused || step.spans.iter().all(|span| !matches!(span.input, Input::Chosen(_))));
            self.steps += 1;
            let result = (self.fault)(self.steps, true);
            self.was_refused = result.is_err();
            result.map(|()| self.outputs.push_back(step.spans.iter().map(|span| span.outputs).sum()))
        }

        fn wait(&mut self) -> graph::Result<StepOutput> {
            let outputs = self.outputs.pop_front().unwrap();
            let (choices, likeliest) = (vec![Choice { token: 1, logprob: 0.0 }; outputs], vec![Vec::new(); outputs]);
            (self.fault)(self.steps, false).map(|()| StepOutput { choices, likeliest, values: Vec::new() })
        }

        fn time(&mut self, _: &Step, _: usize) -> graph::Result<Duration> {
            unreachable!()
        }
    }

    /// How each of many requests ends, four of which run at a time. The last starts once the others have ended.
    fn endings(mut fault: impl FnMut(usize, bool) -> graph::Result<()> + Send + 'static) -> Vec<String> {
        let (open, gate) = mpsc::channel::<()>();
        let fault = move |steps, is_submit| {
            let _ = gate.recv();
            fault(steps, is_submit)
        };
        let plan = Box::new(Faulty { fault, steps: 0, outputs: VecDeque::new(), was_refused: false });
        let limits = Limits { sequences: 4, pages: 4, ..Limits::for_rows(64) };
        let worker = Worker::start(plan, limits, Layers { paged: true, ..Layers::default() }).unwrap();
        let start = |id| {
            let (events, receiver) = events::channel();
            let goal = Goal::Generate(Generation { count: 9, ..Generation::default() });
            worker.commands().send(Command::Run(Order { id, tokens: vec![1, 2], reuse: Reuse::Nothing, goal, events }));
            receiver
        };
        let ending = |events: Receiver| loop {
            match events.wait() {
                Ok(Event::Done(_)) => break "done".into(),
                Ok(_) => {}
                Err(error) => break error.to_string(),
            }
        };
        let requests = Vec::from_iter((1..REQUESTS).map(start));
        drop(open);
        requests.into_iter().chain([REQUESTS].into_iter().map(start)).map(ending).collect()
    }

    fn fail_if(is_failing: bool) -> graph::Result<()> {
        if is_failing { Err(graph::Error::OutOfMemory { needed: 2, free: 1 }) } else { Ok(()) }
    }

    #[test]
    fn a_device_that_fails_for_good_gives_every_request_its_error() {
        for at_submit in [true, false] {
            let endings = endings(move |steps, is_submit| fail_if(steps > 5 && is_submit == at_submit));
            assert_eq!(endings, vec![fail_if(true).unwrap_err().to_string(); REQUESTS as usize]);
        }
    }

    #[test]
    fn one_failed_launch_ends_only_the_requests_in_its_step() {
        for step in 1..30 {
            let endings = endings(move |steps, is_submit| fail_if(steps == step && is_submit));
            let failed = Vec::from_iter(endings.iter().filter(|ending| *ending != "done"));
            assert!((1..=4).contains(&failed.len()) && failed.iter().all(|error| error.contains("device memory")));
        }
    }

    #[test]
    fn a_panic_in_a_step_is_an_error_for_every_request() {
        let endings = endings(|steps, _| if steps < 6 { Ok(()) } else { panic!("on purpose") });
        assert_eq!(endings, vec![Error::Stopped.to_string(); REQUESTS as usize]);
    }
}
