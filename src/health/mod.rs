//! The health core. It makes every verdict on backends and on connections, and does no I/O: it is told [`HealthEvent`]s
//! and the time, and gives [`Action`]s and a ranking.
//!
//! An act needs evidence in proportion to its price. A late ping or a lost race prompts a check, and may change the
//! active backend. Watches are ended for a backend that fails while a witness passes. Writes and responses are cut
//! only when that has gone on for seconds, with nothing at all heard from the server.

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

use self::backends::Roll;
use self::canary::Canary;
use self::checks::Checks;
use self::connections::{Network, Role};
use self::evaluation::{Context, Evaluation, Verdict};
pub use self::message::{Action, Activity, Check, CheckId, ConnectionId, HealthEvent, Leave, Opening};
use self::output::Agenda;
pub use self::probe::{CheckFailure, Question};
use self::probe::{CheckKind, ProbePaths};
use self::schedule::Urge;
pub use self::timing::DEPARTURE;
use self::timing::Timing;
use crate::base::config::Config;
use crate::health::rank::{Assessment, Table};
use crate::health::state::{BackendState, Cause};
use crate::health::tracker::Witness;
use crate::policy::classify::Lane;
use crate::policy::skew::Needs;

/// A standby that has failed this many checks in a row is also tried on a new connection, in case it hides others.
const STUCK_AFTER: u32 = 3;

pub struct Core {
    agenda: Agenda,
    roll: Roll,
    network: Network,
    checks: Checks,
    canary: Canary,
    proof: ProbePaths,
}

impl Core {
    /// `seed` is for the jitter of its timers.
    pub fn new(table: Table, seed: u64, now: Instant) -> Self {
        let (network, checks, canary, proof) = Default::default();
        let agenda = Agenda { now, timing: Timing(Arc::default()), orders: Vec::new(), wake: now };
        Self { agenda, roll: Roll::new(table, seed), network, checks, canary, proof }
    }

    /// Sets the time and the settings for the calls that follow.
    pub fn at(&mut self, now: Instant, wall_clock: Timestamp, config: Arc<Config>) -> &mut Self {
        self.agenda.now = now;
        self.agenda.timing = Timing(config);
        self.roll.wall_clock = wall_clock;
        self
    }

    /// The ranking, if it has changed since the last call.
    pub fn take_ranking(&mut self) -> Option<&[Assessment]> {
        std::mem::take(&mut self.roll.is_new).then_some(&self.roll.ranking)
    }

    pub fn needs(&self) -> Needs {
        self.roll.table.needs
    }

    /// Whether the first list has been read, and each of its servers checked and asked for its version.
    pub fn is_settled(&self) -> bool {
        let is_settled = |standing: &Assessment| match standing.state {
            BackendState::Unverified => false,
            BackendState::Failed => true,
            _ => self.roll.servers.get(&standing.address).is_some_and(|server| server.version.is_settled()),
        };
        !self.roll.table.founding && self.roll.ranking.iter().all(is_settled)
    }

    /// The client's renewal has passed on `backend`. Returns whether that calls for a step, as few of a busy
    /// client's do.
    pub fn renewed(&mut self, backend: SocketAddr, path: PathAndQuery, answer: Bytes, now: Instant) -> bool {
        self.roll.vouch(backend, now);
        self.canary.renewed(path, answer, now) || !self.roll.works(backend)
    }

