//! The backends, in their order, and the recording of what is found out about them.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use jiff::Timestamp;
use tokio::time::Instant;

use super::connections::{Links, Role};
use super::member::{self, Members};
use super::message::{Action, Leave};
use super::output::Agenda;
use super::probe::CheckFailure;
use super::rank::{Assessment, Signs, Table};
use super::schedule::Urge;
use super::server::Server;
use super::state::{BackendState, Cause};
use super::timing::{DEPARTURE, UNSTEADY_LIST};
use super::tracker::{Phase, Witness};

pub struct Roll {
    pub table: Table,
    pub servers: BTreeMap<SocketAddr, Server>,
    /// Best first.
    pub ranking: Vec<Assessment>,
    /// The ranking has changed since the driver last took it.
    pub is_new: bool,
    pub wall_clock: Timestamp,
    random: fastrand::Rng,
}

impl Roll {
    pub fn new(table: Table, seed: u64) -> Self {
        let (servers, ranking, wall_clock) = Default::default();
        Self { table, servers, ranking, is_new: false, wall_clock, random: fastrand::Rng::with_seed(seed) }
    }

    pub fn standing(&self, address: SocketAddr) -> Option<&Assessment> {
        self.ranking.iter().find(|standing| standing.address == address)
    }

    pub fn works(&self, address: SocketAddr) -> bool {
        self.standing(address).is_some_and(|standing| standing.works)
    }

    pub fn active(&self) -> Option<SocketAddr> {
        self.ranking.first().map(|active| active.address)
    }

    /// The backends that could take this one's place.
    pub fn others(&self, address: SocketAddr) -> impl Iterator<Item = &Assessment> {
        self.ranking.iter().filter(move |other| other.address != address && !other.is_barred())
    }

    pub fn role(&self, standing: &Assessment, links: &Links) -> Role {
        if self.active() == Some(standing.address) || links.is_busy() {
            Role::InUse
        } else if standing.state == BackendState::Fallback
            && self.others(standing.address).filter(|it| it.is_fit()).count() > 1
        {
            Role::Spare
        } else {
            Role::Standby
        }
    }

    pub fn urge(&mut self, address: SocketAddr, urge: Urge) {
        self.servers.get_mut(&address).into_iter().for_each(|server| server.schedule.urge(urge));
    }

    /// Has a backend checked at once, unless it is already known not to work.
    pub fn doubt(&mut self, address: SocketAddr) {
        if self.works(address) {
            self.urge(address, Urge::Alarm);
        }
    }

    pub fn edit_members(&mut self, agenda: &mut Agenda, edit: impl FnOnce(&mut Members)) {
        let config = &agenda.timing.0;
        let wall_clock = self.wall_clock;
        self.table.edit_members(agenda.now, config, |members| {
            edit(members);
            member::forget(members, wall_clock, config.forget_after, config.max_departed as usize);
        });
        self.rerank(agenda);
    }

    /// Its certificate has just verified.
    pub fn verified(&mut self, address: SocketAddr, agenda: &mut Agenda) {
        let now = self.wall_clock;
        let precision = agenda.timing.verified_precision();
        let is_stale = |seen: Timestamp| now.duration_since(seen).unsigned_abs() > precision;
        if self.standing(address).is_some_and(|standing| standing.member.verified.is_none_or(is_stale)) {
            self.edit_members(agenda, |members| _ = members.entry(address).and_modify(|it| it.verified = Some(now)));
        }
    }

    /// It has shown that it works, by less than a check. That only puts off its next probe.
    pub fn vouch(&mut self, address: SocketAddr, now: Instant) {
        let works = self.works(address);
        let Some(server) = self.servers.get_mut(&address) else { return };
        server.failing_since = None;
        if works {
            server.schedule.seen(now, &mut self.random);
        } else {
            server.schedule.urge(Urge::Hearsay);
        }
    }

    /// It passed a check that `began` then.
    pub fn passed(&mut self, address: SocketAddr, began: Instant, agenda: &mut Agenda) {
        let Some(server) = self.servers.get_mut(&address) else { return };
        // A verdict that came while this check ran is the newer one.
        if server.condemned > Some(began) {
            return server.schedule.urge(Urge::Alarm);
        }
        server.pass(began);
        server.schedule.seen(agenda.now, &mut self.random);
        self.table.passed(address, agenda.now, &agenda.timing.0);
        server.schedule.appointment = match self.table.row(address).map(|row| &row.health.phase) {
            Some(Phase::Recovering { until }) => Some(*until),
            _ => None,
        };
        self.verified(address, agenda);
        self.rerank(agenda);
    }

