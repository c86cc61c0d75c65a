//! A core and some servers on a hand-moved clock.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::health::assessment::Assessment;
use crate::health::member::ResolvedName;
use crate::health::state::Blame;
use crate::health::{
    Activity, Check, CheckFailure, CheckId, ConnectionId, Core, HealthAction, HealthEvent, LeaseAnswer, Leave,
    NodeIdentity, Opening,
};
use crate::policy::classify::Lane;
use crate::policy::skew::{Needs, ServerVersion};

pub const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServerMode {
    Healthy,
    /// It answers pings and no checks.
    Hung,
    Silent,
    /// Checks fail at once.
    Failing(Blame),
}

pub struct TestConnection {
    pub address: SocketAddr,
    lane: Lane,
    /// Nothing crosses it, whatever its server does.
    pub forgotten: bool,
    pub idle: bool,
    pub heard: Instant,
}

enum PendingTask {
    Ping(ConnectionId),
    Check(CheckId, Check, Option<ConnectionId>),
    Identify(SocketAddr),
}

pub struct TestCluster {
    pub core: Core,
    pub now: Instant,
    pub modes: BTreeMap<SocketAddr, ServerMode>,
    pub round_trips: BTreeMap<SocketAddr, Duration>,
    pub conns: BTreeMap<ConnectionId, TestConnection>,
    /// The connection with the client's watches, which leads to the first backend.
    pub watched: ConnectionId,
    /// An event arrives on that connection at every tick, for as long as its server is healthy.
    pub streaming: bool,
    /// Every action since the fault, and how long after it.
    pub actions: Vec<(Duration, HealthAction)>,
    ranking: Vec<Assessment>,
    tasks: Vec<(Instant, PendingTask)>,
    injected_at: Instant,
    opened: u64,
}

pub fn at(number: u8) -> SocketAddr {
    ([192, 0, 2, number], 6443).into()
}

impl TestCluster {
    /// Settled, with the servers in the order of [`TestCluster::order`].
    pub fn new(servers: u8) -> Self {
        let now = Instant::now();
        let node = NodeIdentity { name: "node".into(), is_local: Box::new(|_| false) };
        let addresses: Vec<_> = (1..=servers).map(at).collect();
        let mut cluster = Self {
            core: Core::new(node, Needs::default(), 1, now),
            now,
            modes: addresses.iter().map(|address| (*address, ServerMode::Healthy)).collect(),
            round_trips: BTreeMap::new(),
            conns: BTreeMap::new(),
            watched: ConnectionId(0),
            streaming: false,
            actions: Vec::new(),
            ranking: Vec::new(),
            tasks: Vec::new(),
            injected_at: now,
            opened: 0,
        };
        let entry = ResolvedName { name: at(1).to_string(), entry: true, addresses: Some(vec![at(1)]) };
        cluster.send(HealthEvent::InitialMembers(Default::default(), vec![entry]));
        cluster.send(HealthEvent::Listed(addresses, "/list"));
        cluster.advance(1000);
        cluster.watched = cluster.open(cluster.order()[0], Lane::Main);
        cluster.advance(2000);
        cluster.inject(&[], ServerMode::Healthy);
        cluster
    }

    /// The same, with a watch that has been busy for a while.
    pub fn streaming(servers: u8) -> Self {
        let mut cluster = Self { streaming: true, ..Self::new(servers) };
        cluster.advance(3000);
        cluster
    }

    pub fn send(&mut self, event: HealthEvent) {
        self.core.at(self.now, Timestamp::UNIX_EPOCH, Arc::default()).handle_event(event);
    }

    /// Reports a renewal, which starts a canary read.
    pub fn renew(&mut self, on: SocketAddr) {
        let answer = r#"{"metadata":{"resourceVersion":"7"}}"#;
        let answer = LeaseAnswer {
            backend: on,
            status: http::StatusCode::OK,
            latency: TICK,
            is_write: true,
            was_refused_by_all: false,
            renewal: Some(("/lease".parse().unwrap(), answer.into())),
        };
        self.core.lease_answered(answer, self.now);
    }

    pub fn order(&self) -> Vec<SocketAddr> {
        self.ranking.iter().map(|assessment| assessment.address).collect()
    }

    pub fn assessment(&self, address: SocketAddr) -> &Assessment {
        self.ranking.iter().find(|assessment| assessment.address == address).unwrap()
    }

    pub fn inject(&mut self, servers: &[SocketAddr], mode: ServerMode) {
        self.set(servers, mode);
        self.injected_at = self.now;
        self.actions.clear();
    }

    pub fn set(&mut self, servers: &[SocketAddr], mode: ServerMode) {
        self.modes.extend(servers.iter().map(|server| (*server, mode)));
    }

    /// When that action was first taken, in milliseconds after the fault.
    pub fn when(&self, wanted: &HealthAction) -> Option<u128> {
        self.actions.iter().find(|(_, action)| action == wanted).map(|(at, _)| at.as_millis())
    }

    /// The actions that end a watch or a request.
    pub fn harm(&self) -> Vec<&(Duration, HealthAction)> {
        let harms = |action: &HealthAction| match action {
            HealthAction::Close(conn) | HealthAction::Abandon(conn) => *conn == self.watched,
            HealthAction::Leave(_, Leave::Gradually | Leave::Now | Leave::Severed) => true,
            _ => false,
        };
        self.actions.iter().filter(|(_, action)| harms(action)).collect()
    }

