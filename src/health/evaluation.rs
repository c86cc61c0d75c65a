//! One examination of one backend, from its first check to a verdict.
//!
//! A backend that does not pass is left only if another does: when all fail together, or our own link blinks, a move
//! would gain nothing. Unless it has plainly refused, the witness must pass twice, and the suspect must fail a
//! question that was put between the two. So the end of a shared fault never passes for a fault of one.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::checks::{Checks, Progress};
use super::connections::Network;
use super::message::{Check, CheckId};
use super::output::Agenda;
use super::peer_check::{Finding, PeerResult, Search};
use super::probe::{CheckFailure, CheckKind, Question};
use super::state::Cause;
use super::tracker::Witness;

#[derive(Debug)]
pub enum Verdict {
    /// With the check whose new connection passed where the old one was silent.
    Passed(Option<CheckId>),
    /// This check's new connection led to a server that works, and the old ones lead to one that does not.
    Moved(CheckId),
    Failed(CheckFailure, Witness),
    /// It showed nothing, or needs a full check to tell what.
    Undecided(Option<CheckFailure>),
}

/// What a trial works with.
pub struct Context<'a> {
    pub agenda: &'a mut Agenda,
    pub checks: &'a mut Checks,
    pub network: &'a mut Network,
    /// The check for each backend that may be a witness, best first. `None` while nothing depends on the suspect.
    pub witnesses: Option<Vec<Check>>,
    /// A new connection to the suspect may lead to another server.
    pub may_hide: bool,
    /// The suspect has been failing for long.
    pub lasting: bool,
}

pub struct Evaluation {
    pub charge: CheckKind,
    pub began: Instant,
    check: Check,
    stage: Stage,
}

enum Stage {
    Seeking(Search),
    /// A witness has passed, and the suspect has been asked again. It `was_silent` through a whole round before.
    Confirming {
        first: PeerResult,
        again: CheckId,
        search: Search,
        was_silent: bool,
    },
    /// A new connection to the same address has passed, and the old one has been asked again.
    Comparing {
        again: CheckId,
    },
}

impl Evaluation {
    pub fn open(charge: CheckKind, check: Check, checks: &mut Checks, agenda: &mut Agenda) -> Self {
        checks.start(check.clone(), check.address, agenda);
        Self { charge, began: agenda.now, check, stage: Stage::Seeking(Search::default()) }
    }

    pub fn step(&mut self, court: &mut Context) -> Option<Verdict> {
        let timing = court.agenda.timing.clone();
        let round_trip = court.network.to(self.suspect()).round_trip();
        if self.own(court.checks).any(|(_, check)| !check.fresh && check.has_passed()) {
            return Some(Verdict::Passed(None));
        }
        let latest = self.own(court.checks).filter_map(|(_, check)| check.fault()).next_back();
        let fault = latest.map(|(at, fault)| (at, fault.clone()));
        let cause = fault.as_ref().map(|(_, fault)| fault.cause());
        let least_wait = self.began + timing.least_wait(round_trip);
        match (&self.charge, cause) {
            (_, Some(None)) | (CheckKind::Routine, Some(_)) => return Some(Verdict::Undecided(fault.map(|it| it.1))),
            (CheckKind::Routine, None) => return court.agenda.reached(least_wait).then_some(Verdict::Undecided(None)),
            (CheckKind::Stall(_), Some(Some(cause))) if cause != Cause::Stalled => {
                return Some(Verdict::Undecided(fault.map(|it| it.1)));
            }
            (CheckKind::Stall(_), None) if !court.agenda.reached(least_wait) => return None,
            _ => {}
        }

        let passed_anew = self.own(court.checks).find_map(|(id, check)| Some((id, check.pass(round_trip)?.1)));
        if let Some((fresh, took)) = passed_anew {
            return self.compare(fresh, took, court);
        }
        let trying_anew = self.try_anew(round_trip, court);
        // No route to it is as much silence as no answer, and may as well be our own link's.
        let answered = fault.as_ref().filter(|(_, fault)| fault.cause() != Some(Cause::Silent));
        let seeks = answered.is_some() || court.agenda.reached(self.began + timing.check_is_late(round_trip));
        let finding = if seeks { self.hear_witnesses(answered.map(|it| &it.1), court) } else { Finding::Pending };
        let nobody = match finding {
            Finding::Passed(_) => {
                return Some(Verdict::Failed(self.describe(fault.map(|it| it.1), court), Witness::Found));
            }
            Finding::Nobody => true,
            Finding::Pending => false,
        };

        let farthest = court.network.longest_round_trip();
        let timeout = timing.check_timeout(farthest);
        let limit = match (&self.stage, &fault) {
            (Stage::Confirming { .. }, _) if nobody => court.agenda.now,
            (Stage::Confirming { .. }, _) => self.began + 2 * timeout,
            (_, Some((at, _))) if nobody && !trying_anew => *at,
            (_, Some((at, _))) if !court.lasting && !trying_anew => *at + timing.witness_wait(farthest),
            _ => self.began + timeout,
        };
        let witness = if court.witnesses.is_some() { Witness::Lacking } else { Witness::Unasked };
        court.agenda.reached(limit).then(|| match self.charge {
            CheckKind::Stall(_) => Verdict::Undecided(None),
            _ => Verdict::Failed(self.describe(fault.map(|it| it.1), court), witness),
        })
    }

