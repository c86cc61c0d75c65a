//! The search for a witness: another backend that passes the check that the suspect does not.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::checks::Checks;
use super::connections::Network;
use super::message::{Check, CheckId};
use super::output::Agenda;
use super::state::Cause;

#[derive(Default)]
pub struct Search {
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

pub enum Finding {
    Passed(PeerResult),
    Pending,
    /// Every other backend has failed, or there is none.
    Nobody,
}

impl Search {
    /// Asks the `candidates` in their order, each when the one before it has failed or is late. Against a
    /// suspect that `is_silent`, one that is merely unready is a witness too.
    pub fn step<'a>(
        &mut self,
        suspect: SocketAddr,
        is_silent: bool,
        mut candidates: impl Iterator<Item = &'a Check>,
        checks: &mut Checks,
        network: &mut Network,
        agenda: &mut Agenda,
    ) -> Finding {
        let mut pending = false;
        let mut next_is_due = true;
        let mut last_resort = None;
        for (witness, check) in self.asked.iter().filter_map(|(witness, id)| Some((*witness, checks.get(*id)?))) {
            let round_trip = network.to(witness).round_trip();
            if let Some((at, took)) = check.pass(round_trip) {
                return Finding::Passed(PeerResult { witness, at, took: Some(took) });
            }
            let unready = check.fault().filter(|(_, fault)| is_silent && fault.blame == Cause::Unready.into());
            last_resort = last_resort.or(unready.map(|(at, _)| PeerResult { witness, at, took: None }));
            let late = agenda.timing.check_is_late(round_trip);
            // The witness's own connection may be the dead thing.
            check.follow_with_ping(network, agenda);
            pending |= check.ended.is_none();
            next_is_due = check.ended.is_some() || agenda.reached(check.began + late);
        }
        match candidates.find(|check| self.asked.iter().all(|(asked, _)| *asked != check.address)) {
            Some(next) if next_is_due => self.asked.push((next.address, checks.start(next.clone(), suspect, agenda))),
            None if let Some(testimony) = last_resort => return Finding::Passed(testimony),
            None if !pending => return Finding::Nobody,
            _ => {}
        }
        Finding::Pending
    }
}
