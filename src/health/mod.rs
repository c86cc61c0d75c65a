//! The health core. It makes every verdict on backends and on connections, and does no I/O: it takes [`HealthEvent`]s
//! and the time, and returns [`HealthAction`]s and a ranking.
//!
//! The more an action costs, the more evidence it needs. A late ping or a lost race prompts a check, and may change the
//! active backend. Watches are ended for a backend that fails while a witness passes. Writes and responses are cut only
//! when that has gone on for seconds, with nothing at all received from the server.

mod backends;
mod canary;
mod checks;
mod connections;
mod evaluation;
pub mod member;
mod message;
mod output;
mod peer_check;
mod probe;
pub mod rank;
mod schedule;
mod server;
pub mod state;
#[cfg(test)]
mod tests;
mod timing;
pub mod tracker;
mod version;

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::uri::PathAndQuery;
use jiff::Timestamp;
use tokio::time::Instant;

use self::backends::BackendSet;
use self::canary::Canary;
use self::checks::Checks;
use self::connections::{ConnectionTable, Role};
use self::evaluation::{Evaluation, EvaluationContext, Verdict};
pub use self::message::{Activity, Check, CheckId, ConnectionId, HealthAction, HealthEvent, Leave, Opening};
use self::output::StepOutput;
pub use self::probe::{CheckFailure, Question};
use self::probe::{CheckKind, ProbePaths};
use self::schedule::CheckPriority;
pub use self::timing::DEPARTURE;
use self::timing::Timing;
use crate::base::config::Config;
use crate::health::rank::{Assessment, RankTable};
use crate::health::state::{BackendState, Cause};
use crate::health::tracker::Witness;
use crate::policy::classify::Lane;
use crate::policy::skew::Needs;

/// A standby that has failed this many checks in a row is also tried on a new connection, in case it hides others.
const STUCK_AFTER: u32 = 3;

pub struct Core {
    output: StepOutput,
    backends: BackendSet,
    connections: ConnectionTable,
    checks: Checks,
    canary: Canary,
    probe_paths: ProbePaths,
}

impl Core {
    /// `seed` is for the jitter of its timers.
    pub fn new(table: RankTable, seed: u64, now: Instant) -> Self {
        let output = StepOutput { now, timing: Timing(Arc::default()), actions: Vec::new(), wake: now };
        Self {
            output,
            backends: BackendSet::new(table, seed),
            connections: ConnectionTable::default(),
            checks: Checks::default(),
            canary: Canary::default(),
            probe_paths: ProbePaths::default(),
        }
    }

    /// Sets the time and the settings for the calls that follow.
    pub fn at(&mut self, now: Instant, wall_clock: Timestamp, config: Arc<Config>) -> &mut Self {
        self.output.now = now;
        self.output.timing = Timing(config);
        self.backends.wall_clock = wall_clock;
        self
    }

    /// The ranking, if it has changed since the last call.
    pub fn take_ranking(&mut self) -> Option<&[Assessment]> {
        std::mem::take(&mut self.backends.is_new).then_some(&self.backends.ranking)
    }

    pub fn needs(&self) -> Needs {
        self.backends.table.needs
    }

    /// Whether the first list has been read, and each of its servers checked and asked for its version.
    pub fn is_settled(&self) -> bool {
        let is_settled = |assessment: &Assessment| match assessment.state {
            BackendState::Unverified => false,
            BackendState::Failed => true,
            _ => self.backends.servers.get(&assessment.address).is_some_and(|server| server.version.is_settled()),
        };
        !self.backends.table.bootstrapping && self.backends.ranking.iter().all(is_settled)
    }

    /// The client's renewal has passed on `backend`. Returns whether that calls for a step, as few of a busy
    /// client's do.
    pub fn renewed(&mut self, backend: SocketAddr, path: PathAndQuery, answer: Bytes, now: Instant) -> bool {
        self.backends.record_success(backend, now);
        self.canary.renewed(path, answer, now) || !self.backends.works(backend)
    }