    fn suspect(&self) -> SocketAddr {
        self.check.address
    }

    /// The suspect's checks, oldest first.
    fn own<'a>(&self, checks: &'a Checks) -> impl DoubleEndedIterator<Item = (CheckId, &'a Progress)> + use<'a> {
        let suspect = self.suspect();
        checks.of(suspect).filter(move |(_, check)| check.address == suspect)
    }

    fn ask(&self, fresh: bool, court: &mut Context) -> CheckId {
        court.checks.start(Check { fresh, ..self.check.clone() }, self.suspect(), court.agenda)
    }

    /// Whether the first check's connection leads to a server that answers, if only pings. `None` if it has none.
    fn is_connected(&self, court: &mut Context) -> Option<bool> {
        let (_, first) = self.own(court.checks).next().filter(|(_, first)| first.sent.is_some())?;
        Some(first.ended.is_some() || first.follow_with_ping(court.network, court.agenda))
    }

    /// The fault may lie with the connection: a forgotten flow, or a floating address that has moved on. Returns
    /// whether a check on a new one is running.
    fn try_anew(&self, round_trip: Duration, court: &mut Context) -> bool {
        let connected = self.is_connected(court);
        if let Some((_, fresh)) = self.own(court.checks).rfind(|(_, check)| check.fresh) {
            return fresh.ended.is_none();
        }
        let has_failed = self.own(court.checks).any(|(_, check)| check.ended.is_some());
        let worth_it = match connected {
            Some(connected) => !connected || court.may_hide,
            None => court.may_hide && !has_failed,
        };
        let suspect_at = self.began + court.agenda.timing.connection_is_suspect(round_trip);
        let due = worth_it && (has_failed || court.agenda.reached(suspect_at));
        if due {
            self.ask(true, court);
        }
        due
    }

    /// Weighs the old connection against a new one that passed after working for `took`.
    fn compare(&mut self, fresh: CheckId, took: Duration, court: &mut Context) -> Option<Verdict> {
        let timing = court.agenda.timing.clone();
        let round_trip = court.network.to(self.suspect()).round_trip();
        let waited = court.agenda.reached(self.began + timing.least_wait(round_trip));
        let Stage::Comparing { again } = self.stage else {
            match self.is_connected(court).filter(|_| court.may_hide) {
                None => return Some(Verdict::Passed(Some(fresh))),
                // It may only be sitting out a blink. It keeps its place, so that its server is checked again.
                Some(false) => return waited.then_some(Verdict::Passed(None)),
                Some(true) => self.stage = Stage::Comparing { again: self.ask(false, court) },
            }
            return None;
        };
        if Self::has_failed(again, took, court) && waited && took < timing.prompt_witness() {
            return Some(Verdict::Moved(fresh));
        }
        let limit = self.began + timing.check_timeout(round_trip) + timing.sat_on(took.min(timing.prompt_witness()));
        court.agenda.reached(limit).then_some(Verdict::Undecided(None))
    }

    /// Whether a check has had a bad answer, or none in far longer than a witness `took`.
    fn has_failed(check: CheckId, took: Duration, court: &mut Context) -> bool {
        let span = court.agenda.timing.sat_on(took);
        court.checks.get(check).is_some_and(|check| {
            let answered = check.fault().is_some_and(|(_, fault)| fault.cause() != Some(Cause::Silent));
            answered || check.is_sat_on(span, court.network, court.agenda)
        })
    }

    /// Finds a pass only when that condemns the suspect, whose latest bad answer is `fault`.
    fn hear_witnesses(&mut self, fault: Option<&CheckFailure>, court: &mut Context) -> Finding {
        let Context { agenda, checks, network, witnesses: Some(witnesses), lasting, .. } = court else {
            return Finding::Nobody;
        };
        let timing = agenda.timing.clone();
        let suspect = self.suspect();
        let round_trip = network.to(suspect).round_trip();
        let heard = network.to(suspect).heard();
        let silent_since = |time| self.charge == CheckKind::Full && heard <= Some(time);
        let is_plain = fault.is_some_and(|fault| !matches!(fault.cause(), Some(Cause::Unready | Cause::Stalled)));
        let (first, was_silent) = match &mut self.stage {
            Stage::Comparing { .. } => return Finding::Pending,
            Stage::Seeking(search) => {
                let is_silent = fault.is_none() && silent_since(self.began);
                match search.step(suspect, is_silent, witnesses.iter(), checks, network, agenda) {
                    Finding::Passed(first) if !is_plain => (first, false),
                    finding => return finding,
                }
            }
            Stage::Confirming { first, .. } if is_plain && first.took.is_some() => return Finding::Passed(*first),
            Stage::Confirming { first, again, search, was_silent } => {
                // A server that sits on the question must not pass for silent because nothing else was asked of it.
                checks.get(*again).into_iter().for_each(|again| _ = again.follow_with_ping(network, agenda));
                let chance = timing.second_chance(round_trip);
                if !agenda.reached((first.at + chance).max(self.began + timing.least_wait(round_trip))) {
                    return Finding::Pending;
                }
                let is_silent = silent_since(first.at);
                let same = witnesses.iter().filter(|check| check.address == first.witness);
                let second = match search.step(suspect, is_silent, same.chain(&*witnesses), checks, network, agenda) {
                    Finding::Passed(second) => second,
                    finding => return finding,
                };
                // A slow pass may have sat out a blink of our own link, in which the suspect could not be heard.
                let counts = second.took.filter(|took| *lasting || *took < timing.prompt_witness());
                let is_guilty = match counts {
                    _ if is_silent => counts.is_some() || *was_silent,
                    Some(took) => Self::has_failed(*again, took, court),
                    None => false,
                };
                if is_guilty {
                    return Finding::Passed(second);
                }
                let echo_is_overdue = second.at + chance.max(timing.sat_on(counts.unwrap_or_default()));
                if !is_silent && counts.is_some() && !court.agenda.reached(echo_is_overdue) {
                    return Finding::Pending;
                }
                (second, is_silent)
            }
        };
        let fresh = self.is_connected(court) == Some(false) && self.charge == CheckKind::Full;
        self.stage = Stage::Confirming { first, again: self.ask(fresh, court), search: Search::default(), was_silent };
        Finding::Pending
    }

    /// What is wrong with the suspect, whose latest check ended with `fault`, if any has ended.
    fn describe(&self, fault: Option<CheckFailure>, court: &mut Context) -> CheckFailure {
        let links = court.network.to(self.suspect());
        let is_silent = match &self.stage {
            Stage::Confirming { first, .. } => links.heard() <= Some(first.at),
            _ => links.heard() <= Some(self.began) || links.is_unheard(),
        };
        let asks_cache = self.check.questions.iter().any(|question| matches!(question, Question::Cached(_)));
        fault.unwrap_or_else(|| match (is_silent, asks_cache) {
            (true, _) => CheckFailure::silent(),
            (false, true) => CheckFailure::stalled(),
            (false, false) => CheckFailure::hung(),
        })
    }
}
