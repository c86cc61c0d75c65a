//! The control plane at one moment: what etcd holds, and the fault of each server.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use crate::policy::drain::Drain;
use crate::policy::suspicion::Suspicion;

pub struct State {
    pub servers: Vec<SimServer>,
    pub stored: Stored,
    /// How many faults now keep etcd without a leader.
    pub leaderless: u32,
    /// Added to every read and write of etcd.
    pub slowness: Duration,
    /// etcd answers nothing, and then goes on where it was.
    pub storage_frozen: bool,
    /// etcd refuses every write.
    pub out_of_space: bool,
    pub lookout_down: bool,
    /// While the Endpoints flap, the one server that they name.
    pub sole_listed: Option<usize>,
    pub rng: fastrand::Rng,
    /// For each kind of node, so that neither changes the other's luck.
    pub goaway_rngs: [fastrand::Rng; 2],
}

#[derive(Clone, Default)]
pub struct Stored {
    pub revision: u64,
    /// Each node's Lease, as the revision that last wrote it.
    pub leases: BTreeMap<usize, u64>,
    /// How often the object that the clients watch has changed.
    pub events: u64,
    /// The revision that last wrote the drains ConfigMap.
    pub config_map_revision: u64,
    pub lookout_report: String,
    pub drains: BTreeMap<usize, Drain>,
    pub suspicions: BTreeMap<SocketAddr, Suspicion>,
}

#[derive(Default)]
pub struct SimServer {
    pub server_fault: Option<ServerFault>,
    /// What its watch cache holds, if that has stopped following etcd.
    pub stale_cache: Option<Stored>,
    /// How many events its cache of pods holds, if that alone has stopped.
    pub stale_pods: Option<u64>,
    /// Its cache began with this many events, so it answers 410 to a watch from an earlier one.
    pub oldest_event: u64,
    /// It runs the release before the kubelets', until it next restarts.
    pub is_older: bool,
    pub unlisted: bool,
    /// How long each request waits before it is served.
    pub delay: Duration,
    /// It answers 429 to all but `/readyz`.
    pub rejects: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServerFault {
    PowerOff,
    /// SIGSTOP: its kernel still accepts connections and acknowledges bytes.
    Freeze,
    /// SIGTERM, and a new process later.
    Terminate,
    StorageLoss,
    WatchStall,
    /// Only its cache of pods stands still.
    PodsStall,
}

impl ServerFault {
    /// Whether the server still passes `/readyz`, and serves every request that goes to etcd.
    pub fn is_stall(self) -> bool {
        matches!(self, Self::WatchStall | Self::PodsStall)
    }
}

impl State {
    pub fn new(servers: usize, rng: fastrand::Rng) -> Self {
        Self {
            servers: (0..servers).map(|_| SimServer::default()).collect(),
            stored: Stored { revision: 1, config_map_revision: 1, ..Stored::default() },
            leaderless: 0,
            slowness: Duration::ZERO,
            storage_frozen: false,
            out_of_space: false,
            lookout_down: false,
            sole_listed: None,
            goaway_rngs: [rng.clone(), rng.clone()],
            rng,
        }
    }

    pub fn cache(&self, server: usize) -> &Stored {
        self.servers[server].stale_cache.as_ref().unwrap_or(&self.stored)
    }

    /// How many changes of the watched object a server knows of.
    pub fn events(&self, server: usize) -> u64 {
        self.servers[server].stale_pods.unwrap_or(self.cache(server).events)
    }

    pub fn has(&self, server: usize, server_fault: ServerFault) -> bool {
        self.servers[server].server_fault == Some(server_fault)
    }

    /// Whether a check of its `/readyz` would pass, as long as etcd is well.
    pub fn is_ready(&self, server: usize) -> bool {
        self.servers[server].server_fault.is_none_or(ServerFault::is_stall)
    }

    pub fn listed(&self) -> impl Iterator<Item = usize> {
        let is_listed =
            |server: &usize| self.sole_listed.map_or(!self.servers[*server].unlisted, |sole| sole == *server);
        (0..self.servers.len()).filter(is_listed)
    }
}

impl SimServer {
    /// Whether it would take a kubelet's watch that has had so many events.
    pub fn can_resume(&self, known: usize) -> bool {
        self.is_sound() && !self.is_older && self.oldest_event <= known as u64
    }

    pub fn is_sound(&self) -> bool {
        self.server_fault.is_none()
    }
}

impl Stored {
    pub fn lease(&self, node: usize) -> u64 {
        self.leases.get(&node).copied().unwrap_or(1)
    }

    pub fn next_revision(&mut self) -> u64 {
        self.revision += 1;
        self.revision
    }

    pub fn edit_config_map(&mut self, edit: impl FnOnce(&mut Self)) {
        edit(self);
        self.config_map_revision = self.next_revision();
    }
}
