//! When a backend is next checked, and how.

use std::time::Duration;

use tokio::time::Instant;

use super::connections::Role;
use super::output::StepOutput;
use super::probe::CheckKind;
use super::rank::Assessment;
use super::state::BackendState;

pub struct Schedule {
    pub priority: CheckPriority,
    /// A read that the canary has yet to make there.
    pub canary: Option<String>,
    /// When its last full check began.
    tried: Option<Instant>,
    /// When it last passed, failed, or took a renewal.
    known: Instant,
    /// Between 0.8 and 1.2, so that a fleet does not act in step.
    jitter: f64,
    /// How many checks in a row have failed.
    pub failures: u32,
    /// A check at this time, whatever else holds.
    pub check_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CheckPriority {
    None,
    /// For evidence that a caller could fake, such as a failed request.
    Low,
    /// For the proxy's own evidence, such as a late ping.
    High,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self {
            priority: CheckPriority::High,
            canary: None,
            tried: None,
            known: now,
            jitter: 1.0,
            failures: 0,
            check_at: None,
        }
    }

    /// Asks for a full check.
    pub fn request_check(&mut self, priority: CheckPriority) {
        self.priority = self.priority.max(priority);
    }

    /// Restarts the wait for the next probe, because the backend has just passed or failed.
    pub fn restart_timer(&mut self, now: Instant, random: &mut fastrand::Rng) {
        self.known = now;
        self.jitter = 0.8 + 0.4 * random.f64();
    }

    /// The evaluation to open now, if any. Only a full check takes the place of one that is `running`.
    pub fn next(
        &mut self,
        assessment: &Assessment,
        role: Role,
        running: Option<&CheckKind>,
        output: &mut StepOutput,
    ) -> Option<CheckKind> {
        let timing = output.timing.clone();
        let gap = match (self.priority, running) {
            (_, Some(CheckKind::Full)) => return None,
            (CheckPriority::High, _) => Some(timing.high_priority_gap()),
            (CheckPriority::Low, None) => Some(timing.low_priority_gap()),
            _ => None,
        };
        let requested = gap.is_some_and(|gap| self.tried.is_none_or(|tried| output.reached(tried + gap)));
        let pause = self.pause(assessment, role, output).map(|pause| pause.mul_f64(self.jitter));
        let due = [pause.map(|pause| self.known + pause), self.check_at].into_iter().flatten().min();
        let due = due.is_some_and(|time| output.reached(time));
        // A canary read waits for seconds on a failed backend, so a full check that is due replaces it.
        let kind = match running {
            _ if requested || (due && !assessment.works) => CheckKind::Full,
            Some(_) => return None,
            None if let Some(path) = self.canary.take() => return Some(CheckKind::Stall(path)),
            None if due => CheckKind::Routine,
            None => return None,
        };
        self.check_at.take_if(|time| output.now >= *time);
        if kind == CheckKind::Full {
            self.priority = CheckPriority::None;
            self.tried = Some(output.now);
        }
        Some(kind)
    }

    fn pause(&self, assessment: &Assessment, role: Role, output: &StepOutput) -> Option<Duration> {
        let timing = &output.timing;
        if assessment.works {
            let matters = role == Role::InUse || assessment.state == BackendState::Recovering;
            return (role != Role::Spare).then(|| timing.probe_interval(matters));
        }
        let remote = assessment.member.departed || assessment.member.verified.is_none();
        let limit = if role == Role::InUse { timing.retry_limit_in_use() } else { timing.probe_interval(!remote) };
        Some(timing.retry(self.failures, limit))
    }
}
