//! The core's state, and what may be asked of it.

mod events;
mod step;
mod verdict;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::base::config::Config;
use crate::health::admission::AttemptAdmission;
use crate::health::assessment::Assessment;
use crate::health::backends::{BackendSet, NodeIdentity};
use crate::health::canary::Canary;
use crate::health::checks::Checks;
use crate::health::connections::{ConnectionTable, Role};
use crate::health::output::StepOutput;
use crate::health::phase::Phase;
use crate::health::probe::ProbePaths;
use crate::health::timing::Timing;
use crate::policy::lease_hedge::{AttemptTarget, Purpose};
use crate::policy::load::{BudgetState, LoadBudget};
use crate::policy::skew::Needs;

pub struct Core {
    output: StepOutput,
    backends: BackendSet,
    connections: ConnectionTable,
    checks: Checks,
    canary: Canary,
    probe_paths: ProbePaths,
    admission: AttemptAdmission,
    /// When the proxy started, until it has met its first backends. That happens once, so it is not paid for.
    starting: Option<Instant>,
    reported_budget: BudgetState,
}

impl Core {
    /// `seed` is for the jitter of its timers.
    pub fn new(node: NodeIdentity, needs: Needs, seed: u64, now: Instant) -> Self {
        Self {
            output: StepOutput::new(now, fastrand::Rng::with_seed(!seed).f64()),
            backends: BackendSet::new(node, needs, seed),
            connections: ConnectionTable::default(),
            checks: Checks::default(),
            canary: Canary::default(),
            probe_paths: ProbePaths::default(),
            admission: AttemptAdmission::default(),
            starting: Some(now),
            reported_budget: BudgetState::default(),
        }
    }

    /// Sets the time and the settings for the calls that follow.
    pub fn at(&mut self, now: Instant, wall_clock: Timestamp, config: Arc<Config>) -> &mut Self {
        self.output.now = now;
        self.output.budget.advance(now, &config);
        if self.starting.is_some() {
            self.output.budget.deposit(f64::MAX);
        }
        self.output.timing = Timing(config);
        self.backends.wall_clock = wall_clock;
        self
    }

    /// The ranking, if it has changed since the last call.
    pub fn take_ranking(&mut self) -> Option<&[Assessment]> {
        std::mem::take(&mut self.backends.is_new).then_some(&self.backends.ranking)
    }

    /// The budget's state, if it has changed since the last call.
    pub fn take_budget_change(&mut self) -> Option<BudgetState> {
        let state = self.output.budget.state();
        (std::mem::replace(&mut self.reported_budget, state) != state).then_some(state)
    }

    pub fn budget(&mut self) -> &mut LoadBudget {
        &mut self.output.budget
    }

    /// See [`Timing::cut_after`].
    pub fn cut_after(&mut self, backend: SocketAddr) -> (Duration, Duration) {
        self.output.timing.cut_after(self.connections.to(backend).is_lossy(&self.output))
    }

    pub fn needs(&self) -> Needs {
        self.backends.needs
    }

    /// Whether the first list has been read, and each of its servers checked and asked for its version.
    pub fn is_settled(&self) -> bool {
        let mut records = self.backends.records.values();
        !self.backends.bootstrapping
            && records.all(|record| match record.phase {
                Phase::Starting | Phase::New => false,
                Phase::Suspect | Phase::Failed => true,
                _ => record.version.is_settled(),
            })
    }

    /// Chooses the one of `targets` that may get a further attempt of a request, and pays for that.
    pub fn admit(&mut self, purpose: Purpose, targets: &[AttemptTarget], stranger: bool) -> Option<usize> {
        self.admission.admit(purpose, targets, stranger, &mut self.backends, &mut self.connections, &mut self.output)
    }

    fn role(&mut self, address: SocketAddr) -> Role {
        self.backends.role(address, self.connections.to(address))
    }
}
