//! The set of backends: their records, and their ranking.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use tokio::time::Instant;

use super::assessment::{Assessment, Awaited, Preference};
use super::connections::{BackendConnections, Role};
use super::degradation::Degradation;
use super::member::{self, Members};
use super::message::{HealthAction, Leave};
use super::output::StepOutput;
use super::phase::{HealthFinding, Phase};
use super::probe::CheckFailure;
use super::record::{BackendRecord, WatchMigration};
use super::state::{BackendState, Cause};
use super::timing::{CONFIRMING_READS, DEPARTURE, UNSTEADY_LIST};
use crate::base::network::reaches;
use crate::policy::drain::Drain;
use crate::policy::hedge::Outlook;
use crate::policy::load::{Urgency, WATCH_MOVE};
use crate::policy::skew::{Minor, Needs};

/// What makes one node's order of the backends differ from another's.
pub struct NodeIdentity {
    pub name: String,
    pub is_local: Box<dyn Fn(IpAddr) -> bool + Send>,
}

pub struct BackendSet {
    pub records: BTreeMap<SocketAddr, BackendRecord>,
    /// Best first. The first is the active one.
    pub ranking: Vec<Assessment>,
    /// The ranking has changed since the driver last took it.
    pub is_new: bool,
    /// The drains in force.
    pub drains: Vec<Drain>,
    pub needs: Needs,
    /// Until the first list has been read, a new backend is no newcomer, and need not prove itself.
    pub bootstrapping: bool,
    pub wall_clock: Timestamp,
    pub random: fastrand::Rng,
    node: NodeIdentity,
    /// The proxy's own.
    listeners: Vec<SocketAddr>,
    /// Where new requests go, unless another backend is better.
    incumbent: Option<SocketAddr>,
    /// When an address last joined the members, or came back to them.
    grown: Option<Instant>,
}

impl BackendSet {
    pub fn new(node: NodeIdentity, needs: Needs, seed: u64) -> Self {
        Self {
            records: BTreeMap::new(),
            ranking: Vec::new(),
            is_new: false,
            drains: Vec::new(),
            needs,
            bootstrapping: true,
            wall_clock: Timestamp::default(),
            random: fastrand::Rng::with_seed(seed),
            node,
            listeners: Vec::new(),
            incumbent: None,
            grown: None,
        }
    }

    pub fn assessment(&self, address: SocketAddr) -> Option<&Assessment> {
        self.ranking.iter().find(|assessment| assessment.address == address)
    }

    pub fn works(&self, address: SocketAddr) -> bool {
        self.records.get(&address).is_some_and(|record| record.phase.works())
    }

    pub fn active(&self) -> Option<SocketAddr> {
        self.ranking.first().map(|active| active.address)
    }

    /// The backends that could take this one's place.
    pub fn others(&self, address: SocketAddr) -> impl Iterator<Item = &Assessment> {
        self.ranking.iter().filter(move |other| other.address != address && !other.is_barred())
    }

    pub fn role(&self, address: SocketAddr, conns: &BackendConnections) -> Role {
        let is_sound = |other: &&Assessment| other.is_fit() && other.outlook == Outlook::Hopeful;
        if self.active() == Some(address) {
            Role::Active
        } else if conns.is_busy() {
            Role::InUse
        } else if self.assessment(address).is_some_and(|assessment| assessment.state == BackendState::Fallback)
            && self.others(address).filter(is_sound).count() > 1
        {
            Role::Spare
        } else {
            Role::Standby
        }
    }

    pub fn request_check(&mut self, address: SocketAddr, urgency: Urgency) {
        if let Some(record) = self.records.get_mut(&address) {
            record.schedule.request(urgency);
        }
    }

    /// Asks for a check, unless the backend is already known not to work.
    pub fn check_if_working(&mut self, address: SocketAddr, urgency: Urgency) {
        if self.works(address) {
            self.request_check(address, urgency);
        }
    }

