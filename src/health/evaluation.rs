//! One evaluation of one backend, the suspect, from its first check to a verdict.
//!
//! A backend that does not pass is left only if another does: when all fail together, or our own link drops briefly, a
//! move would gain nothing. Unless the suspect has plainly refused, the witness must pass twice, and the suspect must
//! fail a probe that was sent between the two. So the end of a shared fault is never taken for a fault of one.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::checks::{CheckProgress, Checks};
use super::connections::ConnectionTable;
use super::message::{Check, CheckId, ConnectionId};
use super::output::StepOutput;
use super::peer_check::{PeerResult, SearchOutcome, WitnessSearch};
use super::phase::HealthFinding;
use super::probe::{CheckFailure, CheckKind, Question};
use super::state::Cause;
use crate::policy::load::{BudgetState, SharedTrouble, Urgency};

#[derive(Debug)]
pub enum Verdict {
    /// It passed. The check is given if its new connection passed where the old one was silent.
    Passed(Option<CheckId>),
    /// This check's new connection led to a server that works, and the old ones lead to one that does not.
    Moved(CheckId),
    Failed(CheckFailure, HealthFinding),
    /// It answered 429, which neither passes a check nor is a reason to end its watches.
    Throttled(CheckFailure),
    /// It showed nothing, or needs a full check to tell what.
    Undecided(Option<CheckFailure>),
}

/// The parts of the core that an evaluation reads and changes.
pub struct EvaluationContext<'a> {
    pub output: &'a mut StepOutput,
    pub checks: &'a mut Checks,
    pub connections: &'a mut ConnectionTable,
    /// The check for each backend that may be a witness, best first. `None` while nothing depends on the suspect.
    pub witnesses: Option<Vec<Check>>,
    /// A new connection to the suspect may lead to another server.
    pub may_hide: bool,
    /// The suspect has been failing for long.
    pub lasting: bool,
    /// What further checks may draw on.
    pub urgency: Urgency,
    /// The same for a check on a new connection.
    pub for_handshakes: Urgency,
    /// No witness is asked sooner about a suspect that answers pings, since a sound server would take as long.
    pub grace: Duration,
}

pub struct Evaluation {
    pub kind: CheckKind,
    pub began: Instant,
    pub urgency: Urgency,
    /// Nothing but its time has come.
    pub is_timed: bool,
    check: Check,
    stage: EvaluationStage,
}

enum EvaluationStage {
    Seeking(WitnessSearch),
    /// A witness has passed, and the suspect has been asked again. It `was_silent` through a whole round before.
    Confirming {
        first: PeerResult,
        again: CheckId,
        search: WitnessSearch,
        was_silent: bool,
        is_prompt: bool,
    },
    /// A new connection to the same address has passed, and the old one has been asked again.
    Comparing {
        again: CheckId,
    },
}

impl Evaluation {
    /// Its first check must have been paid for.
    pub fn start(
        kind: CheckKind,
        check: Check,
        urgency: Urgency,
        checks: &mut Checks,
        connections: &mut ConnectionTable,
        output: &mut StepOutput,
    ) -> Self {
        checks.start(check.clone(), check.address, connections, output);
        let stage = EvaluationStage::Seeking(WitnessSearch::new(Some(urgency)));
        Self { kind, began: output.now, urgency, is_timed: false, check, stage }
    }

    pub fn witness_recovered(&mut self, witness: SocketAddr, began: Instant, checks: &Checks) {
        if let EvaluationStage::Seeking(search) = &mut self.stage {
            search.ask_again(witness, began, checks);
        }
    }

    pub fn connection(&self) -> Option<ConnectionId> {
        self.check.on
    }

    /// Whether another backend has promptly answered from storage, while the suspect has not.
    pub fn has_prompt_witness(&self) -> bool {
        self.kind == CheckKind::Full && matches!(self.stage, EvaluationStage::Confirming { is_prompt: true, .. })
    }