    pub fn handle_event(&mut self, event: HealthEvent) {
        let Self { output, backends, connections, .. } = self;
        let now = output.now;
        match event {
            HealthEvent::Opened(conn, opening) => {
                connections.opened(conn, opening, now);
                // A relayed connection has shown us no certificate.
                if opening.own || opening.round_trip.is_some() {
                    backends.verified(opening.address, output);
                }
            }
            HealthEvent::Activity(conn, activity) => {
                if let Some(address) = connections.owner(conn) {
                    connections.to(address).update(conn, activity, now);
                }
            }
            HealthEvent::Pong(conn) => {
                let Some(address) = connections.owner(conn) else { return };
                connections.to(address).pong(conn, now);
                if backends.assessment(address).is_some_and(|assessment| assessment.cause == Some(Cause::Silent)) {
                    backends.request_check(address, CheckPriority::High);
                }
            }
            HealthEvent::Closed(conn) => {
                if let Some(address) = connections.closed(conn)
                    && backends.works(address)
                {
                    backends.request_check(address, CheckPriority::Low);
                }
            }
            HealthEvent::Sent(check, conn) => {
                if let Some(check) = self.checks.get_mut(check) {
                    check.sent = Some((now, conn));
                }
            }
            HealthEvent::Checked(check, result) => self.checked(check, result),
            HealthEvent::LateReply(check) => {
                let server = self.checks.get(check).and_then(|check| backends.servers.get_mut(&check.address));
                if let Some(server) = server {
                    server.recheck();
                }
            }
            HealthEvent::Identified(address, answer) => {
                if let Some(server) = backends.servers.get_mut(&address) {
                    server.version.record_answer(answer, now);
                }
                // Whoever waits for the first versions must be woken by a failure to get one too.
                backends.is_new = true;
            }
            HealthEvent::CheckRequested(address) => backends.request_check(address, CheckPriority::Low),
            HealthEvent::Overtaken { losers, winner } => {
                for loser in losers {
                    backends.request_check(
                        loser,
                        if backends.works(loser) || loser == winner {
                            CheckPriority::High
                        } else {
                            CheckPriority::None
                        },
                    );
                    backends.table.overtaken(loser, winner, now);
                }
                // Rank once after all losers, or a loser that is next in line would briefly be made active.
                backends.rerank(output);
            }
            HealthEvent::Suspected(address, version) => {
                if let Some(server) = backends.servers.get_mut(&address)
                    && server.suspect(output)
                    && let Some((lease, version)) = self.probe_paths.lease.as_ref().zip(version)
                    && output.timing.0.canary
                    && connections.to(address).is_busy()
                {
                    server.schedule.canary = Some(canary::at_version(lease, &version));
                }
            }
            HealthEvent::ClientNeeds(needs) => self.set_needs(needs),
            HealthEvent::CredentialsChanged => {
                for server in backends.servers.values_mut() {
                    server.schedule.request_check(CheckPriority::High);
                }
            }
            HealthEvent::InitialMembers(remembered, named) => backends.edit_members(output, |members| {
                *members = remembered;
                member::apply_names(members, &named);
            }),
            HealthEvent::Resolved(named) => {
                backends.edit_members(output, |members| member::apply_names(members, &named))
            }
            HealthEvent::Listed(listed, path) => {
                self.probe_paths.list = Some(path);
                backends.edit_members(output, |members| member::apply_list(members, &listed));
                backends.is_new |= std::mem::take(&mut backends.table.bootstrapping);
            }
            HealthEvent::ListDenied => {
                self.probe_paths.list = None;
                backends.is_new |= std::mem::take(&mut backends.table.bootstrapping);
            }
            HealthEvent::Drains(drains) => {
                backends.table.drains = drains;
                backends.rerank(output);
            }
        }
    }

    /// Makes every decision that is due. Returns the actions, and when it must be called again at the latest.
    pub fn step(&mut self) -> (Vec<HealthAction>, Instant) {
        loop {
            self.output.wake = self.output.now + self.output.timing.ping_interval(true);
            if let Some(read) = self.canary.step(&mut self.output) {
                self.send_canary(read);
            }
            let addresses: Vec<_> = self.backends.servers.keys().copied().collect();
            for address in &addresses {
                self.step_backend(*address);
            }
            self.connections.wind_down(|address| addresses.contains(&address), &mut self.output);
            self.checks.forget(&mut self.output, |_, check| {
                let is_known = |address| addresses.contains(&address);
                !is_known(check.address) || !check.evaluation.is_none_or(is_known)
            });
            if self.output.wake > self.output.now {
                return (std::mem::take(&mut self.output.actions), self.output.wake);
            }
        }
    }

    fn set_needs(&mut self, needs: Needs) {
        let BackendSet { table, servers, ranking, .. } = &mut self.backends;
        if std::mem::replace(&mut table.needs, needs).version.is_some_and(|before| Some(before) != needs.version) {
            // A client is upgraded after its own server, so what that last said may be out of date.
            for entry in ranking.iter().filter(|assessment| assessment.member.entry) {
                if let Some(server) = servers.get_mut(&entry.address) {
                    server.version = Default::default();
                }
                if let Some(observations) = table.observations(entry.address) {
                    observations.version = None;
                }
            }
        }
        self.backends.rerank(&mut self.output);
    }

