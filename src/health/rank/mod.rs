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
pub struct RankTable {
    /// The client's name. Each node hashes to an order of its own, which spreads a fleet with no coordination.
    seed: String,
    is_local: IsLocal,
    members: Members,
    rows: BTreeMap<SocketAddr, RankRow>,
    active: Option<SocketAddr>,
    /// The drains in force.
    pub drains: Vec<Drain>,
    pub needs: Needs,
    /// Until the first list has been read, a new backend is no newcomer, and need not prove itself.
    pub bootstrapping: bool,
    /// When an address last joined the members, or came back to them.
    pub grown: Option<Instant>,
}

pub struct RankRow {
    pub health: Health,
    pub observations: Observations,
    /// When it left the cluster's list, or the name that led to it.
    pub departed: Option<Instant>,
    local: bool,
    order: u64,
}

/// What is known of a backend besides the verdicts of its checks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observations {
    /// The version that it last reported.
    pub version: Option<ServerVersion>,
    /// The process that reported that version is still the one at its address.
    pub version_holds: bool,
    /// It has not been heard for a while, though it was asked.
    pub unheard: bool,
    /// Its check is still unanswered, and a later one to another backend has passed.
    pub outrun: bool,
}

impl RankTable {
    pub fn new(seed: String, needs: Needs, is_local: IsLocal) -> Self {
        Self {
            seed,
            is_local,
            members: Members::new(),
            rows: BTreeMap::new(),
            active: None,
            drains: Vec::new(),
            needs,
            bootstrapping: true,
            grown: None,
        }
    }

    pub fn row(&self, address: SocketAddr) -> Option<&RankRow> {
        self.rows.get(&address)
    }

    pub fn observations(&mut self, address: SocketAddr) -> Option<&mut Observations> {
        self.rows.get_mut(&address).map(|row| &mut row.observations)
    }

    pub fn edit_members(&mut self, now: Instant, config: &Config, edit: impl FnOnce(&mut Members)) {
        edit(&mut self.members);
        self.rows.retain(|address, _| self.members.contains_key(address));
        for (&address, member) in &self.members {
            let hold = self.hold(address, config);
            let mut joined = !self.rows.contains_key(&address);
            let row = self.rows.entry(address).or_insert_with(|| RankRow {
                health: Health::new(self.bootstrapping),
                observations: Observations::default(),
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
            if joined && !self.bootstrapping {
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
        let assessments = self.members.iter().zip(self.rows.values());
        let mut assessments: Vec<_> =
            assessments.map(|((at, member), row)| (self.assessment(*at, member, row, entry), row)).collect();
        assessments.sort_by_cached_key(|(assessment, row)| {
            let active = self.active == Some(assessment.address);
            // Nothing is known to be better than a backend that failed with no witness.
            let unwitnessed = matches!(row.health.phase, Phase::Failed { witnessed: false, .. });
            let stays = active && unwitnessed && !assessment.is_barred();
            // Among the healthy the preferred one wins, so that load drifts back. Among the rest, a move gains nothing.
            let sticks = active && assessment.state != BackendState::Healthy;
            let troubled = row.health.troubled.filter(|_| !assessment.works);
            let unproven = !assessment.is_reachable();
            let absent = row.observations.outrun || !assessment.is_present();
            (!stays, assessment.place(), absent, !sticks, unproven, troubled, !row.local, row.order)
        });
        let assessments: Vec<_> = assessments.into_iter().map(|(assessment, _)| assessment).collect();
        self.active = assessments.first().map(|best| best.address);
        assessments
    }

    /// The oldest version that a direct connection could meet.
    fn entry_version(&self) -> Option<Minor> {
        let entries = self.members.values().zip(self.rows.values()).filter(|(member, _)| member.entry);
        entries.filter_map(|(_, row)| Some(row.observations.version.as_ref()?.minor)).min()
    }

    fn assessment(&self, address: SocketAddr, member: &Member, row: &RankRow, entry: Option<Minor>) -> Assessment {
        let RankRow { health, observations, .. } = row;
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
        let trusted = observations.version.as_ref().filter(|_| observations.version_holds || !self.needs.strict);
        let another_works = self.rows.values().any(|other| other.health.works());
        let by_silence = if observations.unheard { Outlook::Doubtful } else { Outlook::Hopeful };
        Assessment {
            address,
            state,
            cause,
            reason,
            member: member.clone(),
            works: health.works(),
            stalled: health.stalled,
            going_away: drain.is_some() || cause == Some(Cause::ShuttingDown),
            version: observations.version.as_ref().map(|version| version.text.clone()),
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

/// A hash that is the same in every release, so that an upgrade moves no node.
fn hash(seed: &str, address: SocketAddr, purpose: &str) -> u64 {
    let digest =
        aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, format!("{purpose} {seed} {address}").as_bytes());
    digest.as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
}