    pub fn step(&mut self, context: &mut EvaluationContext) -> Option<Verdict> {
        let timing = context.output.timing.clone();
        let round_trip = context.connections.to(self.suspect()).round_trip();
        if self.suspect_checks(context.checks).any(|(_, check)| !check.fresh && check.has_passed()) {
            return Some(Verdict::Passed(None));
        }
        let latest = self.suspect_checks(context.checks).filter_map(|(_, check)| check.fault()).next_back();
        let fault = latest.map(|(at, fault)| (at, fault.clone()));
        let cause = fault.as_ref().map(|(_, fault)| fault.cause());
        let least_wait = self.began + timing.least_wait(round_trip);
        match (&self.kind, cause) {
            (_, Some(Some(Cause::Throttled))) => return fault.map(|(_, fault)| Verdict::Throttled(fault)),
            (_, Some(None)) | (CheckKind::Routine, Some(_)) => {
                return Some(Verdict::Undecided(fault.map(|(_, fault)| fault)));
            }
            (CheckKind::Routine, None) => {
                return context.output.reached(least_wait).then_some(Verdict::Undecided(None));
            }
            (CheckKind::Stall(_), Some(Some(cause))) if cause != Cause::Stalled => {
                return Some(Verdict::Undecided(fault.map(|(_, fault)| fault)));
            }
            (CheckKind::Stall(_), None) if !context.output.reached(least_wait) => return None,
            _ => {}
        }

        let passed_on_new =
            self.suspect_checks(context.checks).find_map(|(id, check)| Some((id, check.pass(round_trip)?.1)));
        if let Some((fresh, took)) = passed_on_new {
            return self.compare(fresh, took, context);
        }
        let awaits_pong = self.await_signs_of_life(context);
        let trying_new_connection = self.try_new_connection(round_trip, context);
        // "No route" counts as silence, not as an answer, since the fault may as well be in our own link.
        let answered = fault.as_ref().filter(|(_, fault)| fault.cause() != Some(Cause::Silent));
        let grace = if context.connections.to(self.suspect()).has_late_ping() { Duration::ZERO } else { context.grace };
        let seeks = answered.is_some()
            || self.urgency == Urgency::Begun
            || context.output.reached(self.began + timing.check_is_late(round_trip).max(grace));
        let outcome = if seeks {
            self.check_witnesses(answered.map(|(_, fault)| fault), context)
        } else {
            SearchOutcome::Pending
        };
        let nobody = match outcome {
            SearchOutcome::Passed(_) => {
                let failure = self.describe(fault.map(|(_, fault)| fault), context);
                let is_unready = failure.cause() == Some(Cause::Unready);
                let finding = if is_unready { HealthFinding::UnreadyAlone } else { HealthFinding::FailedAlone };
                return Some(Verdict::Failed(failure, finding));
            }
            SearchOutcome::Nobody => !awaits_pong,
            SearchOutcome::Pending => false,
        };

        let farthest = context.connections.longest_round_trip();
        let timeout = timing.check_timeout(farthest) + grace;
        let limit = match (&self.stage, &fault) {
            (EvaluationStage::Confirming { .. }, _) if nobody => context.output.now,
            (EvaluationStage::Confirming { .. }, _) => {
                self.began + 2 * timeout + context.output.slow_storage().unwrap_or_default()
            }
            (_, Some((at, _))) if nobody && !trying_new_connection => *at,
            (_, Some((at, _))) if !context.lasting && !trying_new_connection => *at + timing.witness_wait(farthest),
            _ => self.began + timeout,
        };
        let is_over = context.output.reached(limit);
        if (is_over || context.output.reached(self.began + timing.witness_wait(farthest))) && self.are_all_slow(context)
        {
            context.output.budget.enter_all_slow(SharedTrouble::default());
        }
        let finding =
            if context.witnesses.is_some() { HealthFinding::FailedWithAll } else { HealthFinding::FailedUnwitnessed };
        is_over.then(|| match self.kind {
            CheckKind::Stall(_) => Verdict::Undecided(None),
            _ => Verdict::Failed(self.describe(fault.map(|(_, fault)| fault), context), finding),
        })
    }

    /// While the suspect is silent, all may be swamped or out of reach. So only a backend that has answered a ping is
    /// asked to be a witness. Returns whether any is still awaited.
    fn await_signs_of_life(&self, context: &mut EvaluationContext) -> bool {
        let EvaluationContext { output, connections, witnesses: Some(witnesses), .. } = context else { return false };
        let suspect = connections.to(self.suspect());
        let before = witnesses.len();
        if suspect.heard() <= Some(self.began) && suspect.has_late_ping() {
            witnesses.retain(|check| connections.to(check.address).shows_life_after(self.began, output));
        }
        witnesses.len() < before
    }

