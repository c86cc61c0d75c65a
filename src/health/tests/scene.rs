//! A core and some servers on a hand-moved clock.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::health::member::Named;
use crate::health::rank::{Assessment, Table};
use crate::health::state::Blame;
use crate::health::{Action, Activity, Check, CheckFailure, CheckId, ConnectionId, Core, HealthEvent, Leave, Opening};
use crate::policy::classify::Lane;
use crate::policy::skew::{Needs, ServerVersion};

pub const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Sound,
    /// It answers pings and no checks.
    Hung,
    Silent,
    /// Checks fail at once.
    Failing(Blame),
}

pub struct Link {
    pub address: SocketAddr,
    lane: Lane,
    /// Nothing crosses it, whatever its server does.
    pub forgotten: bool,
    pub idle: bool,
    pub heard: Instant,
}

enum Errand {
    Ping(ConnectionId),
    Check(CheckId, Check, Option<ConnectionId>),
    Identify(SocketAddr),
}

pub struct Scene {
    pub core: Core,
    pub now: Instant,
    pub modes: BTreeMap<SocketAddr, Mode>,
    pub round_trips: BTreeMap<SocketAddr, Duration>,
    pub links: BTreeMap<ConnectionId, Link>,
    /// The connection with the client's watches, which leads to the first backend.
    pub watched: ConnectionId,
    /// Every order since the fault, and how long after it.
    pub orders: Vec<(Duration, Action)>,
    ranking: Vec<Assessment>,
    errands: Vec<(Instant, Errand)>,
    struck: Instant,
    opened: u64,
}

pub fn at(number: u8) -> SocketAddr {
    ([192, 0, 2, number], 6443).into()
}

impl Scene {
    /// Settled, with the servers in the order of [`Scene::order`].
    pub fn new(servers: u8) -> Self {
        let now = Instant::now();
        let table = Table::new("node".into(), Needs::default(), Box::new(|_| false));
        let addresses: Vec<_> = (1..=servers).map(at).collect();
        let mut scene = Self {
            core: Core::new(table, 1, now),
            now,
            modes: addresses.iter().map(|address| (*address, Mode::Sound)).collect(),
            round_trips: BTreeMap::new(),
            links: BTreeMap::new(),
            watched: ConnectionId(0),
            orders: Vec::new(),
            ranking: Vec::new(),
            errands: Vec::new(),
            struck: now,
            opened: 0,
        };
        let entry = Named { name: at(1).to_string(), entry: true, addresses: Some(vec![at(1)]) };
        scene.tell(HealthEvent::Founded(Default::default(), vec![entry]));
        scene.tell(HealthEvent::Listed(addresses, "/list"));
        scene.pass(1000);
        scene.watched = scene.open(scene.order()[0], Lane::Main);
        scene.pass(2000);
        scene.strike(&[], Mode::Sound);
        scene
    }

    pub fn tell(&mut self, event: HealthEvent) {
        self.core.at(self.now, Timestamp::UNIX_EPOCH, Arc::default()).hear(event);
    }

    /// Sends the canary on its way.
    pub fn renew(&mut self, on: SocketAddr) {
        let answer = r#"{"metadata":{"resourceVersion":"7"}}"#;
        self.core.renewed(on, "/lease".parse().unwrap(), answer.into(), self.now);
    }

    pub fn order(&self) -> Vec<SocketAddr> {
        self.ranking.iter().map(|standing| standing.address).collect()
    }

    pub fn standing(&self, address: SocketAddr) -> &Assessment {
        self.ranking.iter().find(|standing| standing.address == address).unwrap()
    }

    pub fn strike(&mut self, victims: &[SocketAddr], mode: Mode) {
        self.set(victims, mode);
        self.struck = self.now;
        self.orders.clear();
    }

    pub fn set(&mut self, servers: &[SocketAddr], mode: Mode) {
        self.modes.extend(servers.iter().map(|server| (*server, mode)));
    }

    /// In milliseconds after the fault.
    pub fn when(&self, wanted: &Action) -> Option<u128> {
        self.orders.iter().find(|(_, order)| order == wanted).map(|(at, _)| at.as_millis())
    }

    /// The orders that end a watch or a request.
    pub fn harm(&self) -> Vec<&(Duration, Action)> {
        let harms = |order: &Action| match order {
            Action::Close(link) | Action::Abandon(link) => *link == self.watched,
            Action::Leave(_, Leave::Gradually | Leave::Now | Leave::Severed) => true,
            _ => false,
        };
        self.orders.iter().filter(|(_, order)| harms(order)).collect()
    }

