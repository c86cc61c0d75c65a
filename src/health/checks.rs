//! The checks that have been ordered, and what has come of each.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::connections::Network;
use super::message::{Action, Check, CheckId, ConnectionId};
use super::output::Agenda;
use super::probe::{CheckFailure, Question};

#[derive(Default)]
pub struct Checks {
    checks: BTreeMap<CheckId, Progress>,
    made: u64,
}

pub struct Progress {
    pub address: SocketAddr,
    pub fresh: bool,
    /// It asks whether the backend is ready, so a pass says that it works.
    pub general: bool,
    /// The backend on trial, which is another for a witness's check. `None` once that trial is over.
    pub trial: Option<SocketAddr>,
    pub began: Instant,
    pub sent: Option<(Instant, ConnectionId)>,
    pub ended: Option<(Instant, Result<(), CheckFailure>)>,
}

impl Progress {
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
    pub fn follow_with_ping(&self, network: &mut Network, agenda: &mut Agenda) -> bool {
        let late = agenda.timing.check_is_late(network.to(self.address).round_trip());
        self.is_sat_on(late, network, agenda)
    }

    /// Whether the server is known to have had the questions for `span`, and not answered. A later ping on the same
    /// connection has come back, so no loss or delay in the network can be the reason.
    pub fn is_sat_on(&self, span: Duration, network: &mut Network, agenda: &mut Agenda) -> bool {
        self.ended.is_none()
            && self.sent.is_some_and(|(sent, link)| network.to(self.address).echoes(link, sent + span, agenda))
    }
}

impl Checks {
    pub fn start(&mut self, check: Check, trial: SocketAddr, agenda: &mut Agenda) -> CheckId {
        self.made += 1;
        let id = CheckId(self.made);
        let progress = Progress {
            address: check.address,
            fresh: check.fresh,
            general: check.questions.contains(&Question::Ready),
            trial: Some(trial),
            began: agenda.now,
            sent: None,
            ended: None,
        };
        self.checks.insert(id, progress);
        agenda.order(Action::Check(id, check));
        agenda.again();
        id
    }

    pub fn get(&self, id: CheckId) -> Option<&Progress> {
        self.checks.get(&id)
    }

    pub fn get_mut(&mut self, id: CheckId) -> Option<&mut Progress> {
        self.checks.get_mut(&id)
    }

    /// Those of one trial, oldest first.
    pub fn of(&self, trial: SocketAddr) -> impl DoubleEndedIterator<Item = (CheckId, &Progress)> {
        self.checks.iter().filter(move |(_, check)| check.trial == Some(trial)).map(|(id, check)| (*id, check))
    }

    /// Ends a trial's checks. If they `linger`, the newest to each backend stays open: a hung server answers it the
    /// moment that it recovers, which no affordable polling would see.
    pub fn close(&mut self, trial: SocketAddr, linger: bool, agenda: &mut Agenda) {
        let mut newest = BTreeMap::new();
        let lingering = self.of(trial).filter(|(_, check)| linger && !check.fresh && !check.has_passed());
        newest.extend(lingering.map(|(id, check)| (check.address, id)));
        self.forget(agenda, |id, check| match newest.get(&check.address) {
            Some(kept) if *kept == id => false,
            Some(_) if check.trial.is_none() => true,
            _ => check.trial == Some(trial),
        });
        self.checks.values_mut().filter(|check| check.trial == Some(trial)).for_each(|check| check.trial = None);
    }

    pub fn forget(&mut self, agenda: &mut Agenda, unwanted: impl Fn(CheckId, &Progress) -> bool) {
        for (id, _) in self.checks.extract_if(.., |id, check| unwanted(*id, check)) {
            agenda.order(Action::Forget(id));
        }
    }
}
