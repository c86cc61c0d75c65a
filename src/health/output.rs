//! What every part of one step shares: the time, the budget, the actions so far, and when the core must next run.

use std::time::Duration;

use tokio::time::Instant;

use super::loss::LossRecord;
use super::message::HealthAction;
use super::timing::Timing;
use crate::policy::load::{BudgetState, LoadBudget};

pub struct StepOutput {
    pub now: Instant,
    pub timing: Timing,
    pub budget: LoadBudget,
    /// When any server last answered promptly, which shows that neither this host's link nor all servers are slow.
    pub last_prompt: Instant,
    pub loss: LossRecord,
    /// How long storage took over its latest answers, newest first.
    storage_times: [Duration; 2],
    pub actions: Vec<HealthAction>,
    pub wake: Instant,
}

impl StepOutput {
    pub fn new(now: Instant, jitter: f64) -> Self {
        let timing = Timing(Default::default());
        Self {
            now,
            budget: LoadBudget::new(now, &timing.0, jitter),
            timing,
            last_prompt: now,
            loss: LossRecord::default(),
            storage_times: Default::default(),
            actions: Vec::new(),
            wake: now,
        }
    }

    /// Whether that time has come. If it has not, the core will run again when it does.
    pub fn reached(&mut self, time: Instant) -> bool {
        if self.now < time {
            self.wake = self.wake.min(time);
        }
        self.now >= time
    }

    /// Whether a connection that has been silent `since` then is worth a handshake. If nothing is prompt, the servers
    /// may only be swamped, so it gets longer.
    pub fn is_worth_reconnecting(&mut self, since: Instant) -> bool {
        self.last_prompt > since || self.reached(since + self.timing.general_silence())
    }

    /// Storage has answered a request of the client's or a check, after a server worked on that for `took`.
    pub fn storage_answered(&mut self, took: Duration, is_write: bool) {
        self.storage_times = [took, self.storage_times[0]];
        self.budget.answered(took, is_write, &self.timing.0);
    }

    /// How long a sound server takes to answer from storage, if storage is slow while the servers are not overloaded.
    pub fn slow_storage(&self) -> Option<Duration> {
        let usual = self.storage_times[0].max(self.storage_times[1]).min(self.timing.slowest_usual_storage());
        (self.budget.state() == BudgetState::AllSlow).then_some(usual)
    }

    /// Whether checks are kept to one request, because the servers are slow or have just been overloaded.
    pub fn is_sparing(&self) -> bool {
        self.budget.is_all_slow() || self.budget.was_lately_overloaded()
    }

    pub fn push(&mut self, action: HealthAction) {
        self.actions.push(action);
    }
}