    /// Whether servers are there, and none of those that were asked serves promptly. If none is heard at all, the fault
    /// is more likely this host's link, which no check can make worse.
    fn are_all_slow(&self, context: &mut EvaluationContext) -> bool {
        let prompt = context.output.timing.prompt_witness();
        let mut one_is_slow = false;
        for (_, check) in context.checks.of(self.suspect()) {
            let conns = context.connections.to(check.address);
            if check.pass(conns.round_trip()).is_some_and(|(_, took)| took < prompt) {
                return false;
            }
            one_is_slow |= match check.fault() {
                Some((_, fault)) => matches!(fault.cause(), Some(Cause::Unready | Cause::Throttled)),
                None => conns.heard() > Some(check.began),
            };
        }
        one_is_slow && self.kind == CheckKind::Full && context.witnesses.is_some()
    }

    /// Before this, the suspect is not left for being unanswered.
    fn earliest_verdict(&self, is_silent: bool, connections: &mut ConnectionTable, output: &StepOutput) -> Instant {
        let timing = &output.timing;
        let conns = connections.to(self.suspect());
        let recently = self.began.checked_sub(timing.stream_stop_counts()).unwrap_or(self.began);
        let can_wait = conns.is_busy() && !conns.has_stream_stopped_since(recently);
        let round_trip = conns.round_trip();
        // Silence is counted from its last byte, which may have come on another connection than the check's.
        let since = conns.heard().filter(|_| is_silent).map_or(self.began, |heard| heard.max(self.began));
        since
            + if is_silent && (conns.is_lossy(output) || conns.is_backlogged(output)) {
                timing.least_wait_when_late(round_trip)
            } else if can_wait {
                timing.least_wait_with_watches(is_silent, round_trip)
            } else {
                timing.least_wait(round_trip)
            }
    }

    fn suspect(&self) -> SocketAddr {
        self.check.address
    }

