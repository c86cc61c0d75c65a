//! The search for a witness: another backend that passes the check that the suspect does not.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::checks::{CheckProgress, Checks};
use super::connections::ConnectionTable;
use super::message::{Check, CheckId};
use super::output::StepOutput;
use super::state::Cause;
use crate::policy::load::Urgency;

pub struct WitnessSearch {
    /// What the first witness may draw on. `None` if it has been paid for.
    urgency: Option<Urgency>,
    asked: Vec<(SocketAddr, CheckId)>,
}

/// A witness's answer.
#[derive(Clone, Copy, Debug)]
pub struct PeerResult {
    pub witness: SocketAddr,
    pub at: Instant,
    /// How long it worked on a check that it passed. `None` if it only said that it is not ready.
    pub took: Option<Duration>,
}

pub enum SearchOutcome {
    Passed(PeerResult),
    Pending,
    /// Every other backend has failed, there is none, or none may be asked.
    Nobody,
}

impl WitnessSearch {
    pub fn new(urgency: Option<Urgency>) -> Self {
        Self { urgency, asked: Vec::new() }
    }

    pub fn raise(&mut self, urgency: Urgency) {
        self.urgency = self.urgency.map(|before| before.max(urgency));
    }

    /// Lets a backend be asked again that has passed a check which `began` then, if ours has failed or been overtaken.
    pub fn ask_again(&mut self, witness: SocketAddr, began: Instant, checks: &Checks) {
        let stands = |check: &CheckProgress| check.has_passed() || (check.ended.is_none() && check.began >= began);
        self.asked.retain(|(asked, id)| *asked != witness || checks.get(*id).is_some_and(stands));
    }

    /// Asks the `candidates` in their order, each when the one before it has failed or is late. Against a
    /// suspect that `is_silent`, one that is merely unready is a witness too.
    pub fn step<'a>(
        &mut self,
        suspect: SocketAddr,
        is_silent: bool,
        mut candidates: impl Iterator<Item = &'a Check>,
        checks: &mut Checks,
        connections: &mut ConnectionTable,
        output: &mut StepOutput,
    ) -> SearchOutcome {
        let mut pending = false;
        let mut next_is_due = true;
        let mut last_resort = None;
        let mut one_is_there = false;
        let mut one_could_tell = false;
        for (witness, check) in self.asked.iter().filter_map(|(witness, id)| Some((*witness, checks.get(*id)?))) {
            let round_trip = connections.to(witness).round_trip();
            if let Some((at, took)) = check.pass(round_trip) {
                return SearchOutcome::Passed(PeerResult { witness, at, took: Some(took) });
            }
            let unready = check.fault().filter(|(_, fault)| is_silent && fault.blame == Cause::Unready.into());
            last_resort = last_resort.or(unready.map(|(at, _)| PeerResult { witness, at, took: None }));
            let late = output.timing.check_is_late(round_trip);
            // The witness's own connection may be the dead thing.
            check.follow_with_ping(connections, output);
            one_is_there |= connections.to(witness).heard() > Some(check.began);
            one_could_tell |= !connections.to(witness).is_absent && !connections.to(witness).may_hide;
            pending |= check.ended.is_none();
            next_is_due = check.ended.is_some() || output.reached(check.began + late);
        }
        let next = candidates.find(|check| self.asked.iter().all(|(asked, _)| *asked != check.address));
        // While all are slow, one server that is there stands for the rest.
        if let Some(next) = next.filter(|_| !(one_is_there && output.budget.is_all_slow())) {
            let started = match self.urgency {
                _ if !next_is_due => return SearchOutcome::Pending,
                None if self.asked.is_empty() => Some(checks.start(next.clone(), suspect, connections, output)),
                urgency => {
                    // A verdict needs one witness that is neither known to be gone, nor perhaps the suspect itself.
                    let most = if one_could_tell { Urgency::Alarm } else { Urgency::Begun };
                    checks.try_start(next.clone(), suspect, urgency.unwrap_or(most).min(most), connections, output)
                }
            };
            if let Some(id) = started {
                self.asked.push((next.address, id));
                return SearchOutcome::Pending;
            }
        }
        match last_resort {
            Some(result) => SearchOutcome::Passed(result),
            None if pending => SearchOutcome::Pending,
            None => SearchOutcome::Nobody,
        }
    }
}
