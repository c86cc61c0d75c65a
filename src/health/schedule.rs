//! When a backend is next checked, and how.

use std::time::Duration;

use tokio::time::Instant;

use super::connections::Role;
use super::output::Agenda;
use super::probe::CheckKind;
use super::rank::Assessment;
use super::state::BackendState;

pub struct Schedule {
    pub urge: Urge,
    /// A read that the canary has yet to make there.
    pub canary: Option<String>,
    /// When its last full check began.
    tried: Option<Instant>,
    /// When it last passed, failed, or took a renewal.
    known: Instant,
    /// Between 0.8 and 1.2, so that a fleet does not act in step.
    jitter: f64,
    /// In a row.
    pub failures: u32,
    /// A check at this time, whatever else holds.
    pub appointment: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urge {
    None,
    /// Grounds that a caller could make up.
    Hearsay,
    /// Our own evidence.
    Alarm,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self { urge: Urge::Alarm, canary: None, tried: None, known: now, jitter: 1.0, failures: 0, appointment: None }
    }

    /// Asks for a full check.
    pub fn urge(&mut self, urge: Urge) {
        self.urge = self.urge.max(urge);
    }

    /// Its health has just been seen, for better or worse.
    pub fn seen(&mut self, now: Instant, random: &mut fastrand::Rng) {
        self.known = now;
        self.jitter = 0.8 + 0.4 * random.f64();
    }

    /// The trial to open now, if any. Only a full check takes the place of one that is `running`.
    pub fn next(
        &mut self,
        standing: &Assessment,
        role: Role,
        running: Option<&CheckKind>,
        agenda: &mut Agenda,
    ) -> Option<CheckKind> {
        let timing = agenda.timing.clone();
        let gap = match (self.urge, running) {
            (_, Some(CheckKind::Full)) => return None,
            (Urge::Alarm, _) => Some(timing.alarm_gap()),
            (Urge::Hearsay, None) => Some(timing.hearsay_gap()),
            _ => None,
        };
        let urged = gap.is_some_and(|gap| self.tried.is_none_or(|tried| agenda.reached(tried + gap)));
        let pause = self.pause(standing, role, agenda).map(|pause| pause.mul_f64(self.jitter));
        let due = [pause.map(|pause| self.known + pause), self.appointment].into_iter().flatten().min();
        let due = due.is_some_and(|time| agenda.reached(time));
        // A canary sits on a failed backend for seconds, and must not hold up what its next check leads to.
        let charge = match running {
            _ if urged || (due && !standing.works) => CheckKind::Full,
            Some(_) => return None,
            None if let Some(path) = self.canary.take() => return Some(CheckKind::Stall(path)),
            None if due => CheckKind::Routine,
            None => return None,
        };
        self.appointment.take_if(|time| agenda.now >= *time);
        if charge == CheckKind::Full {
            (self.urge, self.tried) = (Urge::None, Some(agenda.now));
        }
        Some(charge)
    }

    fn pause(&self, standing: &Assessment, role: Role, agenda: &Agenda) -> Option<Duration> {
        let timing = &agenda.timing;
        if standing.works {
            let matters = role == Role::InUse || standing.state == BackendState::Recovering;
            return (role != Role::Spare).then(|| timing.probe_interval(matters));
        }
        let remote = standing.member.departed || standing.member.verified.is_none();
        let limit = if role == Role::InUse { timing.retry_limit_in_use() } else { timing.probe_interval(!remote) };
        Some(timing.retry(self.failures, limit))
    }
}
