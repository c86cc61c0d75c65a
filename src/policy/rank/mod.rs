//! Puts the backends in order, and chooses the active one.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::time::Instant;

use super::drain::Drain;
use super::health::{Health, Phase, Witness};
use super::member::{Member, Members};
use super::state::{Cause, State};
use crate::config::Config;

/// All that one node knows about the backends.
pub struct Table {
    /// The client's name. Each node hashes to an order of its own, which spreads a fleet with no coordination.
    seed: String,
    is_local: fn(IpAddr) -> bool,
    members: Members,
    rows: BTreeMap<SocketAddr, Row>,
    active: Option<SocketAddr>,
    /// Those in force.
    pub drains: Vec<Drain>,
    /// Until the first list has been read, a new backend is no newcomer, and need not prove itself.
    pub founding: bool,
}

struct Row {
    health: Health,
    local: bool,
    departed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Standing {
    pub address: SocketAddr,
    pub state: State,
    pub cause: Option<Cause>,
    pub reason: String,
    pub member: Member,
    /// Its last check passed, and nothing has overtaken it since.
    pub works: bool,
    pub stalled: bool,
    /// It has been told to go, or has said that it is going.
    pub leaving: bool,
}

impl Table {
    pub fn new(seed: String, is_local: fn(IpAddr) -> bool) -> Self {
        let (members, rows) = Default::default();
        Self { seed, is_local, members, rows, active: None, drains: Vec::new(), founding: true }
    }

    pub fn edit_members(&mut self, now: Instant, config: &Config, edit: impl FnOnce(&mut Members)) {
        edit(&mut self.members);
        self.rows.retain(|address, _| self.members.contains_key(address));
        for (&address, member) in &self.members {
            let hold = self.hold(address, config);
            let row = self.rows.entry(address).or_insert_with(|| Row {
                health: Health::new(self.founding),
                local: (self.is_local)(address.ip()),
                departed: false,
            });
            if std::mem::replace(&mut row.departed, member.departed) && !member.departed {
                row.health.relisted(now, hold);
            }
        }
    }

    pub fn passed(&mut self, address: SocketAddr, now: Instant, config: &Config) {
        let hold = self.hold(address, config);
        if let Some(row) = self.rows.get_mut(&address) {
            row.health.passed(now, hold);
        }
    }

    /// Returns whether its watches and waiting requests should leave.
    pub fn failed(
        &mut self,
        address: SocketAddr,
        now: Instant,
        cause: Cause,
        detail: String,
        witness: Witness,
    ) -> bool {
        self.rows.get_mut(&address).is_some_and(|row| row.health.failed(now, cause, detail, witness))
    }

    pub fn overtaken(&mut self, loser: SocketAddr, winner: SocketAddr, now: Instant) {
        if let Some(row) = self.rows.get_mut(&loser).filter(|_| loser != winner) {
            row.health.overtaken(now);
            if self.active == Some(loser) {
                self.active = Some(winner);
            }
        }
    }

    /// Every backend, best first. The first is the active one.
    pub fn rank(&mut self) -> Vec<Standing> {
        let standings = self.members.iter().zip(self.rows.values());
        let mut standings: Vec<_> =
            standings.map(|((at, member), row)| (self.standing(*at, member, row), row)).collect();
        standings.sort_by_cached_key(|(standing, row)| {
            let active = self.active == Some(standing.address);
            // Nothing is known to be better than a backend that failed with no witness.
            let stays = active && matches!(row.health.phase, Phase::Failed { witnessed: false, .. });
            // Among the healthy the preferred one wins, so that load drifts back. Among the rest, a move gains nothing.
            let sticks = active && standing.state != State::Healthy;
            let troubled = row.health.troubled.filter(|_| !standing.works);
            let unproven = standing.member.verified.is_none() && !standing.member.is_named();
            let hash = hash(&self.seed, standing.address, "order");
            (!stays, tier(standing), !sticks, unproven, troubled, !row.local, hash)
        });
        let standings: Vec<_> = standings.into_iter().map(|(standing, _)| standing).collect();
        self.active = standings.first().map(|best| best.address);
        standings
    }

    fn standing(&self, address: SocketAddr, member: &Member, row: &Row) -> Standing {
        let drain = self.drains.iter().find(|drain| drain.matches(address, &member.names));
        let (state, cause, reason) = match (&row.health.phase, drain) {
            (Phase::Failed { cause: Cause::ShuttingDown, detail, .. }, _) => {
                (State::Draining, Some(Cause::ShuttingDown), detail.clone())
            }
            (Phase::Failed { cause, detail, .. }, _) => (State::Failed, Some(*cause), detail.clone()),
            (Phase::Unverified, _) => (State::Unverified, None, "not checked yet".into()),
            _ if member.departed && member.discovered => {
                (State::Departed, None, "no longer in the cluster's list of API servers".into())
            }
            _ if member.departed => (State::Departed, None, "no configured name leads to it any more".into()),
            (Phase::Overtaken, _) => (State::Overtaken, None, "another backend answered a lease request first".into()),
            (_, Some(drain)) => (State::Draining, None, drain.reason()),
            _ if member.hides_others() => (State::Fallback, None, "the kubeconfig's server".into()),
            (Phase::Recovering { .. }, _) => (State::Recovering, None, "must stay good for a while".into()),
            (Phase::Good, _) => (State::Healthy, None, "passes its checks".into()),
        };
        let leaving = drain.is_some() || member.departed || cause == Some(Cause::ShuttingDown);
        let (works, stalled) = (row.health.works(), row.health.stalled);
        Standing { address, state, cause, reason, member: member.clone(), works, stalled, leaving }
    }

    fn hold(&self, address: SocketAddr, config: &Config) -> Duration {
        let share = hash(&self.seed, address, "return") as f64 / u64::MAX as f64;
        config.recovery_time + config.recovery_spread.mul_f64(share)
    }
}

impl Standing {
    /// Whether this backend's watches should move to `other`, though it has not failed.
    pub fn yields_to(&self, other: &Self) -> bool {
        self.leaving && other.works && tier(other) < tier(self)
    }
}

fn tier(standing: &Standing) -> u8 {
    match standing.state {
        State::Healthy => 0,
        State::Recovering => 1,
        // A drain must not lift the entry above its own place.
        State::Draining if standing.works && !standing.member.hides_others() => 2,
        State::Fallback => 3,
        State::Draining => 4,
        State::Overtaken => 5,
        State::Departed => 6,
        State::Unverified => 7,
        State::Failed => 8,
    }
}

/// The same in every release, so that an upgrade moves no node.
fn hash(seed: &str, address: SocketAddr, purpose: &str) -> u64 {
    let digest =
        aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, format!("{purpose} {seed} {address}").as_bytes());
    digest.as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
}