    pub fn hear(&mut self, event: HealthEvent) {
        let Self { agenda, roll, network, .. } = self;
        let now = agenda.now;
        match event {
            HealthEvent::Opened(link, opening) => {
                network.opened(link, opening, now);
                // A relayed connection has shown us no certificate.
                if opening.own || opening.round_trip.is_some() {
                    roll.verified(opening.address, agenda);
                }
            }
            HealthEvent::Activity(link, activity) => {
                network.owner(link).into_iter().for_each(|at| network.to(at).update(link, activity, now));
            }
            HealthEvent::Pong(link) => {
                let Some(address) = network.owner(link) else { return };
                network.to(address).pong(link, now);
                if roll.standing(address).is_some_and(|standing| standing.cause == Some(Cause::Silent)) {
                    roll.urge(address, Urge::Alarm);
                }
            }
            HealthEvent::Closed(link) => {
                network
                    .closed(link)
                    .filter(|at| roll.works(*at))
                    .into_iter()
                    .for_each(|at| roll.urge(at, Urge::Hearsay));
            }
            HealthEvent::Sent(check, link) => {
                self.checks.get_mut(check).into_iter().for_each(|it| it.sent = Some((now, link)))
            }
            HealthEvent::Checked(check, result) => self.checked(check, result),
            HealthEvent::Stirred(check) => {
                let server = self.checks.get(check).and_then(|check| roll.servers.get_mut(&check.address));
                server.into_iter().for_each(server::Server::stir);
            }
            HealthEvent::Identified(address, answer) => {
                roll.servers.get_mut(&address).into_iter().for_each(|it| it.version.heard(answer.clone(), now));
                // Whoever waits for the first versions must hear of a failure to get one too.
                roll.is_new = true;
            }
            HealthEvent::Complaint(address) => roll.urge(address, Urge::Hearsay),
            HealthEvent::Overtaken { losers, winner } => {
                for loser in losers {
                    roll.urge(loser, if roll.works(loser) || loser == winner { Urge::Alarm } else { Urge::None });
                    roll.table.overtaken(loser, winner, now);
                }
                // Once, or a loser that is next in line would be made active for no request.
                roll.rerank(agenda);
            }
            HealthEvent::Suspected(address, version) => {
                if let Some(server) = roll.servers.get_mut(&address)
                    && server.suspect(agenda)
                    && let Some((lease, version)) = self.proof.lease.as_ref().zip(version)
                    && agenda.timing.0.canary
                    && network.to(address).is_busy()
                {
                    server.schedule.canary = Some(canary::at_version(lease, &version));
                }
            }
            HealthEvent::Introduced(needs) => self.introduced(needs),
            HealthEvent::CredentialsChanged => roll.servers.values_mut().for_each(|it| it.schedule.urge(Urge::Alarm)),
            HealthEvent::Founded(remembered, named) => roll.edit_members(agenda, |members| {
                *members = remembered;
                member::apply_names(members, &named);
            }),
            HealthEvent::Resolved(named) => roll.edit_members(agenda, |members| member::apply_names(members, &named)),
            HealthEvent::Listed(listed, path) => {
                self.proof.list = Some(path);
                roll.edit_members(agenda, |members| member::apply_list(members, &listed));
                roll.is_new |= std::mem::take(&mut roll.table.founding);
            }
            HealthEvent::ListDenied => {
                self.proof.list = None;
                roll.is_new |= std::mem::take(&mut roll.table.founding);
            }
            HealthEvent::Drains(drains) => {
                roll.table.drains = drains;
                roll.rerank(agenda);
            }
        }
    }

    /// Makes every decision that is due. Returns the orders, and when it must be called again at the latest.
    pub fn step(&mut self) -> (Vec<Action>, Instant) {
        loop {
            self.agenda.wake = self.agenda.now + self.agenda.timing.ping_interval(true);
            if let Some(read) = self.canary.step(&mut self.agenda) {
                self.send_canary(read);
            }
            let addresses: Vec<_> = self.roll.servers.keys().copied().collect();
            addresses.iter().for_each(|address| _ = self.tend(*address));
            self.network.wind_down(|address| addresses.contains(&address), &mut self.agenda);
            self.checks.forget(&mut self.agenda, |_, check| {
                let is_known = |address| addresses.contains(&address);
                !is_known(check.address) || !check.trial.is_none_or(is_known)
            });
            if self.agenda.wake > self.agenda.now {
                return (std::mem::take(&mut self.agenda.orders), self.agenda.wake);
            }
        }
    }

    fn introduced(&mut self, needs: Needs) {
        let Roll { table, servers, ranking, .. } = &mut self.roll;
        if std::mem::replace(&mut table.needs, needs).version.is_some_and(|before| Some(before) != needs.version) {
            // A client is upgraded after its own server, so what that last said may be out of date.
            for entry in ranking.iter().filter(|standing| standing.member.entry) {
                servers.get_mut(&entry.address).into_iter().for_each(|server| server.version = Default::default());
                table.signs(entry.address).into_iter().for_each(|signs| signs.version = None);
            }
        }
        self.roll.rerank(&mut self.agenda);
    }