    /// The suspect's checks, oldest first.
    fn suspect_checks<'a>(
        &self,
        checks: &'a Checks,
    ) -> impl DoubleEndedIterator<Item = (CheckId, &'a CheckProgress)> + use<'a> {
        let suspect = self.suspect();
        checks.of(suspect).filter(move |(_, check)| check.address == suspect)
    }

    /// While all are slow, a new connection is opened only to an address that may have moved away from a silent server.
    fn start_check(&self, fresh: bool, context: &mut EvaluationContext) -> Option<CheckId> {
        let may_have_moved = context.may_hide && context.connections.to(self.suspect()).is_unheard();
        if fresh && context.output.budget.is_all_slow() && !may_have_moved {
            return None;
        }
        let mut check = Check { fresh, ..self.check.clone() };
        // `/readyz` would fail it on every server.
        if context.output.budget.is_all_slow() && check.probes.len() > 1 {
            check.probes.retain(|probe| *probe != Question::Ready);
        }
        // A handshake is never needed to finish a verdict.
        let urgency = if fresh { context.for_handshakes } else { context.urgency };
        context.checks.try_start(check, self.suspect(), urgency, context.connections, context.output)
    }

    /// Whether the first check's connection leads to a server that answers, if only pings. `None` if it has none.
    fn is_connected(&self, context: &mut EvaluationContext) -> Option<bool> {
        let (_, first) = self.suspect_checks(context.checks).next().filter(|(_, first)| first.sent.is_some())?;
        Some(first.ended.is_some() || first.follow_with_ping(context.connections, context.output))
    }

    /// The fault may lie with the connection: a forgotten flow, or a floating address that has moved on. Returns
    /// whether a check on a new one is running.
    fn try_new_connection(&self, round_trip: Duration, context: &mut EvaluationContext) -> bool {
        let connected = self.is_connected(context);
        if let Some((_, fresh)) = self.suspect_checks(context.checks).rfind(|(_, check)| check.fresh) {
            return fresh.ended.is_none();
        }
        let has_failed = self.suspect_checks(context.checks).any(|(_, check)| check.ended.is_some());
        let worth_it = match connected {
            // One that is known to be absent is being dialled anyway.
            _ if context.connections.to(self.suspect()).is_absent => false,
            // A silent standby can wait for its next check.
            Some(false) if !context.may_hide => {
                context.witnesses.is_some() && context.output.is_worth_reconnecting(self.began)
            }
            Some(_) => context.may_hide,
            None => context.may_hide && !has_failed,
        };
        let suspect_at = self.began + context.output.timing.connection_is_suspect(round_trip);
        let due = worth_it && (has_failed || context.output.reached(suspect_at));
        due && self.start_check(true, context).is_some()
    }

    /// Weighs the old connection against a new one that passed after working for `took`.
    fn compare(&mut self, fresh: CheckId, took: Duration, context: &mut EvaluationContext) -> Option<Verdict> {
        let timing = context.output.timing.clone();
        let round_trip = context.connections.to(self.suspect()).round_trip();
        let earliest = self.earliest_verdict(false, context.connections, context.output);
        let waited = context.output.reached(earliest);
        let EvaluationStage::Comparing { again } = self.stage else {
            match self.is_connected(context).filter(|_| context.may_hide) {
                None => return Some(Verdict::Passed(Some(fresh))),
                // The old connection may only be in a brief outage. It is kept, so that its server is checked again.
                Some(false) => {
                    return context
                        .output
                        .reached(self.began + timing.least_wait(round_trip))
                        .then_some(Verdict::Passed(None));
                }
                Some(true) => match self.start_check(false, context) {
                    Some(again) => self.stage = EvaluationStage::Comparing { again },
                    None => return Some(Verdict::Undecided(None)),
                },
            }
            return None;
        };
        if Self::has_failed(again, took, context) && waited && took < timing.prompt_witness() {
            return Some(Verdict::Moved(fresh));
        }
        let limit =
            self.began + timing.check_timeout(round_trip) + timing.stuck_after(took.min(timing.prompt_witness()));
        context.output.reached(limit).then_some(Verdict::Undecided(None))
    }

    /// Whether a check has had a bad answer, or none in far longer than a witness `took`.
    fn has_failed(check: CheckId, took: Duration, context: &mut EvaluationContext) -> bool {
        let span = context.output.timing.stuck_after(took);
        context.checks.get(check).is_some_and(|check| {
            let answered = check.fault().is_some_and(|(_, fault)| fault.cause() != Some(Cause::Silent));
            answered || check.is_stuck_for(span, context.connections, context.output)
        })
    }

    /// Runs the witnesses' checks. Returns a pass only when that proves the suspect has failed. `fault` is the
    /// suspect's latest bad answer.
    fn check_witnesses(&mut self, fault: Option<&CheckFailure>, context: &mut EvaluationContext) -> SearchOutcome {
        let EvaluationContext { output, checks, connections, witnesses: Some(witnesses), lasting, urgency, .. } =
            context
        else {
            return SearchOutcome::Nobody;
        };
        let timing = output.timing.clone();
        let suspect = self.suspect();
        let round_trip = connections.to(suspect).round_trip();
        let heard = connections.to(suspect).heard();
        let silent_since = |time| self.kind == CheckKind::Full && heard <= Some(time);
        let earliest = match &self.stage {
            EvaluationStage::Confirming { first, .. } => {
                self.earliest_verdict(silent_since(first.at), connections, output)
            }
            _ => self.began,
        };
        let is_plain = fault.is_some_and(|fault| !matches!(fault.cause(), Some(Cause::Unready | Cause::Stalled)));
        let (first, was_silent) = match &mut self.stage {
            EvaluationStage::Comparing { .. } => return SearchOutcome::Pending,
            EvaluationStage::Seeking(search) => {
                search.raise(*urgency);
                let is_silent = fault.is_none() && silent_since(self.began);
                match search.step(suspect, is_silent, witnesses.iter(), checks, connections, output) {
                    SearchOutcome::Passed(first) if !is_plain => (first, false),
                    outcome => return outcome,
                }
            }
            EvaluationStage::Confirming { first, .. } if is_plain && first.took.is_some() => {
                return SearchOutcome::Passed(*first);
            }
            EvaluationStage::Confirming { first, again, search, was_silent, .. } => {
                // Ping it, so that a server that leaves the probe unanswered is not taken for a silent one.
                if let Some(again) = checks.get(*again) {
                    again.follow_with_ping(connections, output);
                }
                let chance = timing.second_chance(round_trip);
                if !output.reached((first.at + chance).max(earliest)) {
                    return SearchOutcome::Pending;
                }
                search.raise(*urgency);
                let is_silent = silent_since(first.at);
                let same = witnesses.iter().filter(|check| check.address == first.witness);
                let second = match search.step(suspect, is_silent, same.chain(&*witnesses), checks, connections, output)
                {
                    SearchOutcome::Passed(second) => second,
                    outcome => return outcome,
                };
                // A slow pass may have spanned a brief outage of our own link, in which the suspect could not be heard.
                let counts = second.took.filter(|took| *lasting || *took < timing.prompt_witness());
                let began_promptly = *lasting || first.took.is_some_and(|took| took < timing.prompt_witness());
                // Under slow storage no witness is prompt, but two in turn can outrun a check by far.
                let slowest = first.took.zip(second.took).map(|(first, second)| first.max(second));
                let stuck_after =
                    slowest.zip(output.slow_storage()).map(|(took, usual)| timing.slow_check_is_stuck(took.max(usual)));
                let oldest =
                    checks.of(suspect).map(|(_, check)| check).find(|it| it.address == suspect && it.ended.is_none());
                if let Some((span, oldest)) = stuck_after.zip(oldest).filter(|_| !is_silent)
                    && slowest <= Some(timing.slowest_usual_storage() + chance)
                    && second.took >= Some(timing.prompt_witness())
                {
                    let is_stuck = oldest.is_stuck_for(span, connections, output);
                    return if is_stuck { SearchOutcome::Passed(second) } else { SearchOutcome::Pending };
                }
                let is_confirmed = match counts {
                    // Overloaded servers would only fall further behind under its watches.
                    _ if is_silent => {
                        let is_long = heard.is_none_or(|heard| output.now >= heard + timing.check_timeout(round_trip));
                        counts.is_some()
                            || ((*was_silent || is_long) && output.budget.state() != BudgetState::Overloaded)
                    }
                    // After a slow first pass, the suspect was asked while the shared fault may still have held.
                    Some(took) => began_promptly && Self::has_failed(*again, took, context),
                    None => false,
                };
                if is_confirmed {
                    return SearchOutcome::Passed(second);
                }
                let pong_is_overdue = second.at + chance.max(timing.stuck_after(counts.unwrap_or_default()));
                if !is_silent && began_promptly && counts.is_some() && !context.output.reached(pong_is_overdue) {
                    return SearchOutcome::Pending;
                }
                (second, is_silent)
            }
        };
        let is_dialling = context.connections.to(suspect).is_absent
            || self.suspect_checks(context.checks).any(|(_, check)| check.fresh && check.ended.is_none());
        let fresh = self.is_connected(context) == Some(false) && self.kind == CheckKind::Full && !is_dialling;
        // A prompt witness has room for more, so what it has begun is finished whatever the budget holds.
        let is_prompt = first.took.is_some_and(|took| took < timing.prompt_witness());
        let is_owed = is_prompt && matches!(self.stage, EvaluationStage::Seeking(_));
        let again = if is_owed {
            let cost = context.connections.to(suspect).cost(self.check.probes.len() as u32, fresh);
            context.output.budget.charge(cost + 1);
            Some(context.checks.start(
                Check { fresh, ..self.check.clone() },
                suspect,
                context.connections,
                context.output,
            ))
        } else {
            self.start_check(fresh, context).or_else(|| self.start_check(false, context))
        };
        let Some(again) = again else { return SearchOutcome::Pending };
        let search = WitnessSearch::new((!is_owed).then_some(context.urgency));
        self.stage = EvaluationStage::Confirming { first, again, search, was_silent, is_prompt };
        SearchOutcome::Pending
    }

    /// What is wrong with the suspect, whose latest check ended with `fault`, if any has ended.
    fn describe(&self, fault: Option<CheckFailure>, context: &mut EvaluationContext) -> CheckFailure {
        let conns = context.connections.to(self.suspect());
        let is_silent = match &self.stage {
            EvaluationStage::Confirming { first, .. } => conns.heard() <= Some(first.at),
            _ => conns.heard() <= Some(self.began) || conns.is_unheard(),
        };
        let asks_cache = self.check.probes.iter().any(|probe| matches!(probe, Question::Cached(_)));
        fault.unwrap_or_else(|| match (is_silent, asks_cache) {
            (true, _) => CheckFailure::silent(),
            (false, true) => CheckFailure::stalled(),
            (false, false) => CheckFailure::hung(),
        })
    }
}
