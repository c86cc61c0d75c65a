//! What the doctor saw, before any judgement. These are also the rows of `doctor --json`.

use serde::Serialize;

use crate::k8s::resolve::HostPort;
use crate::tools::drain::notices::Notices;

#[derive(Debug, Default, Serialize)]
pub struct Facts {
    /// The time between the two snapshots of the Leases.
    pub watched_seconds: f64,
    pub servers: Vec<ServerFacts>,
    /// The Leases that API servers keep for themselves, which outlast a dead server by an hour.
    pub server_leases: Vec<LeaseFacts>,
    pub nodes: Vec<NodeFacts>,
    pub leaders: Vec<LeaseFacts>,
    pub workloads: Vec<WorkloadFacts>,
    #[serde(flatten)]
    pub notices: Notices,
    /// What could not be read from any server, and why.
    #[serde(skip)]
    pub unread: Vec<(&'static str, String)>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ServerFacts {
    pub address: HostPort,
    /// Its control-plane Node.
    pub node: Option<String>,
    /// This is only the kubeconfig's address, such as a load balancer, and no server of its own.
    pub entry: bool,
    pub unreachable: Option<String>,
    /// Why it refuses the credentials.
    pub denied: Option<String>,
    /// It answered every read from etcd with 429.
    pub throttled: bool,
    pub version: Option<String>,
    /// `None` if `/readyz` gave no verdict.
    pub ready: Option<bool>,
    pub failing_checks: Vec<String>,
    /// The fastest of a few reads from etcd.
    pub storage_ms: Option<f64>,
    pub storage_error: Option<String>,
    /// The longest wait for etcd in the whole examination.
    pub storage_pause: Option<Pause>,
    /// How far its watch cache is behind the newest write.
    pub cache_lag_ms: Option<f64>,
    /// The resources whose watch cache did not catch up.
    pub stalled: Vec<&'static str>,
    pub cache_error: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Pause {
    /// Counted from the start of the examination.
    pub start_seconds: f64,
    pub seconds: f64,
    pub ended: bool,
    /// The server answered a request that needs no etcd meanwhile, so neither it nor the network was at fault.
    pub server_answered: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct NodeFacts {
    pub name: String,
    pub control_plane: bool,
    /// The Ready condition: `True`, `False` or `Unknown`.
    pub ready: Option<String>,
    /// The node controller had marked it Unknown at the first snapshot.
    pub was_unknown: bool,
    pub message: Option<String>,
    pub lease: Option<LeaseFacts>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct LeaseFacts {
    pub namespace: String,
    pub name: String,
    pub holder: Option<String>,
    /// The holder's host, as far as the Lease tells.
    pub host: Option<String>,
    pub duration_seconds: f64,
    /// It changed while the doctor watched. This depends on no clock.
    pub renewed: bool,
    /// The time since its last write, by the API servers' clocks.
    pub age_seconds: f64,
    /// The time since its `renewTime`, which the holder's clock set.
    pub stamp_age_seconds: f64,
    /// Its `age_seconds` at the first snapshot.
    #[serde(skip)]
    pub first_age_seconds: f64,
    pub held_seconds: Option<f64>,
    pub transitions: i32,
    pub changed_hands: bool,
}

/// A workload whose pods elect a leader.
#[derive(Clone, Debug, Serialize)]
pub struct WorkloadFacts {
    pub namespace: String,
    /// Such as `deployment/capi-controller-manager`.
    pub name: String,
    /// As `NAMESPACE/NAME`.
    pub lease: String,
    pub leader_changes: i32,
    /// The pod that leads has the sidecar.
    pub protected: bool,
    /// What would protect it.
    pub advice: Option<String>,
}

impl ServerFacts {
    pub fn new(address: HostPort) -> Self {
        Self {
            address,
            node: None,
            entry: false,
            unreachable: None,
            denied: None,
            throttled: false,
            version: None,
            ready: None,
            failing_checks: Vec::new(),
            storage_ms: None,
            storage_error: None,
            storage_pause: None,
            cache_lag_ms: None,
            stalled: Vec::new(),
            cache_error: None,
        }
    }

    pub fn label(&self) -> String {
        self.node.as_ref().map_or(self.address.to_string(), |node| format!("{} ({node})", self.address))
    }
}
