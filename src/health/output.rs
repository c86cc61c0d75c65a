//! What one step of the core has decided: its actions, and when it must next run.

use tokio::time::Instant;

use super::message::HealthAction;
use super::timing::Timing;

pub struct StepOutput {
    pub now: Instant,
    pub timing: Timing,
    pub actions: Vec<HealthAction>,
    pub wake: Instant,
}

impl StepOutput {
    /// Whether that time has come. If it has not, the core will run again when it does.
    pub fn reached(&mut self, time: Instant) -> bool {
        if self.now < time {
            self.wake = self.wake.min(time);
        }
        self.now >= time
    }

    /// Asks for another step at once, because something has changed that an earlier part of this one would have acted
    /// on.
    pub fn step_again(&mut self) {
        self.wake = self.now;
    }

    pub fn push(&mut self, action: HealthAction) {
        self.actions.push(action);
    }
}
