//! Holds the core, gives it the time, and publishes its ranking.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::uri::PathAndQuery;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::base::config::Live;
use crate::base::network::Network;
use crate::health::{Core, HealthEvent, Leave};
use crate::policy::skew::Needs;
use crate::upstream::snapshot::Snapshot;

pub struct Monitor {
    pub snapshot: Snapshot,
    core: Mutex<Core>,
    config: Live,
    network: Arc<dyn Network>,
    /// Wakes the driver for a step.
    pub(super) wake: Notify,
    /// Wakes discovery to read the cluster's list now.
    pub(in crate::upstream) refresh_list: Notify,
    /// Wakes discovery to look up the configured names now.
    pub(in crate::upstream) refresh_names: Notify,
}

impl Monitor {
    pub(in crate::upstream) fn new(core: Core, snapshot: Snapshot, config: Live, network: Arc<dyn Network>) -> Self {
        Self {
            snapshot,
            core: Mutex::new(core),
            config,
            network,
            wake: Notify::new(),
            refresh_list: Notify::new(),
            refresh_names: Notify::new(),
        }
    }

    /// Passes an event to the core. Any change of the ranking is published before this returns.
    pub fn send(&self, event: HealthEvent) {
        self.with_core(|core| core.handle_event(event));
        self.wake.notify_one();
    }

    pub(in crate::upstream) fn renewed(&self, backend: SocketAddr, path: PathAndQuery, answer: Bytes) {
        if self.core.lock().renewed(backend, path, answer, Instant::now()) {
            self.wake.notify_one();
        }
    }

    /// What the client is taken to need of a server.
    pub fn needs(&self) -> Needs {
        self.core.lock().needs()
    }

    pub(in crate::upstream) fn is_settled(&self) -> bool {
        self.core.lock().is_settled()
    }

    pub(super) fn with_core<T>(&self, work: impl FnOnce(&mut Core) -> T) -> T {
        let mut core = self.core.lock();
        let result = work(core.at(Instant::now(), self.network.wall_clock(), self.config.load_full()));
        if let Some(ranking) = core.take_ranking() {
            for forgotten in self.snapshot.publish(ranking).iter() {
                forgotten.announce(Leave::Gradually);
            }
        }
        result
    }
}