    /// Records a check's result. A suspect's own checks are left to its evaluation. Any other counts for or against the
    /// backend that answered it.
    fn checked(&mut self, id: CheckId, result: Result<(), CheckFailure>) {
        let Some(check) = self.checks.get_mut(id) else { return };
        check.ended = Some((self.output.now, result));
        let address = check.address;
        let began = check.began;
        let lingered = check.evaluation.is_none();
        if check.evaluation == Some(address) {
            return;
        }
        if !check.has_passed() {
            self.backends.check_if_working(address);
        } else if check.general {
            self.record_pass(address, began, lingered);
        }
    }

    /// Records a pass. If it `is_news`, failed backends that are still in use for lack of a witness are checked again,
    /// since they may have one now.
    fn record_pass(&mut self, address: SocketAddr, began: Instant, is_news: bool) {
        let is_news = is_news || !self.backends.works(address);
        self.backends.passed(address, began, &mut self.output);
        let waiting = self.backends.ranking.iter().filter(|assessment| {
            let role = self.backends.role(assessment, self.connections.to(assessment.address));
            let evaluation =
                self.backends.servers.get(&assessment.address).and_then(|server| server.evaluation.as_ref());
            let is_idle = evaluation.is_none_or(|evaluation| evaluation.kind != CheckKind::Full);
            is_news && is_idle && assessment.state == BackendState::Failed && role == Role::InUse
        });
        let waiting: Vec<_> = waiting.map(|assessment| assessment.address).collect();
        for address in waiting {
            self.backends.request_check(address, CheckPriority::High);
        }
    }

    /// Schedules the canary's read on each backend that carries watches.
    fn send_canary(&mut self, read: String) {
        let BackendSet { ranking, servers, .. } = &mut self.backends;
        let is_on = self.output.timing.0.canary;
        let carriers =
            ranking.iter().filter(|backend| is_on && backend.works && self.connections.to(backend.address).is_busy());
        let mut targets: Vec<_> = carriers.collect();
        // The checks read this Lease too, and need to know whether they may.
        if targets.is_empty() {
            targets.extend(ranking.first().filter(|active| self.probe_paths.lease.is_none() || !active.works));
        }
        for target in targets {
            if let Some(server) = servers.get_mut(&target.address) {
                server.schedule.canary = Some(read.clone());
            }
        }
        self.probe_paths.cached = Some(read);
    }

    /// One backend's part of a step.
    fn step_backend(&mut self, address: SocketAddr) -> Option<()> {
        let assessment = self.backends.assessment(address)?.clone();
        let conns = self.connections.to(address);
        let role = self.backends.role(&assessment, conns);
        if conns.step(role, &mut self.output) {
            self.backends.check_if_working(address);
        }
        self.backends.migrate_watches(&assessment, conns, &mut self.output);

        let is_last = role == Role::InUse && !self.backends.others(address).any(|other| other.works);
        let server = self.backends.servers.get_mut(&address)?;
        let is_stuck = role != Role::InUse && server.schedule.failures >= STUCK_AFTER;
        let may_hide = assessment.member.hides_others() || is_last || is_stuck;
        let running = server.evaluation.as_ref().map(|evaluation| &evaluation.kind);
        if let Some(kind) = server.schedule.next(&assessment, role, running, &mut self.output) {
            if let Some(Evaluation { kind: CheckKind::Stall(read), .. }) = server.evaluation.take() {
                server.schedule.canary.get_or_insert(read);
            }
            self.checks.close(address, false, &mut self.output);
            // Where each connection may have its own server, the one with the watches matters most.
            let lane = if may_hide && conns.has(Lane::Main) { Lane::Main } else { Lane::Lease };
            let check = Check { address, lane, fresh: false, probes: self.probe_paths.questions(&kind, &assessment) };
            server.evaluation = Some(Evaluation::start(kind, check, &mut self.checks, &mut self.output));
        }
        let may_answer = assessment.works || assessment.is_present() || assessment.state == BackendState::Unverified;
        server.version.step(address, conns, assessment.member.hides_others(), may_answer, &mut self.output);
        self.backends.update_observations(address, conns, &mut self.output);

        let mut evaluation = self.backends.servers.get_mut(&address)?.evaluation.take()?;
        let mut context = EvaluationContext {
            witnesses: self.witnesses(&assessment, role, &evaluation.kind),
            may_hide,
            lasting: self.backends.servers.get(&address)?.has_long_failed(&self.output),
            output: &mut self.output,
            checks: &mut self.checks,
            connections: &mut self.connections,
        };
        match evaluation.step(&mut context) {
            Some(verdict) => self.conclude(address, evaluation, verdict),
            None => self.backends.servers.get_mut(&address)?.evaluation = Some(evaluation),
        }
        Some(())
    }