    pub fn advance(&mut self, milliseconds: u64) {
        let end = self.now + Duration::from_millis(milliseconds);
        while self.now < end {
            self.now += TICK;
            for (since, task) in std::mem::take(&mut self.tasks) {
                let unfinished = self.run(since, task);
                self.tasks.extend(unfinished);
            }
            if let Some(conn) = self.conns.get_mut(&self.watched).filter(|_| self.streaming)
                && self.modes[&conn.address] == ServerMode::Healthy
            {
                conn.heard = self.now;
            }
            let core = self.core.at(self.now, Timestamp::UNIX_EPOCH, Arc::default());
            for (id, conn) in &self.conns {
                let streams = usize::from(!conn.idle);
                core.handle_event(HealthEvent::Activity(
                    *id,
                    Activity {
                        heard: conn.heard,
                        progressed: conn.heard,
                        streams,
                        used: true,
                        retired: false,
                        was_reset: false,
                    },
                ));
            }
            let (actions, wake) = core.step();
            assert!(wake > self.now);
            if let Some(ranking) = core.take_ranking() {
                self.ranking = ranking.to_vec();
            }
            for action in actions {
                self.apply(action);
            }
        }
    }

    pub fn open(&mut self, address: SocketAddr, lane: Lane) -> ConnectionId {
        self.opened += 1;
        let id = ConnectionId(self.opened);
        self.conns
            .insert(id, TestConnection { address, lane, forgotten: false, idle: lane != Lane::Main, heard: self.now });
        self.send(HealthEvent::Opened(
            id,
            Opening { address, lane, own: true, pooled: true, round_trip: Some(self.round_trip(address)) },
        ));
        id
    }

    fn round_trip(&self, address: SocketAddr) -> Duration {
        self.round_trips.get(&address).copied().unwrap_or(TICK)
    }

    fn pooled(&self, address: SocketAddr, lane: Lane) -> Option<ConnectionId> {
        self.conns.iter().find(|(_, conn)| (conn.address, conn.lane) == (address, lane)).map(|(id, _)| *id)
    }

    fn apply(&mut self, action: HealthAction) {
        match &action {
            HealthAction::Ping(conn) => self.tasks.push((self.now, PendingTask::Ping(*conn))),
            HealthAction::Check(id, check) => self.tasks.push((self.now, PendingTask::Check(*id, check.clone(), None))),
            HealthAction::Identify(address) => self.tasks.push((self.now, PendingTask::Identify(*address))),
            HealthAction::Forget(id) => {
                self.tasks.retain(|(_, task)| !matches!(task, PendingTask::Check(other, ..) if other == id))
            }
            HealthAction::Close(conn) => {
                self.conns.remove(conn);
                self.send(HealthEvent::Closed(*conn));
            }
            _ => {}
        }
        self.actions.push((self.now - self.injected_at, action));
    }

    /// Whether what was sent on `id` at `since` has had its answer by now.
    fn crosses(&mut self, id: ConnectionId, since: Instant) -> bool {
        let Some(address) = self.conns.get(&id).filter(|conn| !conn.forgotten).map(|conn| conn.address) else {
            return false;
        };
        let crosses = self.modes[&address] != ServerMode::Silent && self.now >= since + self.round_trip(address);
        self.conns.entry(id).and_modify(|conn| conn.heard = if crosses { self.now } else { conn.heard });
        crosses
    }

    fn run(&mut self, since: Instant, task: PendingTask) -> Option<(Instant, PendingTask)> {
        match task {
            PendingTask::Ping(conn) if self.crosses(conn, since) => self.send(HealthEvent::Pong(conn)),
            PendingTask::Identify(address) if let Some(conn) = self.pooled(address, Lane::Lease) => {
                let version = ServerVersion { text: "v1.34.3".into(), minor: "1.34".parse().unwrap() };
                self.send(HealthEvent::Identified(address, Some((conn, version))));
            }
            PendingTask::Check(id, check, _) if let ServerMode::Failing(blame) = self.modes[&check.address] => {
                self.send(HealthEvent::Checked(id, Err(CheckFailure { blame, detail: "on purpose".into() })));
            }
            PendingTask::Check(id, check, None) => {
                let connects = self.modes[&check.address] != ServerMode::Silent
                    && self.now >= since + 3 * self.round_trip(check.address);
                let conn = match self.pooled(check.address, check.lane).filter(|_| !check.fresh) {
                    None if connects => self.open(check.address, Lane::Lease),
                    None => return Some((since, PendingTask::Check(id, check, None))),
                    Some(conn) => conn,
                };
                self.send(HealthEvent::Sent(id, conn));
                return Some((self.now, PendingTask::Check(id, check, Some(conn))));
            }
            PendingTask::Check(id, check, Some(conn))
                if self.modes[&check.address] == ServerMode::Healthy && self.crosses(conn, since) =>
            {
                self.send(HealthEvent::Checked(id, Ok(())));
            }
            waiting => return Some((since, waiting)),
        }
        None
    }
}
