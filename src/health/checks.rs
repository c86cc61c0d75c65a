//! The checks that have been started, and the result of each.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::connections::ConnectionTable;
use super::message::{Check, CheckId, ConnectionId, HealthAction};
use super::output::StepOutput;
use super::probe::{CheckFailure, Question};
use crate::policy::load::Urgency;

#[derive(Default)]
pub struct Checks {
    checks: BTreeMap<CheckId, CheckProgress>,
    made: u64,
}

pub struct CheckProgress {
    pub address: SocketAddr,
    pub fresh: bool,
    /// It is more than a canary, so a pass says that the backend works.
    pub general: bool,
    pub reads_storage: bool,
    /// The backend under evaluation, which for a witness's check is not `address`. `None` once that evaluation is over.
    pub evaluation: Option<SocketAddr>,
    pub began: Instant,
    pub sent: Option<(Instant, ConnectionId)>,
    pub ended: Option<(Instant, Result<(), CheckFailure>)>,
}

impl CheckProgress {
    pub fn has_passed(&self) -> bool {
        matches!(self.ended, Some((_, Ok(()))))
    }

    pub fn fault(&self) -> Option<(Instant, &CheckFailure)> {
        self.ended.as_ref().and_then(|(at, result)| Some((*at, result.as_ref().err()?)))
    }

    /// When it passed, and how long the server worked on it: neither connecting nor the way there and back counts.
    pub fn pass(&self, round_trip: Duration) -> Option<(Instant, Duration)> {
        let (ended, _) = self.ended.as_ref().filter(|_| self.has_passed())?;
        let sent = self.sent.map_or(self.began, |(sent, _)| sent);
        Some((*ended, (*ended - sent).saturating_sub(round_trip)))
    }

    /// Has its connection pinged once it is late. Returns whether the pong has come, and the answer has not.
    pub fn follow_with_ping(&self, connections: &mut ConnectionTable, output: &mut StepOutput) -> bool {
        let late = output.timing.check_is_late(connections.to(self.address).round_trip());
        self.is_stuck_for(late, connections, output)
    }

    /// Whether the server is known to have had the probes for `span`, and not answered. A later ping on the same
    /// connection has come back, so no loss or delay in the network can be the reason.
    pub fn is_stuck_for(&self, span: Duration, connections: &mut ConnectionTable, output: &mut StepOutput) -> bool {
        self.ended.is_none()
            && self.sent.is_some_and(|(sent, conn)| connections.to(self.address).has_had_for(conn, sent, span, output))
    }
}

impl Checks {
    /// Starts a check if the budget allows it.
    pub fn try_start(
        &mut self,
        check: Check,
        evaluation: SocketAddr,
        urgency: Urgency,
        connections: &mut ConnectionTable,
        output: &mut StepOutput,
    ) -> Option<CheckId> {
        let cost = connections.to(check.address).cost(check.probes.len() as u32, check.fresh);
        output.budget.spend(urgency, cost).then(|| self.start(check, evaluation, connections, output))
    }

    /// Starts a check that has been paid for.
    pub fn start(
        &mut self,
        mut check: Check,
        evaluation: SocketAddr,
        connections: &mut ConnectionTable,
        output: &mut StepOutput,
    ) -> CheckId {
        check.after_pong = connections.to(check.address).has_late_ping();
        if check.after_pong {
            // They would all be sent in the moment that the server wakes, and one is enough.
            self.forget(output, |_, other| other.address == check.address && other.evaluation.is_none());
        }
        self.made += 1;
        let id = CheckId(self.made);
        let progress = CheckProgress {
            address: check.address,
            fresh: check.fresh,
            general: check.probes.iter().any(|probe| !matches!(probe, Question::Cached(_))),
            reads_storage: check.probes.iter().any(|probe| matches!(probe, Question::Stored(_))),
            evaluation: Some(evaluation),
            began: output.now,
            sent: None,
            ended: None,
        };
        self.checks.insert(id, progress);
        output.push(HealthAction::Check(id, check));
        output.reached(output.now + output.timing.check_is_late(Duration::ZERO));
        id
    }

    pub fn get(&self, id: CheckId) -> Option<&CheckProgress> {
        self.checks.get(&id)
    }

    pub fn get_mut(&mut self, id: CheckId) -> Option<&mut CheckProgress> {
        self.checks.get_mut(&id)
    }

    pub fn lingers_at(&self, address: SocketAddr) -> bool {
        self.checks.values().any(|check| {
            check.address == address && check.evaluation.is_none() && check.sent.is_some() && check.ended.is_none()
        })
    }

    /// Whether a check on this connection has yet to end.
    pub fn is_waiting_on(&self, conn: ConnectionId) -> bool {
        self.checks.values().any(|check| check.ended.is_none() && check.sent.is_some_and(|(_, on)| on == conn))
    }

    /// The checks of one evaluation, oldest first.
    pub fn of(&self, evaluation: SocketAddr) -> impl DoubleEndedIterator<Item = (CheckId, &CheckProgress)> {
        self.checks
            .iter()
            .filter(move |(_, check)| check.evaluation == Some(evaluation))
            .map(|(id, check)| (*id, check))
    }

    /// Ends an evaluation's checks. If they `linger`, the newest to each backend stays open: a hung server answers it
    /// the moment that it recovers, which no affordable polling would see.
    pub fn close(&mut self, evaluation: SocketAddr, linger: bool, output: &mut StepOutput) {
        let mut newest = BTreeMap::new();
        let lingering = self.of(evaluation).filter(|(_, check)| linger && !check.fresh && !check.has_passed());
        newest.extend(lingering.map(|(id, check)| (check.address, id)));
        self.forget(output, |id, check| match newest.get(&check.address) {
            Some(kept) if *kept == id => false,
            Some(_) if check.evaluation.is_none() => true,
            _ => check.evaluation == Some(evaluation),
        });
        for check in self.checks.values_mut().filter(|check| check.evaluation == Some(evaluation)) {
            check.evaluation = None;
        }
    }

    pub fn forget(&mut self, output: &mut StepOutput, unwanted: impl Fn(CheckId, &CheckProgress) -> bool) {
        for (id, _) in self.checks.extract_if(.., |id, check| unwanted(*id, check)) {
            output.push(HealthAction::Forget(id));
        }
    }
}
