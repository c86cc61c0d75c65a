//! What every part of one step shares: the time, the budget, the actions so far, and when the core must next run.

use tokio::time::Instant;

use super::message::HealthAction;
use super::timing::Timing;
use crate::policy::load::LoadBudget;

pub struct StepOutput {
    pub now: Instant,
    pub timing: Timing,
    pub budget: LoadBudget,
    /// When any server last answered promptly, which shows that neither this host's link nor all servers are slow.
    pub last_prompt: Instant,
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

    pub fn push(&mut self, action: HealthAction) {
        self.actions.push(action);
    }
}