    /// A check showed nothing, and must not be followed by the next at once.
    pub fn undecided(&mut self, address: SocketAddr, agenda: &Agenda) {
        let Some(server) = self.servers.get_mut(&address) else { return };
        server.schedule.seen(agenda.now, &mut self.random);
        server.schedule.urge(Urge::Hearsay);
    }

    pub fn failed(
        &mut self,
        address: SocketAddr,
        fault: CheckFailure,
        witness: Witness,
        links: &mut Links,
        agenda: &mut Agenda,
    ) {
        let Some((server, cause)) = self.servers.get_mut(&address).zip(fault.cause()) else { return };
        server.fail(agenda.now);
        server.schedule.seen(agenda.now, &mut self.random);
        if matches!(cause, Cause::Refused | Cause::Silent | Cause::ShuttingDown | Cause::Untrusted) {
            server.version.doubt();
        }
        if self.table.failed(address, agenda.now, cause, fault.detail, witness) {
            server.condemned = Some(agenda.now);
            let leave = if cause == Cause::ShuttingDown { Leave::Gradually } else { Leave::Now };
            agenda.order(Action::Leave(address, leave));
            if cause == Cause::Silent {
                server.desert(address, links, agenda);
            }
        }
        self.rerank(agenda);
    }

    /// Brings what the ranking knows of a backend up to date with its connections.
    pub fn note_signs(&mut self, address: SocketAddr, links: &Links, agenda: &mut Agenda) {
        let Some((server, signs)) = self.servers.get(&address).zip(self.table.signs(address)) else { return };
        let now = Signs {
            version: server.version.said.clone(),
            version_holds: server.version.holds(),
            unheard: links.is_unheard(),
            outrun: server.outrun,
        };
        if *signs != now {
            *signs = now;
            self.rerank(agenda);
        }
    }

    /// Moves the watches off a backend that works and is leaving, once the active one has been seen to work.
    pub fn give_way(&mut self, standing: &Assessment, links: &Links, agenda: &mut Agenda) {
        let Some(active) = self.ranking.first() else { return };
        let mut yields = links.is_busy() && standing.yields_to(active);
        if yields && !standing.dismissed && !standing.is_older() {
            let departed = self.table.row(standing.address).and_then(|row| row.departed).map(|at| at + DEPARTURE);
            let steady = self.table.grown.map(|at| at + UNSTEADY_LIST);
            yields = departed.max(steady).is_some_and(|time| agenda.reached(time));
        }
        let active = active.address;
        let Some(passed) = self.servers.get(&active).map(|active| active.passed) else { return };
        let server = self.servers.get_mut(&standing.address);
        if server.is_some_and(|server| server.give_way(standing.address, yields, passed, agenda))
            && let Some(active) = self.servers.get_mut(&active).filter(|active| active.trial.is_none())
            && active.schedule.urge < Urge::Alarm
        {
            active.schedule.urge(Urge::Alarm);
            agenda.again();
        }
    }

    pub fn rerank(&mut self, agenda: &mut Agenda) {
        let ranking = self.table.rank();
        if ranking == self.ranking {
            return;
        }
        for gone in self.servers.extract_if(.., |address, _| self.table.row(*address).is_none()) {
            agenda.order(Action::Leave(gone.0, Leave::Gradually));
        }
        for standing in &ranking {
            let before = self.ranking.iter().find(|before| before.address == standing.address);
            let server = self.servers.entry(standing.address).or_insert_with(|| Server::new(agenda.now));
            // One that leaves the list is usually shutting down, and will say so.
            if standing.member.departed && before.is_some_and(|before| !before.member.departed) {
                server.schedule.urge(Urge::Hearsay);
            }
            // A server that goes is often one that has been replaced.
            let goes = matches!(standing.state, BackendState::Failed | BackendState::Draining);
            if goes && before.is_some_and(|before| before.state != standing.state) {
                agenda.order(Action::Rediscover);
            }
        }
        self.ranking = ranking;
        self.is_new = true;
        agenda.again();
    }
}
