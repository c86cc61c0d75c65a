//! When a backend is next checked, how, and from which part of the budget.

use std::time::Duration;

use tokio::time::Instant;

use super::assessment::Assessment;
use super::connections::Role;
use super::message::ConnectionId;
use super::output::StepOutput;
use super::probe::CheckKind;
use super::state::{BackendState, Cause};
use crate::policy::load::Urgency;

pub struct Schedule {
    /// A full check has been asked for.
    pub requested: Option<Urgency>,
    /// A read that the canary has yet to make there.
    pub canary: Option<String>,
    /// Behind one address, the connections on which it has yet to be made.
    pub canary_connections: Vec<ConnectionId>,
    /// Until then the lookout vouches for it, and the canary's read is put off.
    pub vouched_until: Option<Instant>,
    /// A check at this time, whatever else holds.
    pub check_at: Option<Instant>,
    /// How many checks in a row have failed.
    pub failures: u32,
    /// When its last full check began.
    tried: Option<Instant>,
    /// When it last passed, failed, or took a renewal.
    known: Instant,
    /// Between 0.8 and 1.2, so that a fleet does not act in step.
    jitter: f64,
    suspected: Option<Instant>,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self {
            requested: Some(Urgency::Alarm),
            canary: None,
            canary_connections: Vec::new(),
            vouched_until: None,
            check_at: None,
            failures: 0,
            tried: None,
            known: now,
            jitter: 1.0,
            suspected: None,
        }
    }

    pub fn request(&mut self, urgency: Urgency) {
        self.requested = self.requested.max(Some(urgency));
    }

    /// Asks for a check of a failed backend, because another has recovered. It first gets a moment to recover too.
    pub fn request_after_news(&mut self, urgency: Urgency, now: Instant) {
        self.tried = Some(now);
        self.request(urgency);
    }

    /// Returns whether the coordinator's suspicion is acted on. One that has gone wrong must not set our pace.
    pub fn suspect(&mut self, urgency: Urgency, output: &StepOutput) -> bool {
        self.vouched_until = None;
        // A whole fleet's checks would sink a server that is only the last to work off its backlog.
        let accepted = !output.budget.was_lately_slow()
            && self.suspected.is_none_or(|last| output.now >= last + output.timing.check_gap(Urgency::Routine));
        if accepted {
            self.suspected = Some(output.now);
            self.request(urgency);
        }
        accepted
    }

    /// Restarts the wait for the next probe, because the backend has just passed or failed.
    pub fn restart_timer(&mut self, now: Instant, random: &mut fastrand::Rng) {
        self.known = now;
        self.jitter = 0.8 + 0.4 * random.f64();
    }

    pub fn reset_backoff(&mut self) {
        if std::mem::take(&mut self.failures) > 0 {
            self.requested = None;
        }
    }

    /// The evaluation that is due, if any. Only a full check takes the place of one that is `running`.
    pub fn due(
        &mut self,
        backend: &Assessment,
        role: Role,
        is_busy: bool,
        running: Option<&CheckKind>,
        output: &mut StepOutput,
    ) -> Option<(CheckKind, Urgency)> {
        let is_vouched_for = self.vouched_until.is_some_and(|until| !output.reached(until));
        let pause = match backend.works && is_busy && output.slow_storage().is_some() {
            true => Some(output.timing.slow_probe_interval()),
            false => self.pause(backend, role, is_vouched_for, output),
        };
        let pause = pause.map(|pause| pause.mul_f64(self.jitter));
        let timer = [pause.map(|pause| self.known + pause), self.check_at].into_iter().flatten().min();
        let is_time = timer.is_some_and(|time| output.reached(time));
        let all_slow = output.budget.is_all_slow();
        if all_slow && role < Role::InUse && backend.works {
            // Dropped, not put off: a fleet that caught up afterwards would bring the trouble back.
            self.requested = None;
            if is_time {
                self.known = output.now;
            }
            return None;
        }
        self.requested.take_if(|urgency| all_slow && *urgency == Urgency::Routine);
        let requested = self.requested.filter(|urgency| {
            (running.is_none() || *urgency > Urgency::Routine)
                && self.tried.is_none_or(|tried| output.reached(tried + output.timing.check_gap(*urgency)))
        });
        // Looking for a server that is gone costs nothing, and one that is in use may be holding up writes or watches.
        let is_missed = match backend.cause {
            Some(Cause::Refused | Cause::ShuttingDown) => true,
            Some(Cause::Silent) => role >= Role::InUse,
            _ => role == Role::InUse && !all_slow,
        };
        let timed = match role {
            _ if backend.works && is_busy && output.slow_storage().is_some() => Urgency::Reserve,
            Role::InUse if output.slow_storage().is_some() => Urgency::Alarm,
            _ if is_missed || (all_slow && role == Role::Active) => Urgency::Alarm,
            _ => Urgency::Routine,
        };
        // A canary read waits for seconds on a failed backend, so a full check that is due replaces it.
        let full = requested.max((is_time && (all_slow || !backend.works)).then_some(timed));
        let is_cooling_down = output.budget.is_cooling_down();
        match (running, full.filter(|urgency| *urgency > Urgency::Routine || !is_cooling_down)) {
            (Some(CheckKind::Full), _) => None,
            (_, Some(urgency)) => Some((CheckKind::Full, urgency)),
            (Some(_), None) => None,
            (None, None) if let Some(read) = self.canary.as_ref().filter(|_| !is_vouched_for) => {
                // A stall has no other sign, so this goes before the rest of the upkeep.
                let urgency = match output.slow_storage() {
                    _ if self.canary_connections.len() > 1 && !all_slow => Urgency::Routine,
                    Some(_) => Urgency::Reserve,
                    None if all_slow || is_cooling_down => Urgency::Routine,
                    None => Urgency::Alarm,
                };
                Some((CheckKind::Stall(read.clone()), urgency))
            }
            (None, None) => (is_time && !is_cooling_down).then_some((CheckKind::Routine, Urgency::Routine)),
        }
    }

    /// The evaluation that was due has begun.
    pub fn began(&mut self, kind: &CheckKind, now: Instant) {
        match kind {
            CheckKind::Stall(_) => {
                self.canary_connections.pop();
                self.canary.take_if(|_| self.canary_connections.is_empty());
                return;
            }
            CheckKind::Routine => {}
            CheckKind::Full => {
                self.requested = None;
                self.tried = Some(now);
            }
        }
        self.check_at.take_if(|time| now >= *time);
    }

    fn pause(&self, backend: &Assessment, role: Role, is_vouched_for: bool, output: &StepOutput) -> Option<Duration> {
        let timing = &output.timing;
        if backend.works {
            let is_watched = role == Role::Active || (role == Role::InUse && !is_vouched_for);
            let matters = is_watched || backend.state == BackendState::Recovering;
            return (role != Role::Spare).then(|| timing.probe_interval(matters));
        }
        let remote = backend.member.departed || backend.member.verified.is_none();
        let limit = match backend.cause {
            Some(Cause::Throttled) => return Some(timing.probe_interval(true)),
            Some(Cause::Hung | Cause::Unready) if output.budget.is_all_slow() => {
                return Some(timing.probe_interval(true));
            }
            Some(Cause::Silent) if role == Role::InUse => timing.retry_limit_in_use(),
            _ if role == Role::Active => timing.retry_limit_in_use(),
            // A frozen server's kernel queues each handshake, and the server pays for them all when it wakes. It then
            // answers its ping, which prompts a check anyway.
            Some(Cause::Silent) if !remote => return Some(timing.probe_interval(true)),
            _ => timing.probe_interval(!remote),
        };
        Some(timing.retry(self.failures, limit))
    }
}
