//! Puts the backends in order, and chooses the active one.

mod assessment;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::time::Instant;

pub use self::assessment::Assessment;
use super::member::{Member, Members};
use super::state::{BackendState, Cause};
use super::tracker::{Health, Phase, Witness};
use crate::base::config::Config;
use crate::policy::drain::Drain;
use crate::policy::hedge::Outlook;
use crate::policy::skew::{Minor, Needs, ServerVersion};

pub type IsLocal = Box<dyn Fn(IpAddr) -> bool + Send>;

/// All that one node knows about the backends.
pub struct Table {
    /// The client's name. Each node hashes to an order of its own, which spreads a fleet with no coordination.
    seed: String,
    is_local: IsLocal,
    members: Members,
    rows: BTreeMap<SocketAddr, Row>,
    active: Option<SocketAddr>,
    /// Those in force.
    pub drains: Vec<Drain>,
    pub needs: Needs,
    /// Until the first list has been read, a new backend is no newcomer, and need not prove itself.
    pub founding: bool,
    /// When an address last joined the members, or came back to them.
    pub grown: Option<Instant>,
}

pub struct Row {
    pub health: Health,
    pub signs: Signs,
    /// Since when.
    pub departed: Option<Instant>,
    local: bool,
    order: u64,
}

/// What is known of a backend besides the verdicts of its checks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Signs {
    /// As it last said.
    pub version: Option<ServerVersion>,
    /// The process that said so is still the one at its address.
    pub version_holds: bool,
    /// It has not been heard for a while, though it was asked.
    pub unheard: bool,
    /// Its check is still unanswered, and a later one to another backend has passed.
    pub outrun: bool,
}

impl Table {
    pub fn new(seed: String, needs: Needs, is_local: IsLocal) -> Self {
        let (members, rows, drains) = Default::default();
        Self { seed, is_local, members, rows, active: None, drains, needs, founding: true, grown: None }
    }

    pub fn row(&self, address: SocketAddr) -> Option<&Row> {
        self.rows.get(&address)
    }

    pub fn signs(&mut self, address: SocketAddr) -> Option<&mut Signs> {
        self.rows.get_mut(&address).map(|row| &mut row.signs)
    }

    pub fn edit_members(&mut self, now: Instant, config: &Config, edit: impl FnOnce(&mut Members)) {
        edit(&mut self.members);
        self.rows.retain(|address, _| self.members.contains_key(address));
        for (&address, member) in &self.members {
            let hold = self.hold(address, config);
            let mut joined = !self.rows.contains_key(&address);
            let row = self.rows.entry(address).or_insert_with(|| Row {
                health: Health::new(self.founding),
                signs: Signs::default(),
                departed: None,
                local: (self.is_local)(address.ip()),
                order: hash(&self.seed, address, "order"),
            });
            if member.departed {
                row.departed.get_or_insert(now);
            } else if row.departed.take().is_some() {
                row.health.relisted(now, hold);
                joined = true;
            }
            if joined && !self.founding {
                self.grown = Some(now);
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
    pub fn rank(&mut self) -> Vec<Assessment> {
        let entry = self.entry_version();
        let standings = self.members.iter().zip(self.rows.values());
        let mut standings: Vec<_> =
            standings.map(|((at, member), row)| (self.standing(*at, member, row, entry), row)).collect();
        standings.sort_by_cached_key(|(standing, row)| {
            let active = self.active == Some(standing.address);
            // Nothing is known to be better than a backend that failed with no witness.
            let unwitnessed = matches!(row.health.phase, Phase::Failed { witnessed: false, .. });
            let stays = active && unwitnessed && !standing.is_barred();
            // Among the healthy the preferred one wins, so that load drifts back. Among the rest, a move gains nothing.
            let sticks = active && standing.state != BackendState::Healthy;
            let troubled = row.health.troubled.filter(|_| !standing.works);
            let unproven = !standing.is_reachable();
            let absent = row.signs.outrun || !standing.is_present();
            (!stays, standing.place(), absent, !sticks, unproven, troubled, !row.local, row.order)
        });
        let standings: Vec<_> = standings.into_iter().map(|(standing, _)| standing).collect();
        self.active = standings.first().map(|best| best.address);
        standings
    }

    /// The oldest version that a direct connection could meet.
    fn entry_version(&self) -> Option<Minor> {
        let entries = self.members.values().zip(self.rows.values()).filter(|(member, _)| member.entry);
        entries.filter_map(|(_, row)| Some(row.signs.version.as_ref()?.minor)).min()
    }

    fn standing(&self, address: SocketAddr, member: &Member, row: &Row, entry: Option<Minor>) -> Assessment {
        let Row { health, signs, .. } = row;
        let drain = self.drains.iter().find(|drain| drain.matches(address, &member.names));
        let (state, cause, reason) = match (&health.phase, drain) {
            (Phase::Failed { cause: Cause::ShuttingDown, detail, .. }, _) => {
                (BackendState::Draining, Some(Cause::ShuttingDown), detail.clone())
            }
            (Phase::Failed { cause, detail, .. }, _) => (BackendState::Failed, Some(*cause), detail.clone()),
            (Phase::Unverified, _) => (BackendState::Unverified, None, "not checked yet".into()),
            _ if member.departed && member.discovered => {
                (BackendState::Departed, None, "no longer in the cluster's list of API servers".into())
            }
            _ if member.departed => (BackendState::Departed, None, "no configured name leads to it any more".into()),
            (Phase::Overtaken, _) => {
                (BackendState::Overtaken, None, "another backend answered a lease request first".into())
            }
            (_, Some(drain)) => (BackendState::Draining, None, drain.reason()),
            _ if member.hides_others() => (BackendState::Fallback, None, "the kubeconfig's server".into()),
            (Phase::Recovering { .. }, _) => (BackendState::Recovering, None, "must stay good for a while".into()),
            (Phase::Good, _) => (BackendState::Healthy, None, "passes its checks".into()),
        };
        let trusted = signs.version.as_ref().filter(|_| signs.version_holds || !self.needs.strict);
        let another_works = self.rows.values().any(|other| other.health.works());
        let by_silence = if signs.unheard { Outlook::Doubtful } else { Outlook::Hopeful };
        Assessment {
            address,
            state,
            cause,
            reason,
            member: member.clone(),
            works: health.works(),
            stalled: health.stalled,
            dismissed: drain.is_some() || cause == Some(Cause::ShuttingDown),
            version: signs.version.as_ref().map(|version| version.text.clone()),
            passed_over: self.needs.judge(trusted.map(|version| version.minor), member.entry, entry),
            outlook: health.outlook(another_works).max(by_silence),
            started: health.started,
            returned: health.returned,
        }
    }

    fn hold(&self, address: SocketAddr, config: &Config) -> Duration {
        let share = hash(&self.seed, address, "return") as f64 / u64::MAX as f64;
        config.recovery_time + config.recovery_spread.mul_f64(share)
    }
}

/// The same in every release, so that an upgrade moves no node.
fn hash(seed: &str, address: SocketAddr, purpose: &str) -> u64 {
    let digest =
        aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, format!("{purpose} {seed} {address}").as_bytes());
    digest.as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
}
