//! What follows from an evaluation's verdict.

use std::net::SocketAddr;

use tokio::time::Instant;

use super::Core;
use crate::health::canary::{self};
use crate::health::checks::CheckProgress;
use crate::health::evaluation::{Evaluation, Verdict};
use crate::health::message::{CheckId, HealthAction, Leave};
use crate::health::phase::{HealthFinding, Phase};
use crate::health::probe::CheckKind;
use crate::health::state::Cause;
use crate::policy::load::{SharedTrouble, Urgency, WATCH_MOVE};

impl Core {
    pub(super) fn conclude(&mut self, address: SocketAddr, evaluation: Evaluation, verdict: Verdict) {
        let is_active = self.backends.active() == Some(address);
        let mut lingers = false;
        match verdict {
            Verdict::Passed(fresh) => self.conclude_pass(address, evaluation, fresh),
            Verdict::Moved(fresh) => {
                let dialled = self.checks.get(fresh).map_or(evaluation.began, |fresh| fresh.began);
                self.connections.to(address).abandon_before(dialled, evaluation.connection(), &mut self.output);
                self.conclude_pass(address, evaluation, Some(fresh));
            }
            Verdict::Failed(failure, finding) => {
                lingers = matches!(finding, HealthFinding::FailedWithAll | HealthFinding::FailedUnwitnessed);
                if let (CheckKind::Stall(read), false) = (&evaluation.kind, lingers) {
                    self.probe_paths.cached = Some(read.clone());
                }
                self.mark_unanswered(address, evaluation.began, !lingers);
                if self.backends.failed(address, failure, finding, &mut self.output) {
                    self.evacuated(address);
                }
            }
            // The active one is left only when a renewal succeeds elsewhere.
            Verdict::Throttled(_)
                if matches!(evaluation.kind, CheckKind::Stall(_)) || (is_active && self.backends.works(address)) =>
            {
                self.backends.undecided(address, &self.output);
            }
            Verdict::Throttled(failure) => {
                self.backends.failed(address, failure, HealthFinding::FailedUnwitnessed, &mut self.output);
                if self.backends.ranking.iter().all(|backend| backend.cause.is_some()) {
                    self.output.budget.enter_all_slow(SharedTrouble { is_overload: true, refuses_writes: false });
                }
            }
            Verdict::Undecided(failure) => match (evaluation.kind, failure.map(|failure| failure.cause())) {
                (CheckKind::Stall(_), Some(Some(Cause::Denied))) if is_active => self.probe_paths.lease = None,
                (_, cause) => {
                    self.backends.undecided(address, &self.output);
                    let is_our_fault = cause == Some(None);
                    self.backends.request_check(address, if is_our_fault { Urgency::Routine } else { Urgency::Alarm });
                }
            },
        }
        self.checks.close(address, lingers, &mut self.output);
    }

    /// Ends an evaluation that passed. If it passed only on the `fresh` check's connection, that replaces the old one.
    fn conclude_pass(&mut self, address: SocketAddr, evaluation: Evaluation, fresh: Option<CheckId>) {
        if let Some((fresh, record)) = fresh.zip(self.backends.records.get_mut(&address)) {
            self.output.push(HealthAction::Adopt(fresh));
            record.version.invalidate();
            self.backends.rerank(&mut self.output);
        }
        match evaluation.kind {
            CheckKind::Stall(read) => {
                self.probe_paths.lease = Some(canary::lease_of(&read).to_owned());
                self.backends.record_success(address, self.output.now);
            }
            CheckKind::Routine if !self.backends.works(address) => {}
            CheckKind::Routine | CheckKind::Full => self.record_pass(address, evaluation.began, false),
        }
    }

    /// Records a pass. If it `is_news`, failed backends that are still in use for lack of a witness are checked again,
    /// since they may have one now.
    pub(super) fn record_pass(&mut self, address: SocketAddr, began: Instant, is_news: bool) {
        let is_news = is_news || !self.backends.works(address);
        self.backends.passed(address, began, &mut self.output);
        for evaluation in self.backends.records.values_mut().filter_map(|record| record.evaluation.as_mut()) {
            evaluation.witness_recovered(address, began, &self.checks);
        }
        let active = self.backends.active();
        for (address, record) in
            self.backends.records.iter_mut().filter(|(_, record)| is_news && record.failure.is_some())
        {
            let is_idle = record.evaluation.as_ref().is_none_or(|evaluation| evaluation.kind != CheckKind::Full);
            if is_idle && (active == Some(*address) || self.connections.to(*address).is_busy()) {
                record.schedule.request_after_news(record.urgency_with_witness(), self.output.now);
            }
        }
    }

    /// Pays for the watches that now leave a backend. If it has long been silent, also cuts what still waits on it.
    fn evacuated(&mut self, address: SocketAddr) -> Option<()> {
        let (silence, witnessed) = self.cut_after(address);
        let Self { output, backends, connections, .. } = self;
        let conns = connections.to(address);
        let record = backends.records.get_mut(&address)?;
        if record.schedule.failures == 1 && conns.is_busy() {
            output.budget.charge(WATCH_MOVE);
        }
        record.cause().filter(|cause| *cause == Cause::Silent)?;
        record.silent_since.take_if(|since| conns.heard() > Some(*since));
        let since = *record.silent_since.get_or_insert(output.now);
        let due = (since + witnessed).max(conns.heard().unwrap_or(since) + silence);
        if output.now >= due {
            conns.close_all(output);
            output.push(HealthAction::Leave(address, Leave::Severed));
        } else {
            // A check takes this long, and must end with a witness's pass.
            record.schedule.check_at = due.checked_sub(output.timing.least_wait(conns.round_trip()));
        }
        Some(())
    }

    /// The would-be witnesses that have answered neither their check nor their ping since the evaluation `began` are
    /// checked too. If another `outran` them, they must not be next in line meanwhile. The same goes for those that
    /// were never asked during a fault of all.
    fn mark_unanswered(&mut self, suspect: SocketAddr, began: Instant, outran: bool) {
        let last_pass = self.checks.of(suspect).rfind(|(_, check)| check.has_passed()).map(|(id, _)| id);
        let shared_fault = self.backends.records.get(&suspect).filter(|record| record.phase == Phase::Suspect);
        let shared_since = shared_fault.and_then(|record| record.failing_since).filter(|_| outran);
        for (address, record) in self.backends.records.iter_mut().filter(|(at, it)| **at != suspect && it.phase.works())
        {
            let conns = self.connections.to(*address);
            let unanswered =
                self.checks.of(suspect).find(|(_, check)| check.address == *address && check.ended.is_none());
            let is_silent = conns.has_late_ping() && conns.heard() <= Some(began);
            if unanswered.is_some() || is_silent || record.answered < shared_since {
                record.schedule.request(Urgency::Alarm);
                let is_behind =
                    |(id, check): (CheckId, &CheckProgress)| Some(id) < last_pass && record.passed < Some(check.began);
                record.outrun = outran && unanswered.is_none_or(is_behind);
            }
        }
    }
}