    /// A suspect's own checks are for its trial to weigh. Any other speaks for the backend that answered it.
    fn checked(&mut self, id: CheckId, result: Result<(), CheckFailure>) {
        let Some(check) = self.checks.get_mut(id) else { return };
        check.ended = Some((self.agenda.now, result));
        let address = check.address;
        let began = check.began;
        let lingered = check.trial.is_none();
        if check.trial == Some(address) {
            return;
        }
        if !check.has_passed() {
            self.roll.doubt(address);
        } else if check.general {
            self.record_pass(address, began, lingered);
        }
    }

    /// If that `is_news`, the backends that have our requests only for want of a witness may have one now.
    fn record_pass(&mut self, address: SocketAddr, began: Instant, is_news: bool) {
        let is_news = is_news || !self.roll.works(address);
        self.roll.passed(address, began, &mut self.agenda);
        let waiting = self.roll.ranking.iter().filter(|standing| {
            let role = self.roll.role(standing, self.network.to(standing.address));
            let trial = self.roll.servers.get(&standing.address).and_then(|server| server.trial.as_ref());
            let is_idle = trial.is_none_or(|trial| trial.charge != CheckKind::Full);
            is_news && is_idle && standing.state == BackendState::Failed && role == Role::InUse
        });
        let waiting: Vec<_> = waiting.map(|standing| standing.address).collect();
        waiting.into_iter().for_each(|address| self.roll.urge(address, Urge::Alarm));
    }

    /// To each backend that carries watches.
    fn send_canary(&mut self, read: String) {
        let Roll { ranking, servers, .. } = &mut self.roll;
        let is_on = self.agenda.timing.0.canary;
        let carriers = ranking.iter().filter(|it| is_on && it.works && self.network.to(it.address).is_busy());
        let mut subjects: Vec<_> = carriers.collect();
        // The checks read this Lease too, and need to know whether they may.
        if subjects.is_empty() {
            subjects.extend(ranking.first().filter(|active| self.proof.lease.is_none() || !active.works));
        }
        for subject in subjects {
            servers.get_mut(&subject.address).into_iter().for_each(|it| it.schedule.canary = Some(read.clone()));
        }
        self.proof.cached = Some(read);
    }

    /// One backend's part of a step.
    fn tend(&mut self, address: SocketAddr) -> Option<()> {
        let standing = self.roll.standing(address)?.clone();
        let links = self.network.to(address);
        let role = self.roll.role(&standing, links);
        if links.step(role, &mut self.agenda) {
            self.roll.doubt(address);
        }
        self.roll.give_way(&standing, links, &mut self.agenda);

        let is_last = role == Role::InUse && !self.roll.others(address).any(|other| other.works);
        let server = self.roll.servers.get_mut(&address)?;
        let is_stuck = role != Role::InUse && server.schedule.failures >= STUCK_AFTER;
        let may_hide = standing.member.hides_others() || is_last || is_stuck;
        let running = server.trial.as_ref().map(|trial| &trial.charge);
        if let Some(charge) = server.schedule.next(&standing, role, running, &mut self.agenda) {
            if let Some(Evaluation { charge: CheckKind::Stall(read), .. }) = server.trial.take() {
                server.schedule.canary.get_or_insert(read);
            }
            self.checks.close(address, false, &mut self.agenda);
            // Where each connection may have its own server, the one with the watches matters most.
            let lane = if may_hide && links.has(Lane::Main) { Lane::Main } else { Lane::Lease };
            let check = Check { address, lane, fresh: false, questions: self.proof.questions(&charge, &standing) };
            server.trial = Some(Evaluation::open(charge, check, &mut self.checks, &mut self.agenda));
        }
        let may_answer = standing.works || standing.is_present() || standing.state == BackendState::Unverified;
        server.version.step(address, links, standing.member.hides_others(), may_answer, &mut self.agenda);
        self.roll.note_signs(address, links, &mut self.agenda);

        let mut trial = self.roll.servers.get_mut(&address)?.trial.take()?;
        let mut court = Context {
            witnesses: self.witnesses(&standing, role, &trial.charge),
            may_hide,
            lasting: self.roll.servers.get(&address)?.has_long_failed(&self.agenda),
            agenda: &mut self.agenda,
            checks: &mut self.checks,
            network: &mut self.network,
        };
        match trial.step(&mut court) {
            Some(verdict) => self.conclude(address, trial, verdict),
            None => self.roll.servers.get_mut(&address)?.trial = Some(trial),
        }
        Some(())
    }

