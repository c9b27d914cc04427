//! Rank 0's plan, whose steps every rank runs.

use std::{
    collections::VecDeque,
    mem,
    ops::ControlFlow,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use castiron_graph::{Choice, Error, Graph, Limits, Plan, Result, Signature, Step, StepOutput};

use super::{
    orders::{Order, REST, SharedStep},
    periodic::Periodic,
    team::Member,
};

/// How long after a step the ranks start to rest.
const IDLE_AFTER: Duration = Duration::from_millis(100);

/// Dropping it ends the other ranks.
pub(super) struct Leader {
    lead: Arc<Mutex<Lead>>,
    /// Gives orders while there are no steps, so that silence always means a lost rank.
    heartbeat: Option<Periodic>,
}

/// A step runs to its end before the next order is given, so that all ranks use the collective in one sequence.
struct Lead {
    member: Member,
    signature: Signature,
    limits: Limits,
    is_running: bool,
    /// Of steps that every rank has run, and that have not been awaited.
    results: VecDeque<StepOutput>,
    /// Of the step that ended last.
    choices: Vec<Choice>,
    last_busy: Instant,
}

impl Leader {
    pub fn start(member: Member, graph: &Graph, limits: &Limits) -> crate::Result<Self> {
        let lead = Arc::new(Mutex::new(Lead {
            member,
            signature: Signature::of(graph)?,
            limits: limits.clone(),
            is_running: false,
            results: VecDeque::new(),
            choices: Vec::new(),
            last_busy: Instant::now(),
        }));
        let shared = lead.clone();
        let heartbeat = Periodic::start("castiron-beat", REST, move || {
            let idle = shared.try_lock().ok().filter(|lead| lead.last_busy.elapsed() > IDLE_AFTER);
            if let Some(Err(error)) = idle.map(|mut lead| lead.order(Order::Rest)) {
                tracing::warn!(%error, "the ranks have stopped");
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        })?;
        Ok(Self { lead, heartbeat: Some(heartbeat) })
    }

    fn lead(&self) -> MutexGuard<'_, Lead> {
        self.lead.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lead {
    /// Waits for this rank's part of the step that is running, if any.
    fn settle(&mut self) -> Result<Option<StepOutput>> {
        let Member { plan, team } = &mut self.member;
        let output = mem::take(&mut self.is_running).then(|| team.run(|| plan.wait())).transpose()?;
        if let Some(output) = &output {
            self.choices.clone_from(&output.choices);
            self.last_busy = Instant::now();
        }
        Ok(output)
    }

    /// Gives an order, which confirms the output of the last step.
    fn confirm(&mut self, output: Option<StepOutput>, order: Order) -> Result<()> {
        self.member.team.exchange(&Some(order))?;
        self.results.extend(output);
        Ok(())
    }

    fn order(&mut self, order: Order) -> Result<()> {
        self.settle().and_then(|output| self.confirm(output, order))
    }
}

impl Plan for Leader {
    fn submit(&mut self, step: &Step) -> Result<()> {
        let lead = &mut *self.lead();
        let output = lead.settle()?;
        // A step that is refused must not reach the others.
        if let Err(refusal) = lead.signature.check(step, &lead.limits, lead.choices.len()) {
            return lead.confirm(output, Order::Confirm).and(Err(refusal));
        }
        lead.confirm(output, Order::Run(SharedStep::of(step, &lead.choices)))?;
        let Member { plan, team } = &mut lead.member;
        team.run(|| plan.submit(step))?;
        (lead.is_running, lead.last_busy) = (true, Instant::now());
        Ok(())
    }

    fn wait(&mut self) -> Result<StepOutput> {
        let mut lead = self.lead();
        if lead.results.is_empty() {
            lead.order(Order::Confirm)?;
        }
        lead.results.pop_front().ok_or_else(|| Error::Step("none was submitted".into()))
    }

    fn time(&mut self, _: &Step, _: usize) -> Result<Duration> {
        Err(Error::Unsupported("the ops of several ranks cannot be timed apart from their steps".into()))
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.heartbeat = None;
        let mut lead = self.lead();
        if lead.order(Order::End).is_ok() {
            lead.member.team.dismiss();
        }
    }
}