    pub fn add_listener(&mut self, address: SocketAddr, output: &mut StepOutput) {
        self.listeners.push(address);
        self.edit_members(output, |_| {});
    }

    pub fn edit_members(&mut self, output: &mut StepOutput, edit: impl FnOnce(&mut Members)) {
        let config = &output.timing.0;
        let mut members: Members = self.records.iter().map(|(at, record)| (*at, record.member.clone())).collect();
        edit(&mut members);
        members.retain(|address, _| !self.listeners.iter().any(|own| reaches(*address, *own, &self.node.is_local)));
        member::forget(&mut members, self.wall_clock, config.forget_after, config.max_departed as usize);
        self.records.retain(|address, _| members.contains_key(address));
        for (address, member) in members {
            let mut joined = !self.records.contains_key(&address);
            let record = self.records.entry(address).or_insert_with(|| {
                let preference = Preference {
                    is_remote: !(self.node.is_local)(address.ip()),
                    order: self.node.hash(address, "order"),
                };
                let hold_share = self.node.hash(address, "return") as f64 / u64::MAX as f64;
                let phase = if self.bootstrapping { Phase::Starting } else { Phase::New };
                BackendRecord::new(phase, preference, hold_share, output.now)
            });
            if member.departed && record.departed.is_none() {
                record.departed = Some(output.now);
                record.unlisted_reads = 0;
                // One that leaves the list is usually shutting down, and will say so.
                record.schedule.request(Urgency::Routine);
            } else if !member.departed && record.departed.take().is_some() {
                record.apply(HealthFinding::Relisted, output);
                joined = true;
            }
            record.member = member;
            if joined && !self.bootstrapping {
                self.grown = Some(output.now);
            }
        }
        self.rerank(output);
    }

    /// Records that the backend's certificate has just verified.
    pub fn verified(&mut self, address: SocketAddr, output: &mut StepOutput) {
        let now = self.wall_clock;
        let precision = output.timing.verified_precision();
        let is_stale = |seen: Timestamp| now.duration_since(seen).unsigned_abs() > precision;
        if let Some(record) = self.records.get_mut(&address).filter(|it| it.member.verified.is_none_or(is_stale)) {
            record.member.verified = Some(now);
            self.edit_members(output, |_| {});
        }
    }

    /// Records a success that is weaker than a check, such as a renewal. That only postpones the next probe.
    pub fn record_success(&mut self, address: SocketAddr, now: Instant) {
        let Some(record) = self.records.get_mut(&address) else { return };
        record.failing_since = None;
        if record.phase.works() {
            record.schedule.restart_timer(now, &mut self.random);
        } else {
            record.renewed_while_failing = Some(now);
            record.schedule.request(Urgency::Alarm);
        }
    }

    /// Records that the backend passed a check that `began` at that time.
    pub fn passed(&mut self, address: SocketAddr, began: Instant, output: &mut StepOutput) {
        let Some(record) = self.records.get_mut(&address) else { return };
        // A verdict that came while this check ran is the newer one.
        if record.evacuated > Some(began) {
            record.schedule.request(Urgency::Alarm);
            return;
        }
        record.pass(began, output);
        record.schedule.restart_timer(output.now, &mut self.random);
        self.verified(address, output);
        self.rerank(output);
    }

    /// Returns whether its watches have been told to leave.
    pub fn failed(
        &mut self,
        address: SocketAddr,
        failure: CheckFailure,
        finding: HealthFinding,
        output: &mut StepOutput,
    ) -> bool {
        let Some(record) = self.records.get_mut(&address) else { return false };
        let evacuates = record.fail(failure, finding, output);
        record.schedule.restart_timer(output.now, &mut self.random);
        // One that is shutting down still serves its watches, so they migrate as they would for a drain.
        let evacuates = evacuates && record.cause() != Some(Cause::ShuttingDown);
        if evacuates {
            output.push(HealthAction::Leave(address, Leave::Now));
        }
        self.rerank(output);
        evacuates
    }