    fn witnesses(&self, suspect: &Assessment, role: Role, kind: &CheckKind) -> Option<Vec<Check>> {
        let matters = match kind {
            CheckKind::Routine => false,
            CheckKind::Full => role == Role::InUse || suspect.state == BackendState::Overtaken,
            CheckKind::Stall(_) => suspect.works && self.output.timing.0.canary,
        };
        let others = self
            .backends
            .others(suspect.address)
            .filter(|backend| backend.is_reachable() || backend.state == BackendState::Unverified);
        let check = |other: &Assessment| Check {
            address: other.address,
            lane: Lane::Lease,
            fresh: false,
            probes: self.probe_paths.questions(kind, other),
        };
        matters.then(|| others.map(check).collect())
    }

    fn conclude(&mut self, address: SocketAddr, evaluation: Evaluation, verdict: Verdict) {
        let lingers = matches!(verdict, Verdict::Failed(_, Witness::Lacking | Witness::Unasked));
        match verdict {
            Verdict::Passed(fresh) => self.conclude_pass(address, evaluation, fresh),
            Verdict::Moved(fresh) => {
                let dialled = self.checks.get(fresh).map_or(evaluation.began, |fresh| fresh.began);
                self.connections.to(address).abandon_before(dialled, &mut self.output);
                self.conclude_pass(address, evaluation, Some(fresh));
            }
            Verdict::Failed(fault, witness) => {
                if let (CheckKind::Stall(read), Witness::Found) = (evaluation.kind, witness) {
                    self.probe_paths.cached = Some(read);
                }
                self.mark_unanswered(address, witness == Witness::Found);
                self.backends.failed(address, fault, witness, self.connections.to(address), &mut self.output);
            }
            Verdict::Undecided(fault) => match (evaluation.kind, fault.map(|fault| fault.cause())) {
                (_, Some(None)) => self.backends.undecided(address, &self.output),
                (CheckKind::Stall(_), Some(Some(Cause::Denied))) if self.backends.active() == Some(address) => {
                    self.probe_paths.lease = None;
                }
                _ => {
                    self.backends.undecided(address, &self.output);
                    self.backends.request_check(address, CheckPriority::High);
                }
            },
        }
        self.checks.close(address, lingers, &mut self.output);
        self.output.step_again();
    }

    /// Ends an evaluation that passed. If it passed only on the `fresh` check's connection, that replaces the old one.
    fn conclude_pass(&mut self, address: SocketAddr, evaluation: Evaluation, fresh: Option<CheckId>) {
        if let Some((fresh, server)) = fresh.zip(self.backends.servers.get_mut(&address)) {
            self.output.push(HealthAction::Adopt(fresh));
            server.version.invalidate();
        }
        match evaluation.kind {
            CheckKind::Stall(read) => {
                self.probe_paths.lease = Some(canary::lease_of(&read).to_owned());
                self.backends.record_success(address, self.output.now);
            }
            CheckKind::Routine if !self.backends.works(address) => {}
            CheckKind::Routine | CheckKind::Full => self.record_pass(address, evaluation.began, false),
        }
    }

    /// The would-be witnesses that have not answered are checked too. If another `outran` them, they must not be
    /// next in line meanwhile.
    fn mark_unanswered(&mut self, suspect: SocketAddr, outran: bool) {
        let last_pass = self.checks.of(suspect).rfind(|(_, check)| check.has_passed()).map(|(id, _)| id);
        for (id, check) in
            self.checks.of(suspect).filter(|(_, check)| check.address != suspect && check.ended.is_none())
        {
            let works = self.backends.works(check.address);
            let Some(server) = self.backends.servers.get_mut(&check.address).filter(|_| works) else { continue };
            server.schedule.request_check(CheckPriority::High);
            server.outrun = outran && Some(id) < last_pass && server.passed < Some(check.began);
            self.backends.update_observations(check.address, self.connections.to(check.address), &mut self.output);
        }
    }
}