    fn witnesses(&self, suspect: &Assessment, role: Role, charge: &CheckKind) -> Option<Vec<Check>> {
        let matters = match charge {
            CheckKind::Routine => false,
            CheckKind::Full => role == Role::InUse || suspect.state == BackendState::Overtaken,
            CheckKind::Stall(_) => suspect.works && self.agenda.timing.0.canary,
        };
        let others =
            self.roll.others(suspect.address).filter(|it| it.is_reachable() || it.state == BackendState::Unverified);
        let check = |other: &Assessment| Check {
            address: other.address,
            lane: Lane::Lease,
            fresh: false,
            questions: self.proof.questions(charge, other),
        };
        matters.then(|| others.map(check).collect())
    }

    fn conclude(&mut self, address: SocketAddr, trial: Evaluation, verdict: Verdict) {
        let lingers = matches!(verdict, Verdict::Failed(_, Witness::Lacking | Witness::Unasked));
        match verdict {
            Verdict::Passed(fresh) => self.acquit(address, trial, fresh),
            Verdict::Moved(fresh) => {
                let dialled = self.checks.get(fresh).map_or(trial.began, |fresh| fresh.began);
                self.network.to(address).abandon_before(dialled, &mut self.agenda);
                self.acquit(address, trial, Some(fresh));
            }
            Verdict::Failed(fault, witness) => {
                if let (CheckKind::Stall(read), Witness::Found) = (trial.charge, witness) {
                    self.proof.cached = Some(read);
                }
                self.mark_unanswered(address, witness == Witness::Found);
                self.roll.failed(address, fault, witness, self.network.to(address), &mut self.agenda);
            }
            Verdict::Undecided(fault) => match (trial.charge, fault.map(|fault| fault.cause())) {
                (_, Some(None)) => self.roll.undecided(address, &self.agenda),
                (CheckKind::Stall(_), Some(Some(Cause::Denied))) if self.roll.active() == Some(address) => {
                    self.proof.lease = None;
                }
                _ => {
                    self.roll.undecided(address, &self.agenda);
                    self.roll.urge(address, Urge::Alarm);
                }
            },
        }
        self.checks.close(address, lingers, &mut self.agenda);
        self.agenda.again();
    }

    /// It has passed, perhaps only on the `fresh` check's connection, which then takes the old one's place.
    fn acquit(&mut self, address: SocketAddr, trial: Evaluation, fresh: Option<CheckId>) {
        if let Some((fresh, server)) = fresh.zip(self.roll.servers.get_mut(&address)) {
            self.agenda.order(Action::Adopt(fresh));
            server.version.doubt();
        }
        match trial.charge {
            CheckKind::Stall(read) => {
                self.proof.lease = Some(canary::lease_of(&read).to_owned());
                self.roll.vouch(address, self.agenda.now);
            }
            CheckKind::Routine if !self.roll.works(address) => {}
            CheckKind::Routine | CheckKind::Full => self.record_pass(address, trial.began, false),
        }
    }

    /// The would-be witnesses that have not answered are checked too. If another `outran` them, they must not be
    /// next in line meanwhile.
    fn mark_unanswered(&mut self, suspect: SocketAddr, outran: bool) {
        let last_pass = self.checks.of(suspect).rfind(|(_, check)| check.has_passed()).map(|(id, _)| id);
        for (id, check) in self.checks.of(suspect).filter(|(_, it)| it.address != suspect && it.ended.is_none()) {
            let works = self.roll.works(check.address);
            let Some(server) = self.roll.servers.get_mut(&check.address).filter(|_| works) else { continue };
            server.schedule.urge(Urge::Alarm);
            server.outrun = outran && Some(id) < last_pass && server.passed < Some(check.began);
            self.roll.note_signs(check.address, self.network.to(check.address), &mut self.agenda);
        }
    }
}