    /// Records a sign that a backend's transfers stall. An address that hides several servers says nothing of any one.
    pub fn degrade(
        &mut self,
        address: SocketAddr,
        output: &mut StepOutput,
        sign: impl FnOnce(&mut Degradation, &StepOutput),
    ) {
        if let Some(record) = self.records.get_mut(&address).filter(|record| !record.member.hides_others()) {
            sign(&mut record.degradation, output);
            self.rerank(output);
        }
    }

    /// A check showed nothing, and must not be followed by the next at once.
    pub fn undecided(&mut self, address: SocketAddr, output: &StepOutput) {
        if let Some(record) = self.records.get_mut(&address) {
            record.schedule.restart_timer(output.now, &mut self.random);
        }
    }

    pub fn overtaken(&mut self, losers: &[SocketAddr], winner: SocketAddr, output: &mut StepOutput) {
        for &loser in losers {
            let Some(record) = self.records.get_mut(&loser) else { continue };
            if record.phase != Phase::Failed || loser == winner {
                record.schedule.request(record.urgency_with_witness());
            }
            if loser != winner {
                record.apply(HealthFinding::LostRace, output);
                if self.incumbent == Some(loser) {
                    self.incumbent = Some(winner);
                }
            }
        }
        // Rank once after all losers, or a loser that is next in line would briefly be made active.
        self.rerank(output);
    }

    /// Moves the watches off a backend that works and is leaving, once the active one has been seen to work.
    pub fn migrate_watches(
        &mut self,
        address: SocketAddr,
        conns: &BackendConnections,
        output: &mut StepOutput,
    ) -> Option<()> {
        let active = self.ranking.first()?;
        let assessment = self.assessment(address)?;
        let mut should_migrate = conns.is_busy() && assessment.should_migrate_to(active);
        let record = self.records.get(&address)?;
        let is_older = assessment.is_older() && record.version.holds();
        if should_migrate && !assessment.going_away && !is_older && !assessment.has_stalled_cache() {
            let departed = record.departed.map(|at| at + DEPARTURE);
            // The reads that confirm it may have had to wait for the budget.
            let is_confirmed = !record.member.discovered || record.unlisted_reads >= CONFIRMING_READS;
            let steady = self.grown.map(|at| at + UNSTEADY_LIST);
            should_migrate = is_confirmed && departed.max(steady).is_some_and(|time| output.reached(time));
        }
        let active = active.address;
        let active_passed = self.records.get(&active)?.passed;
        let migration = &mut self.records.get_mut(&address)?.migration;
        *migration = match *migration {
            _ if !should_migrate => WatchMigration::No,
            WatchMigration::No => WatchMigration::Since(output.now),
            WatchMigration::Since(since) if active_passed >= Some(since) => {
                output.budget.charge(WATCH_MOVE);
                output.push(HealthAction::Leave(address, Leave::Gradually));
                WatchMigration::Done
            }
            same => same,
        };
        if matches!(migration, WatchMigration::Since(_)) && self.records.get(&active)?.evaluation.is_none() {
            self.request_check(active, Urgency::Alarm);
        }
        Some(())
    }

