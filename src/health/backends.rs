//! The set of backends: their ranking, and the recording of each check's result.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use jiff::Timestamp;
use tokio::time::Instant;

use super::connections::{BackendConnections, Role};
use super::member::{self, Members};
use super::message::{HealthAction, Leave};
use super::output::StepOutput;
use super::probe::CheckFailure;
use super::rank::{Assessment, Observations, RankTable};
use super::schedule::CheckPriority;
use super::server::BackendRecord;
use super::state::{BackendState, Cause};
use super::timing::{DEPARTURE, UNSTEADY_LIST};
use super::tracker::{Phase, Witness};

pub struct BackendSet {
    pub table: RankTable,
    pub servers: BTreeMap<SocketAddr, BackendRecord>,
    /// Best first.
    pub ranking: Vec<Assessment>,
    /// The ranking has changed since the driver last took it.
    pub is_new: bool,
    pub wall_clock: Timestamp,
    random: fastrand::Rng,
}

impl BackendSet {
    pub fn new(table: RankTable, seed: u64) -> Self {
        Self {
            table,
            servers: BTreeMap::new(),
            ranking: Vec::new(),
            is_new: false,
            wall_clock: Timestamp::default(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn assessment(&self, address: SocketAddr) -> Option<&Assessment> {
        self.ranking.iter().find(|assessment| assessment.address == address)
    }

    pub fn works(&self, address: SocketAddr) -> bool {
        self.assessment(address).is_some_and(|assessment| assessment.works)
    }

    pub fn active(&self) -> Option<SocketAddr> {
        self.ranking.first().map(|active| active.address)
    }

    /// The backends that could take this one's place.
    pub fn others(&self, address: SocketAddr) -> impl Iterator<Item = &Assessment> {
        self.ranking.iter().filter(move |other| other.address != address && !other.is_barred())
    }

    pub fn role(&self, assessment: &Assessment, conns: &BackendConnections) -> Role {
        if self.active() == Some(assessment.address) || conns.is_busy() {
            Role::InUse
        } else if assessment.state == BackendState::Fallback
            && self.others(assessment.address).filter(|backend| backend.is_fit()).count() > 1
        {
            Role::Spare
        } else {
            Role::Standby
        }
    }

    pub fn request_check(&mut self, address: SocketAddr, priority: CheckPriority) {
        if let Some(server) = self.servers.get_mut(&address) {
            server.schedule.request_check(priority);
        }
    }

    /// Has a backend checked at once, unless it is already known not to work.
    pub fn check_if_working(&mut self, address: SocketAddr) {
        if self.works(address) {
            self.request_check(address, CheckPriority::High);
        }
    }

    pub fn edit_members(&mut self, output: &mut StepOutput, edit: impl FnOnce(&mut Members)) {
        let config = &output.timing.0;
        let wall_clock = self.wall_clock;
        self.table.edit_members(output.now, config, |members| {
            edit(members);
            member::forget(members, wall_clock, config.forget_after, config.max_departed as usize);
        });
        self.rerank(output);
    }

    /// Records that the backend's certificate has just verified.
    pub fn verified(&mut self, address: SocketAddr, output: &mut StepOutput) {
        let now = self.wall_clock;
        let precision = output.timing.verified_precision();
        let is_stale = |seen: Timestamp| now.duration_since(seen).unsigned_abs() > precision;
        if self.assessment(address).is_some_and(|assessment| assessment.member.verified.is_none_or(is_stale)) {
            self.edit_members(output, |members| {
                _ = members.entry(address).and_modify(|member| member.verified = Some(now))
            });
        }
    }

    /// Records a success that is weaker than a check, such as a renewal. That only postpones the next probe.
    pub fn record_success(&mut self, address: SocketAddr, now: Instant) {
        let works = self.works(address);
        let Some(server) = self.servers.get_mut(&address) else { return };
        server.failing_since = None;
        if works {
            server.schedule.restart_timer(now, &mut self.random);
        } else {
            server.schedule.request_check(CheckPriority::Low);
        }
    }

    /// Records that the backend passed a check that `began` at that time.
    pub fn passed(&mut self, address: SocketAddr, began: Instant, output: &mut StepOutput) {
        let Some(server) = self.servers.get_mut(&address) else { return };
        // A verdict that came while this check ran is the newer one.
        if server.watches_ended > Some(began) {
            server.schedule.request_check(CheckPriority::High);
            return;
        }
        server.pass(began);
        server.schedule.restart_timer(output.now, &mut self.random);
        self.table.passed(address, output.now, &output.timing.0);
        server.schedule.check_at = match self.table.row(address).map(|row| &row.health.phase) {
            Some(Phase::Recovering { until }) => Some(*until),
            _ => None,
        };
        self.verified(address, output);
        self.rerank(output);
    }

    /// A check showed nothing, and must not be followed by the next at once.
    pub fn undecided(&mut self, address: SocketAddr, output: &StepOutput) {
        let Some(server) = self.servers.get_mut(&address) else { return };
        server.schedule.restart_timer(output.now, &mut self.random);
        server.schedule.request_check(CheckPriority::Low);
    }

    pub fn failed(
        &mut self,
        address: SocketAddr,
        fault: CheckFailure,
        witness: Witness,
        conns: &mut BackendConnections,
        output: &mut StepOutput,
    ) {
        let Some((server, cause)) = self.servers.get_mut(&address).zip(fault.cause()) else { return };
        server.fail(output.now);
        server.schedule.restart_timer(output.now, &mut self.random);
        if matches!(cause, Cause::Refused | Cause::Silent | Cause::ShuttingDown | Cause::Untrusted) {
            server.version.invalidate();
        }
        if self.table.failed(address, output.now, cause, fault.detail, witness) {
            server.watches_ended = Some(output.now);
            let leave = if cause == Cause::ShuttingDown { Leave::Gradually } else { Leave::Now };
            output.push(HealthAction::Leave(address, leave));
            if cause == Cause::Silent {
                server.sever_if_still_silent(address, conns, output);
            }
        }
        self.rerank(output);
    }

    /// Brings what the ranking knows of a backend up to date with its connections.
    pub fn update_observations(&mut self, address: SocketAddr, conns: &BackendConnections, output: &mut StepOutput) {
        let Some((server, observations)) = self.servers.get(&address).zip(self.table.observations(address)) else {
            return;
        };
        let now = Observations {
            version: server.version.reported.clone(),
            version_holds: server.version.holds(),
            unheard: conns.is_unheard(),
            outrun: server.outrun,
        };
        if *observations != now {
            *observations = now;
            self.rerank(output);
        }
    }

    /// Moves the watches off a backend that works and is leaving, once the active one has been seen to work.
    pub fn migrate_watches(&mut self, assessment: &Assessment, conns: &BackendConnections, output: &mut StepOutput) {
        let Some(active) = self.ranking.first() else { return };
        let mut should_migrate = conns.is_busy() && assessment.should_migrate_to(active);
        if should_migrate && !assessment.going_away && !assessment.is_older() {
            let departed = self.table.row(assessment.address).and_then(|row| row.departed).map(|at| at + DEPARTURE);
            let steady = self.table.grown.map(|at| at + UNSTEADY_LIST);
            should_migrate = departed.max(steady).is_some_and(|time| output.reached(time));
        }
        let active = active.address;
        let Some(passed) = self.servers.get(&active).map(|active| active.passed) else { return };
        let server = self.servers.get_mut(&assessment.address);
        if server.is_some_and(|server| server.migrate_watches(assessment.address, should_migrate, passed, output))
            && let Some(active) = self.servers.get_mut(&active).filter(|active| active.evaluation.is_none())
            && active.schedule.priority < CheckPriority::High
        {
            active.schedule.request_check(CheckPriority::High);
            output.step_again();
        }
    }

    pub fn rerank(&mut self, output: &mut StepOutput) {
        let ranking = self.table.rank();
        if ranking == self.ranking {
            return;
        }
        for (gone, _) in self.servers.extract_if(.., |address, _| self.table.row(*address).is_none()) {
            output.push(HealthAction::Leave(gone, Leave::Gradually));
        }
        for assessment in &ranking {
            let before = self.ranking.iter().find(|before| before.address == assessment.address);
            let server = self.servers.entry(assessment.address).or_insert_with(|| BackendRecord::new(output.now));
            // One that leaves the list is usually shutting down, and will say so.
            if assessment.member.departed && before.is_some_and(|before| !before.member.departed) {
                server.schedule.request_check(CheckPriority::Low);
            }
            // A server that fails or drains has often been replaced, so look for its successor.
            let goes = matches!(assessment.state, BackendState::Failed | BackendState::Draining);
            if goes && before.is_some_and(|before| before.state != assessment.state) {
                output.push(HealthAction::Rediscover);
            }
        }
        self.ranking = ranking;
        self.is_new = true;
        output.step_again();
    }
}
