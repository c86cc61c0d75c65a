//! All that the parts of one run share.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use rustls::pki_types::UnixTime;
use rustls::time_provider::TimeProvider;
use tokio::sync::Notify;

use super::clock::Clock;
use super::cpu::Cpu;
use super::history::History;
use super::net::Net;
use super::scenario::Scenario;
use super::state::State;

pub struct World {
    pub scenario: Scenario,
    pub clock: Clock,
    pub net: Net,
    pub cpus: Vec<Cpu>,
    /// Each open watch of a client holds a reference to its server's entry.
    pub watches: Vec<Arc<()>>,
    pub history: Mutex<History>,
    /// How far the nodes' wall clocks are from the true time.
    pub skew: Mutex<SignedDuration>,
    state: Mutex<State>,
    changed: Notify,
}

impl World {
    pub fn start(scenario: Scenario, traced: bool) -> Arc<Self> {
        let mut rng = fastrand::Rng::with_seed(scenario.seed);
        Arc::new(Self {
            clock: Clock::start(traced),
            net: Net::start(&scenario.round_trips, &mut rng),
            cpus: scenario.round_trips.iter().map(|_| Cpu::unlimited()).collect(),
            watches: scenario.round_trips.iter().map(|_| Arc::default()).collect(),
            history: Mutex::default(),
            skew: Mutex::default(),
            state: Mutex::new(State::new(scenario.round_trips.len(), rng)),
            changed: Notify::new(),
            scenario,
        })
    }

    /// Looks at the control plane, or changes something in it for which nobody waits.
    pub fn with<T>(&self, access: impl FnOnce(&mut State) -> T) -> T {
        access(&mut self.state.lock())
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = self.with(change);
        self.changed.notify_waiters();
        result
    }

    pub async fn until(&self, holds: impl Fn(&State) -> bool) {
        while !self.with(|state| holds(state)) {
            self.changed.notified().await;
        }
    }

    pub fn node_time(&self) -> Timestamp {
        self.clock.wall() + *self.skew.lock()
    }

    /// The time by which a node, or else a server, verifies certificates.
    pub fn tls_time(self: &Arc<Self>, on_node: bool) -> Arc<dyn TimeProvider> {
        Arc::new(TlsTime { world: self.clone(), on_node })
    }
}

struct TlsTime {
    world: Arc<World>,
    on_node: bool,
}

impl TimeProvider for TlsTime {
    fn current_time(&self) -> Option<UnixTime> {
        let now = if self.on_node { self.world.node_time() } else { self.world.clock.wall() };
        Some(UnixTime::since_unix_epoch(Duration::from_secs(now.as_second() as u64)))
    }
}

impl std::fmt::Debug for TlsTime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the simulated time")
    }
}