    pub fn rerank(&mut self, output: &mut StepOutput) {
        // The oldest version that a direct connection could meet.
        let entries = self.records.values().filter(|record| record.member.entry);
        let fails_at_once = entries.clone().map(BackendRecord::fails_at_once).min() == Some(true)
            && !self.records.values().any(|record| record.phase.works());
        let entry_version = entries.filter_map(|record| Some(record.version.reported.as_ref()?.minor)).min();
        let mut ranked: Vec<_> =
            self.records.iter().map(|(at, record)| (self.assess(*at, record, entry_version), record)).collect();
        for (assessment, record) in ranked.iter_mut().filter(|_| fails_at_once) {
            assessment.awaited = record.awaited(output);
        }
        ranked.sort_by_cached_key(|(assessment, record)| {
            let active = self.incumbent == Some(assessment.address);
            let stays = active && record.phase == Phase::Suspect && !assessment.is_barred();
            // Among the healthy the preferred one wins, so that load drifts back. Among the rest, a move gains nothing.
            let sticks = active && assessment.state != BackendState::Healthy;
            let troubled = record.troubled.filter(|_| !assessment.works);
            let unproven = !assessment.is_reachable();
            let absent = record.outrun || !assessment.is_present();
            (!stays, assessment.place(), absent, !sticks, unproven, troubled, record.preference)
        });
        let ranking: Vec<_> = ranked.into_iter().map(|(assessment, _)| assessment).collect();
        self.incumbent = ranking.first().map(|best| best.address);
        // A server that fails or drains has often been replaced, so look for its successor.
        let has_just_gone = |now: &Assessment| {
            matches!(now.state, BackendState::Failed | BackendState::Draining)
                && self.assessment(now.address).is_some_and(|before| before.state != now.state)
        };
        if ranking.iter().any(has_just_gone) {
            output.push(HealthAction::Rediscover);
        }
        self.is_new |= ranking != self.ranking;
        self.ranking = ranking;
    }

    fn assess(&self, address: SocketAddr, record: &BackendRecord, entry_version: Option<Minor>) -> Assessment {
        let BackendRecord { member, version, .. } = record;
        let drain = self.drains.iter().find(|drain| drain.matches(address, &member.names));
        let degradation = record.degradation.describe();
        let cause = record.cause().or(degradation.as_ref().map(|(cause, _)| *cause));
        let (state, reason) = match (record.phase, drain) {
            _ if let Some(failure) = &record.failure => {
                let is_stopping = cause == Some(Cause::ShuttingDown);
                (if is_stopping { BackendState::Draining } else { BackendState::Failed }, failure.detail.clone())
            }
            (Phase::Starting | Phase::New, _) => (BackendState::Unverified, "not checked yet".into()),
            _ if let Some((_, reason)) = degradation => (BackendState::Degraded, reason),
            _ if member.departed && member.discovered => {
                (BackendState::Departed, "no longer in the cluster's list of API servers".into())
            }
            _ if member.departed => (BackendState::Departed, "no configured name leads to it any more".into()),
            (Phase::Overtaken, _) => (BackendState::Overtaken, "another backend answered a lease request first".into()),
            (_, Some(drain)) => (BackendState::Draining, drain.reason()),
            _ if member.hides_others() => (BackendState::Fallback, "the kubeconfig's server".into()),
            (Phase::Recovering, _) => (BackendState::Recovering, "must stay good for a while".into()),
            _ => (BackendState::Healthy, "passes its checks".into()),
        };
        let trusted = version.reported.as_ref().filter(|_| version.holds() || !self.needs.strict);
        Assessment {
            address,
            state,
            cause,
            reason,
            member: member.clone(),
            preference: record.preference,
            works: record.phase.works(),
            stalled: record.stalled,
            has_relapsed: record.relapses > 0,
            going_away: drain.is_some() || cause == Some(Cause::ShuttingDown),
            version: version.reported.as_ref().map(|version| version.text.clone()),
            passed_over: self.needs.judge(trusted.map(|version| version.minor), member.entry, entry_version),
            outlook: record.outlook(self.records.values().any(|other| other.phase.works())),
            awaited: Awaited::Always,
            started: record.started,
            returned: record.returned.map(|(at, _)| at),
            was_absent_for: record.returned.map(|(_, absence)| absence).unwrap_or_default(),
        }
    }
}

impl NodeIdentity {
    /// A hash that is the same in every release, so that an upgrade moves no node.
    fn hash(&self, address: SocketAddr, purpose: &str) -> u64 {
        let text = format!("{purpose} {} {address}", self.name);
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.as_bytes());
        digest.as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
    }
}