    pub fn pass(&mut self, milliseconds: u64) {
        let end = self.now + Duration::from_millis(milliseconds);
        while self.now < end {
            self.now += TICK;
            for (since, errand) in std::mem::take(&mut self.errands) {
                let unfinished = self.run(since, errand);
                self.errands.extend(unfinished);
            }
            let core = self.core.at(self.now, Timestamp::UNIX_EPOCH, Arc::default());
            for (id, link) in &self.links {
                let streams = usize::from(!link.idle);
                core.hear(HealthEvent::Activity(
                    *id,
                    Activity { heard: link.heard, streams, used: true, retired: false },
                ));
            }
            let (orders, wake) = core.step();
            assert!(wake > self.now);
            core.take_ranking().into_iter().for_each(|ranking| self.ranking = ranking.to_vec());
            orders.into_iter().for_each(|order| self.obey(order));
        }
    }

    pub fn open(&mut self, address: SocketAddr, lane: Lane) -> ConnectionId {
        self.opened += 1;
        let id = ConnectionId(self.opened);
        self.links.insert(id, Link { address, lane, forgotten: false, idle: lane != Lane::Main, heard: self.now });
        self.tell(HealthEvent::Opened(
            id,
            Opening { address, lane, own: true, round_trip: Some(self.round_trip(address)) },
        ));
        id
    }

    fn round_trip(&self, address: SocketAddr) -> Duration {
        self.round_trips.get(&address).copied().unwrap_or(TICK)
    }

    fn pooled(&self, address: SocketAddr, lane: Lane) -> Option<ConnectionId> {
        self.links.iter().find(|(_, link)| (link.address, link.lane) == (address, lane)).map(|(id, _)| *id)
    }

    fn obey(&mut self, order: Action) {
        match &order {
            Action::Ping(link) => self.errands.push((self.now, Errand::Ping(*link))),
            Action::Check(id, check) => self.errands.push((self.now, Errand::Check(*id, check.clone(), None))),
            Action::Identify(address) => self.errands.push((self.now, Errand::Identify(*address))),
            Action::Forget(id) => self.errands.retain(|(_, it)| !matches!(it, Errand::Check(other, ..) if other == id)),
            Action::Close(link) => {
                self.links.remove(link);
                self.tell(HealthEvent::Closed(*link));
            }
            _ => {}
        }
        self.orders.push((self.now - self.struck, order));
    }

    /// Whether what was sent on `id` at `since` has had its answer by now.
    fn crosses(&mut self, id: ConnectionId, since: Instant) -> bool {
        let Some(address) = self.links.get(&id).filter(|link| !link.forgotten).map(|link| link.address) else {
            return false;
        };
        let crosses = self.modes[&address] != Mode::Silent && self.now >= since + self.round_trip(address);
        self.links.entry(id).and_modify(|link| link.heard = if crosses { self.now } else { link.heard });
        crosses
    }

    fn run(&mut self, since: Instant, errand: Errand) -> Option<(Instant, Errand)> {
        match errand {
            Errand::Ping(link) if self.crosses(link, since) => self.tell(HealthEvent::Pong(link)),
            Errand::Identify(address) if let Some(link) = self.pooled(address, Lane::Lease) => {
                let version = ServerVersion { text: "v1.34.3".into(), minor: "1.34".parse().unwrap() };
                self.tell(HealthEvent::Identified(address, Some((link, version))));
            }
            Errand::Check(id, check, _) if let Mode::Failing(blame) = self.modes[&check.address] => {
                self.tell(HealthEvent::Checked(id, Err(CheckFailure { blame, detail: "on purpose".into() })));
            }
            Errand::Check(id, check, None) => {
                let connects = self.modes[&check.address] != Mode::Silent
                    && self.now >= since + 3 * self.round_trip(check.address);
                let link = match self.pooled(check.address, check.lane).filter(|_| !check.fresh) {
                    None if connects => self.open(check.address, Lane::Lease),
                    None => return Some((since, Errand::Check(id, check, None))),
                    Some(link) => link,
                };
                self.tell(HealthEvent::Sent(id, link));
                return Some((self.now, Errand::Check(id, check, Some(link))));
            }
            Errand::Check(id, check, Some(link))
                if self.modes[&check.address] == Mode::Sound && self.crosses(link, since) =>
            {
                self.tell(HealthEvent::Checked(id, Ok(())));
            }
            waiting => return Some((since, waiting)),
        }
        None
    }
}
